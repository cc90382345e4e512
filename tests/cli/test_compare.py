from pathlib import Path

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import torch_hbmap as hb
from tests.commands import CONFIG_DIRECTORY, load_score_rows, run_comparison, save_image
from torch_hbmap.cli import compare, config, main

CONFIG = """
images: images
export: true
problems:
  noise: {sigma: [10, 30]}
  blur: {sigma: 2, operator: {class_path: Blur, init_args: {kernel: kernel.npy}}}
methods:
  "$x^$ \\\\frac": {knows_sigma: false}
  oracle: {model: {rule: Oracle}}
"""
FIXED_METHOD = "methods: {fixed: {model: {rule: 0.04}}}"


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("images/a.png", sigma=0, size=32)
    save_image("images/b.png", sigma=0)
    np.save("kernel.npy", np.ones((3, 3)))


def test_tables_hold_the_scores_of_the_exported_measurements():
    assert run_comparison(CONFIG, "--figures", "1") == 0
    table = {(row["image"], row["problem"], row["method"][0]): row for row in load_score_rows()}
    assert len(table) == 12
    x = hb.reconstruct(hb.io.read("out/measurements/noise-30/b.npy")[None], hb.Identity()).x[0]
    truth = hb.io.read("images/b.png")
    expected = peak_signal_noise_ratio(truth.numpy(), x.numpy(), data_range=255)
    assert float(table["b", "noise-30", "$"]["psnr"]) == pytest.approx(expected, abs=1e-3)
    psnrs = [float(table[name, "blur", "o"]["psnr"]) for name in "ab"]
    markdown, latex = (Path(f"out/summary.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert f"{np.mean(psnrs):.2f} ± {np.std(psnrs, ddof=1):.2f}" in markdown
    assert "a peak of 255" in latex
    assert len(list(Path("out/cases/blur").glob("*.png"))) == 2


def test_noise_does_not_depend_on_the_other_images():
    assert run_comparison(f"images: images\nproblems: {{p: {{sigma: 20}}}}\n{FIXED_METHOD}") == 0
    overrides = ["--images", "images/b.png", "--output", "b"]
    assert main(["compare", "out/compare.config.yaml", *overrides]) == 0
    assert load_score_rows("b") == [row for row in load_score_rows() if row["image"] == "b"]


def test_external_results_are_scored_and_missing_ones_reported(capsys):
    Path("network").mkdir()
    np.save("network/b.npy", hb.io.read("images/b.png").numpy() + 2.55)
    text = "images: images\nproblems: {noise: {sigma: 9}}\nmethods: {net: {folder: network}}"
    assert run_comparison(text) == 2
    assert "needs one file named a.*" in capsys.readouterr().err
    assert [float(row["psnr"]) for row in load_score_rows()] == pytest.approx([40], abs=1e-3)
    assert "1 of 2 cases failed" in Path("out/summary.md").read_text("utf-8")


def test_unconverged_method_is_marked_in_the_summary():
    methods = "{full: {model: {rule: 0.04}}, short: {model: {rule: 0.04, max_iter: 2}}}"
    assert (
        run_comparison(f"images: images\nproblems: {{p: {{sigma: 20}}}}\nmethods: {methods}") == 1
    )
    for suffix in ("md", "tex"):
        lines = Path(f"out/summary.{suffix}").read_text("utf-8").splitlines()
        marked_lines = [line for line in lines if r"2 max\_iter" in line]
        assert ["short" in line for line in marked_lines] == [True]


def test_names_stay_text_and_empty_keys_take_the_default():
    names = ["0.10", "25", "off", "1e-3", "data:x"]
    methods = "".join(f"  {name}: {{model: {{rule: 0.04}}, knows_sigma: }}\n" for name in names)
    text = f"images: images/b.png\nproblems:\n  25: {{sigma: 20}}\nmethods:\n{methods}  TV:\n"
    assert run_comparison(text) == 0
    assert main(["compare", "out/compare.config.yaml", "--output", "repeated"]) == 0
    for directory in ("out", "repeated"):
        rows = [(row["problem"], row["method"], row["sigma"]) for row in load_score_rows(directory)]
        assert rows == [("25", name, "20.0") for name in (*names, "TV")]


@pytest.mark.parametrize(
    ("problems", "message"),
    [
        ("{den: {sigma: [10, 25]}, den-10: {sigma: 50}}", "same name: 'den-10'"),
        ("{den: {sigma: [10, 10.0000001]}}", "same name: 'den-10'"),
        ("{den: {sigma: 1}, DEN: {sigma: 2}}", "same name"),
        ("{den: {sigma: 1}, den: {sigma: 2}}", "Duplicate key 'den'"),
        ("{a/b: {sigma: 1}}", "directory name"),
        ("{den: {sigma: []}}", "problems.den.sigma"),
        ("{den: {sigma: -1}}", "problems.den.sigma"),
        ("{den: {sigma: 1, sigmaa: 1}}", "sigmaa"),
        ("{den: }", "sigma"),
        ("{}", "problems"),
    ],
)
def test_invalid_problems_are_refused(problems, message, capsys):
    assert run_comparison(f"images: images\nproblems: {problems}\n{FIXED_METHOD}") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.glob("compare*")), ids=lambda p: p.stem)
def test_shipped_configs_build_their_operators(data, path):
    settings = config.parse_settings(compare.create_command_parser(), [str(path)])
    for problem in settings.problems.values():
        assert isinstance(problem.build_operator(shape=(66, 66)), hb.Operator)
