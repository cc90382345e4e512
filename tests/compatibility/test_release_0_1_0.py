"""Files written by release 0.1.0 load completely and reproduce that release's numbers."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import torch_hbmap as hb
from tests.compatibility import released_modules
from torch_hbmap.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
CONFIG_NAMES = sorted(path.stem for path in (FIXTURES / "configs").iterdir())
TRAINING_NAMES = ["hyperprior", "filters"]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A copy of the fixtures, with the path placeholder in its text files resolved."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    for path in (*tmp_path.rglob("*.yaml"), *tmp_path.rglob("*.json")):
        text = path.read_text(encoding="utf-8").replace("/FIXTURES", tmp_path.as_posix())
        path.write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load_yaml(path):
    return yaml.safe_load(Path(path).read_text(encoding="utf-8"))


def load_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def load_table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def list_files(directory):
    return {path.relative_to(directory) for path in Path(directory).rglob("*")}


def assert_settings_preserved(actual, expected):
    """Later versions may add settings, but must keep every stored key and value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_settings_preserved(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_settings_preserved(actual_item, expected_item)
    else:
        assert actual == expected


def assert_scores_close(actual, expected):
    """A rule may choose another λ than the release did, if the image is as good."""
    assert float(actual["sigma"]) == pytest.approx(float(expected["sigma"]), rel=0.02)
    if "psnr" in expected:
        assert -0.1 < float(actual["psnr"]) - float(expected["psnr"]) < 0.3
    else:
        assert float(actual["lam"]) == pytest.approx(float(expected["lam"]), rel=0.02)


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_saved_run_config_reproduces_its_result(name, working_directory):
    assert main(["run", f"configs/{name}.yaml"]) == 0
    (config_path,) = Path(name).glob("*.config.yaml")
    assert_settings_preserved(load_yaml(config_path), load_yaml(f"configs/{name}.yaml"))
    report = load_json(config_path.with_name(config_path.name.replace("config.yaml", "json")))
    expected = torch.load("run_results.pt")
    assert_scores_close(report, expected["reports"][name])
    if name in expected["images"]:
        image = expected["images"][name]
        assert (hb.io.read(Path(name, report["files"][0])) - image).norm() < 5e-3 * image.norm()


def test_run_recognises_its_output_directory(working_directory):
    expected_report, expected_image = load_json("run/camera.json"), hb.io.read("run/camera.png")
    expected_files = list_files("run")
    assert main(["run", "run/camera.config.yaml"]) == 0
    report = load_json("run/camera.json")
    assert expected_report.keys() <= report.keys()
    assert_scores_close(report, expected_report)
    assert list_files("run") == expected_files
    assert (hb.io.read("run/camera.png") - expected_image).abs().max() <= 1


def test_compare_recognises_its_output_directory(working_directory):
    config_path = "compare/compare.config.yaml"
    expected_settings, expected_rows = load_yaml(config_path), load_table("compare/results.csv")
    assert main(["compare", config_path]) == 0
    assert_settings_preserved(load_yaml(config_path), expected_settings)
    assert list_files(FIXTURES / "compare") <= list_files("compare")
    for row, expected in zip(load_table("compare/results.csv"), expected_rows, strict=True):
        assert expected.keys() <= row.keys()
        assert (row["problem"], row["method"]) == (expected["problem"], expected["method"])
        assert_scores_close(row, expected)


# One crop of the third step collapses to a constant image, as it does in release 0.1.0.
@pytest.mark.filterwarnings("ignore::torch_hbmap.ConvergenceWarning")
@pytest.mark.parametrize("name", TRAINING_NAMES)
def test_checkpoint_resumes_as_an_uninterrupted_run(name, working_directory):
    config_path = f"{name}/training.config.yaml"
    expected_settings = load_yaml(config_path) | {"steps": 4}
    assert main(["train", config_path, "--steps", "4"]) == 0
    assert_settings_preserved(load_yaml(config_path), expected_settings)
    actual = hb.io.load_checkpoint(f"{name}/checkpoint.pt")
    expected = torch.load("training_results.pt")[name]
    assert actual["history"][:2] == expected["history"][:2]
    torch.testing.assert_close(actual["history"], expected["history"], rtol=1e-3, atol=0)
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", TRAINING_NAMES)
def test_checkpoint_works_with_run(name, working_directory):
    arguments = ["--checkpoint", f"{name}/checkpoint.pt", "--output", "result"]
    assert main(["run", "run/camera.config.yaml", *arguments]) == 0
    expected = torch.load("training_results.pt")[name]["report"]
    assert_scores_close(load_json("result/camera.json"), expected)


@pytest.mark.parametrize("name", released_modules.OPERATORS)
def test_operator_loads_its_state_dict(name):
    stored = torch.load(FIXTURES / "state_dicts.pt")[name]
    operator = released_modules.OPERATORS[name](seed=1)
    operator.load_state_dict(stored["state_dict"])
    assert operator.state_dict().keys() == stored["state_dict"].keys()
    output = operator(released_modules.draw_operator_input(name))
    torch.testing.assert_close(output, stored["output"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", released_modules.MODELS)
def test_model_loads_its_state_dict(name):
    stored = torch.load(FIXTURES / "state_dicts.pt")[name]
    model = released_modules.MODELS[name](seed=1)
    model.load_state_dict(stored["state_dict"])
    assert model.state_dict().keys() == stored["state_dict"].keys()
    output = released_modules.denoise_test_image(model)
    torch.testing.assert_close(output, stored["output"], rtol=0, atol=5e-3)
