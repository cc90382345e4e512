import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torch_hbmap as hb
from tests.catalogue import TORCHRUN
from torch_hbmap.cli import main

CONFIG = """
images: images
simulate: {sigma: 25}
transforms:
  - {class_path: RandomCrop, init_args: {size: [16, 16]}}
  - class_path: RandomHorizontalFlip
batch_size: 4
steps: 4
half_life: 3
validate_every: 2
validation_size: 3
model:
  prior:
    class_path: GroupL2
    init_args: {transform: {class_path: FilterBank, init_args: {size: 2}}}
  tol: 0
  max_iter: 20
"""
REPORT_NAMES = ["training.png", "training.json", "training.config.yaml"]
BLUR_ARGUMENTS = ["--operator", "Blur", "--operator.kernel", "kernel.npy"]


@pytest.fixture(autouse=True)
def create_working_directory(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for index, strip in enumerate(photo[0, 0].byte().split(16)):
        Image.fromarray(strip.numpy()).save(f"images/{index}.png")
    np.save("kernel.npy", np.ones((3, 3), np.float32))
    Path("train.yaml").write_text(CONFIG)


def run_training(*arguments):
    return main(["train", "train.yaml", *arguments])


def load_checkpoint(output_directory="out"):
    return torch.load(f"{output_directory}/checkpoint.pt", weights_only=True)


def read_files(directory="out"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_resumed_run_equals_uninterrupted_run():
    assert run_training("--output", "uninterrupted") == 0
    assert run_training("--output", "resumed", "--steps", "2") == 0
    assert run_training("--output", "resumed") == 0
    expected, actual = load_checkpoint("uninterrupted"), load_checkpoint("resumed")
    assert actual["history"] == expected["history"]
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
    assert actual["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.05 * 0.5 ** (4 / 3))
    assert json.loads(Path("resumed/training.json").read_text()) == expected["history"]


def test_run_uses_the_checkpoint():
    assert run_training() == 0
    arguments = ["--input", "images/1.png", "--sigma", "25", "--checkpoint", "out/checkpoint.pt"]
    assert main(["run", *arguments, "--output", "result"]) == 0
    model = hb.Reconstructor(hb.GroupL2(hb.FilterBank(size=2)), hb.HierarchicalLambda(learn=True))
    model.requires_grad_(False).load_state_dict(load_checkpoint()["model"])
    expected = model(hb.io.read("images/1.png")[None], hb.Identity(), 25.0).lam.item()
    assert json.loads(Path("result/1.json").read_text())["lam"] == pytest.approx(expected)


def test_training_preserves_the_global_random_state():
    state = torch.get_rng_state()
    assert run_training("--steps", "1") == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_two_processes_compute_the_gradients_of_one():
    command = ["train", "train.yaml", "--steps", "1", "--output", "two"]
    subprocess.run([*TORCHRUN, *command], check=True, timeout=300)
    assert run_training("--steps", "1", "--output", "one") == 0
    # After one step, Adam's first moments are proportional to the gradients.
    expected, actual = (load_checkpoint(name)["optimizer"]["state"] for name in ("one", "two"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


def test_bad_input_on_one_process_is_reported_without_a_collective_error():
    Path("images/0.png").write_bytes(b"corrupt")  # the one validation example, read by rank 0 only
    command = [*TORCHRUN, "train", "train.yaml", "--validation_size", "1"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert re.search(r"hbmap: error: .*0\.png", process.stderr)
    assert re.search(r"exitcode\s*: 2", process.stderr)
    assert "RuntimeError" not in process.stderr


@pytest.mark.parametrize(
    ("modify_input", "setting"),
    [
        (lambda: shutil.copy("images/1.png", "images/2.png"), "images"),
        (lambda: shutil.copy("images/1.png", "images/0.png"), "images"),
        (lambda: shutil.copy("images/1.png", "images/4.png"), "images"),
        (lambda: Path("images/3.png").unlink(), "images"),
        (lambda: np.save("kernel.npy", np.eye(3, dtype=np.float32)), "operator"),
    ],
    ids=["training-image", "held-out-image", "added-image", "deleted-image", "kernel"],
)
def test_rerun_is_refused_after_an_input_file_changed(modify_input, setting, capsys):
    assert run_training("--steps", "1", *BLUR_ARGUMENTS) == 0
    expected = read_files()
    modify_input()
    assert run_training("--steps", "1", *BLUR_ARGUMENTS) == 2
    assert f"The files of {setting} have changed" in capsys.readouterr().err
    assert read_files() == expected


def test_changed_settings_are_refused_unless_overwrite_restarts(capsys):
    assert run_training("--steps", "2") == 0
    assert run_training("--simulate.sigma", "5") == 2
    assert "other settings for simulate.sigma (25.0, now 5.0)" in capsys.readouterr().err
    assert run_training("--simulate.sigma", "5", "--steps", "1", "--overwrite") == 0
    assert len(load_checkpoint()["history"]) == 1


@pytest.mark.parametrize("kill_before", REPORT_NAMES)
def test_rerun_writes_the_reports_after_a_kill(kill_before, monkeypatch):
    replace = Path.replace

    def replace_or_interrupt(path, target):
        if Path(target).name == kill_before:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        assert run_training("--steps", "1") == 130
    history = load_checkpoint()["history"]
    assert not Path("out", kill_before).exists()
    assert run_training("--steps", "1") == 0
    assert set(REPORT_NAMES) <= set(read_files())
    assert json.loads(Path("out/training.json").read_text()) == history


@pytest.mark.parametrize("name", ["checkpoint.pt", *REPORT_NAMES])
def test_file_that_no_run_wrote_is_not_replaced(name, capsys):
    Path("out").mkdir()
    Path("out", name).write_text("[1]")
    assert run_training() == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_files() == {name: b"[1]"}


def test_figure_in_the_image_directory_is_not_training_data():
    assert run_training("--steps", "1", "--output", "images") == 0
    assert run_training("--steps", "2", "--output", "images") == 0
    assert len(load_checkpoint("images")["history"]) == 2


def test_axes_select_the_layout_of_plain_arrays(photo):
    Path("arrays").mkdir()
    for index in range(2):
        np.save(f"arrays/{index}.npy", photo[0, 0, :, :, None].repeat(1, 1, 3).double().numpy())
    assert run_training("--images", "arrays", "--axes", "YXC", "--steps", "1") == 0
    assert load_checkpoint()["history"][0]["validation"] < -20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images missing", "missing"),
        ("--images images/0.png", "Set validation"),
        ("--output train.yaml", "is a file"),
        ("--output train.yaml/out", "is a file"),
        ("--model.prior TotalVariation --model.rule 0.1", "nothing to learn"),
        ("--model.rule LeastSquares", "gradient"),
        ("--learning_rate .inf", "learning_rate"),
        ("--transforms+ RandomVerticalFlip --transforms.p 2", "transforms has an invalid argument"),
        ("--transforms+ CenterCrop --transforms.size 0", "empty"),
        ("--transforms+ RandomCrop --transforms.size 32", "RandomCrop"),
        ("--transforms+ JPEG --transforms.quality 50", "JPEG"),
        ("--transforms+ FiveCrop --transforms.size 8", "expected one tensor"),
        ("--transforms+ RandomResize --transforms.min_size 8 --transforms.max_size 30", "shapes"),
    ],
)
def test_bad_input_names_the_cause_and_writes_no_checkpoint(arguments, message, capsys):
    assert run_training(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out/checkpoint.pt").exists()
    assert Path("train.yaml").read_text() == CONFIG
