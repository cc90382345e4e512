import functools
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml

import torch_hbmap as hb
from tests.commands import CONFIG_DIRECTORY, run_denoising, save_image
from torch_hbmap.cli import config, main
from torch_hbmap.cli.config_validation import check_config_file
from torch_hbmap.cli.yaml_loader import load_yaml
from torch_hbmap.core.errors import InputError

SHIPPED_CONFIGS = sorted(CONFIG_DIRECTORY.glob("*.yaml"))
#: How an editor may save a config without changing its meaning.
EQUIVALENT_VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "trailing tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "tab after colon": lambda text: re.sub(r"(?m)^(\s*\w+): ", "\\1:\t", text).encode(),
    "exponents": lambda text: re.sub(
        r": (\d+)\.(\d+)\b", lambda m: f": {int(m[1] + m[2])}e-{len(m[2])}", text
    ).encode(),
}
#: How an editor may break a config, and the text that the error must contain.
INVALID_VARIANTS = {
    "utf-16": (lambda text: text.encode("utf-16"), "UTF-8"),
    "utf-16 without bom": (lambda text: text.encode("utf-16-le"), "UTF-8"),
    "cp1252": (lambda text: f"# é\n{text}".encode("cp1252", "replace"), "UTF-8"),
    "tab indent": (lambda text: f"{text}extra:\n\tkey: 1\n".encode(), "tabs"),
    "no-break indent": (lambda text: f"{text}extra:\n\xa0\xa0key: 1\n".encode(), "no-break"),
    "smart quotes": (
        lambda text: re.sub(r"output: (\S+)", r"output: “\1”", text).encode(),
        "quote",
    ),
    "duplicate key": (lambda text: f"{text}output: other\n".encode(), "Duplicate key 'output'"),
}


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def get_parser(command):
    return import_module(f"torch_hbmap.cli.{command}").create_command_parser()


def parse_run_config(text):
    Path("config.yaml").write_text(text, encoding="utf-8")
    parser = get_parser("run")
    return config.serialize_settings(parser, config.parse_settings(parser, ["config.yaml"]))


def load_config(content):
    path = Path("config.yaml")
    path.write_bytes(content)
    check_config_file(path)
    return load_yaml(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", SHIPPED_CONFIGS, ids=lambda path: path.stem)
def test_resaved_shipped_config_is_equivalent_or_names_the_cause(path):
    text = path.read_text(encoding="utf-8")
    for name, encode in EQUIVALENT_VARIANTS.items():
        assert load_config(encode(text)) == yaml.safe_load(text), name
    for encode, message in INVALID_VARIANTS.values():
        with pytest.raises(InputError, match=message):
            load_config(encode(text))


def test_windows_config_gives_the_same_result():
    save_image("mes données [2]/sub/été 1.PNG")
    text = "input: sub/*.PNG\noutput: out/a\nsigma: 20\nfigure: false\nmodel:\n  tol: 0.001\n"
    Path("mes données [2]/a.yaml").write_text(text, encoding="utf-8")
    text = text.replace("out/a", "out/b").replace("0.001", "1e-3").replace("/", "\\")
    Path("mes données [2]/b.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name in "ab":
        assert main(["run", f"mes données [2]/{name}.yaml"]) == 0
    assert Path("out/a/été 1.png").read_bytes() == Path("out/b/été 1.png").read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty of settings"),
        ("sigma: " + "[" * 5000, "nest"),
        ("sigma: " + "[" * 40 + "]" * 40, "nested past the limit"),
        ("#" * 10**6, "past the limit"),
        ("input: &a [*a]", "alias"),
        ("[a]: 1", "must be a name"),
        (r'input: "data\new.png"', "backslash"),
        (r'input: "C:\data\x.png"', "backslash"),
        ('input: a.png\noutput: "out\\test"', "backslash"),
        ("input: a.png\noutput: null", "output"),
        ("input: a.png\nmodel: null", "model"),
        ("input: a.png\nmodel: {nonnegative: null}", "nonnegative"),
        ("input: a.png\nmodel: {prior: {class_path: TGV, init_args: {ratio: null}}}", "ratio"),
        ("input:\nsigma: 1", "input"),
        (
            "input: a\noperator: {class_path: FunctionOperator, init_args: {forward: torch.neg}}",
            "may not name a function",
        ),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_config_is_refused_with_its_cause(text, message, capsys):
    Path("config.yaml").write_text(text)
    assert main(["run", "config.yaml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "empty_key",
    ["output:", "figure:", "model:", "operator:", "simulate:", "model:\n  tol:\n  prior:"],
)
def test_empty_key_takes_the_default(empty_key):
    assert parse_run_config(f"input: a.png\n{empty_key}\n") == parse_run_config("input: a.png")


def test_anchors_and_merge_keys_are_expanded():
    loaded = load_yaml("a: &base {1: x, b: 2}\nc: {<<: *base, b: 3}")
    assert loaded == {"a": {"1": "x", "b": 2}, "c": {"1": "x", "b": 3}}


def test_print_config_with_comments_is_a_valid_config(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["run", "--input", "a.png", "--print_config=comments"])
    text = capsys.readouterr().out
    assert exit_info.value.code == 0
    assert "# The noise level" in text
    assert parse_run_config(text) == parse_run_config("input: a.png")


def test_saved_config_has_public_class_paths_and_no_overwrite():
    save_image("a.png")
    options = "--operator RandomInpainting --simulate.sigma 20 --model.prior L1 --overwrite"
    assert run_denoising("a.png", *options.split(), "--model.prior.transform", "Wavelet") == 0
    text = Path("out/a.config.yaml").read_text(encoding="utf-8")
    assert "overwrite" not in text
    public_paths = {f"torch_hbmap.{name}" for name in hb.__all__}
    other_paths = set(re.findall(r"class_path: (\S+)", text)) - public_paths
    assert other_paths == {"torch_hbmap.cli.operators.RandomInpainting"}


def test_moved_class_path_resolves():
    np.save("gain.npy", np.ones((4, 4)))
    operator = "{class_path: torch_hbmap.operators.custom.Diagonal, init_args: {factors: gain.npy}}"
    settings = parse_run_config(f"input: a.png\noperator: {operator}")
    assert settings["operator"]["class_path"].endswith(".Diagonal")
