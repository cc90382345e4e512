"""Output directories whose manifests have no owners, as version 0.1.0 wrote them."""

import hashlib
import json
from pathlib import Path

import pytest
import yaml

from tests.commands import load_json, read_files, run_comparison, run_denoising, save_image

COMPARISON = """
images: day1
export: true
problems: {noise: {sigma: 20}}
methods: {fixed: {model: {rule: 0.04}}}
"""


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("day1/a.npy")
    save_image("day2/a.npy", seed=1)


def hash_json(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def write_ownerless_run():
    source, settings = Path("day1/a.npy").absolute(), {"sigma": 5.0, "uncertainty": True}
    checksum = hashlib.sha256(source.read_bytes()).hexdigest()
    fingerprint = hash_json(
        hash_json("0.1.0", settings, []), hash_json("0.1.0", str(source), [checksum])
    )
    names = ["a.npy", "a.config.yaml", "a.std.npy"]
    save_image("out/a.npy", seed=2)
    save_image("out/a.std.npy", seed=3)
    Path("out/a.config.yaml").write_text(yaml.safe_dump({"input": str(source), **settings}))
    report = {"input": str(source), "files": names, "fingerprint": fingerprint}
    Path("out/a.json").write_text(json.dumps(report))


@pytest.mark.parametrize("input_directory", ["day1", "moved"])
def test_ownerless_run_belongs_to_its_input_only(input_directory):
    write_ownerless_run()
    Path("day1").rename(input_directory)
    assert run_denoising("day2/a.npy") == 2
    assert run_denoising(f"{input_directory}/a.npy") == 0
    assert read_files("out").keys() == {"a.npy", "a.json", "a.config.yaml"}


@pytest.mark.parametrize("problem_name", ["noise", "renamed"])
def test_ownerless_comparison_belongs_to_its_images_only(problem_name):
    assert run_comparison(COMPARISON) == 0
    Path("out/compare.json").unlink()
    Path("out/cases/noise/a.export").unlink()
    report = {"rows": load_json("out/cases/noise/a.json")["rows"], "files": [], "fingerprint": "0"}
    Path("out/cases/noise/a.json").write_text(json.dumps(report))

    assert run_comparison(COMPARISON, "--images", "day2") == 2
    assert run_comparison(COMPARISON.replace("noise", problem_name), "--seed", "1") == 0
    assert {name for name in read_files("out") if "/" in name} == {
        f"cases/{problem_name}/a.json",
        f"cases/{problem_name}/a.export",
        f"measurements/{problem_name}/a.npy",
    }
