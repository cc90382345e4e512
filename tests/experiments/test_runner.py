import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_hbmap as hb
from tests.commands import read_files, run_comparison, run_denoising, save_image
from torch_hbmap.core.errors import InputError

COMPARISON = "images: in\nproblems: {p: {sigma: 20}}\nmethods: {m: {model: {rule: 0.04}}}"
COMMANDS = {"run": lambda: run_denoising("in"), "compare": lambda: run_comparison(COMPARISON)}
#: Exits without cleanup once the second input's image is staged.
CRASHING_PROGRAM = """
import os
from tests.commands import run_denoising
from torch_hbmap import io

def save_and_crash(path, record, save_record=io.save_record):
    saved_path = save_record(path, record)
    return os._exit(9) if path.name == "1" else saved_path

io.save_record = save_and_crash
run_denoising("in")
"""


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(3):
        save_image(f"in/{index}.npy", seed=index)


def fail_first_reconstruction(monkeypatch, error):
    errors, forward = [error], hb.Reconstructor.forward

    def fail_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        return forward(*args, **kwargs)

    monkeypatch.setattr(hb.Reconstructor, "forward", fail_once)


def test_bad_file_does_not_stop_the_others_and_rerun_skips_finished_ones(capsys):
    save_image("in/0.png")
    Path("in/bad.tif").write_text("not an image")
    assert run_denoising("in") == 2
    output, error = capsys.readouterr()
    assert (output.count("Wrote"), error.count("error: bad.tif")) == (4, 1)
    assert {"0_npy.npy", "0_png.png", "1.npy"} < read_files("out").keys()

    Path("in/bad.tif").unlink()
    shutil.copy("in/1.npy", "in/2.npy")
    assert run_denoising("in") == 0
    assert capsys.readouterr().out.count("Wrote") == 1
    assert run_denoising("in/*.npy", "--sigma", "9") == 0
    assert capsys.readouterr().out.count("Wrote") == 3


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("error_type", [TypeError, ValueError, RuntimeError, KeyError])
def test_internal_error_is_not_reported_as_bad_input(command, error_type, monkeypatch, capsys):
    fail_first_reconstruction(monkeypatch, error_type("defect"))
    assert COMMANDS[command]() == 3
    error = capsys.readouterr().err
    assert "Traceback" in error
    assert "hbmap: error" not in error
    assert sorted(path.name for path in Path("out").rglob("?.json")) == ["1.json", "2.json"]


@pytest.mark.parametrize("command", COMMANDS)
def test_job_that_exceeds_memory_gets_one_message(command, monkeypatch, capsys):
    with pytest.raises(RuntimeError) as allocation:
        torch.empty(2**60, dtype=torch.uint8)
    for error, message in (
        (InputError("It needs 80 GB of memory."), "It needs 80 GB of memory."),
        (allocation.value, "ran out of memory"),
        (MemoryError(), "ran out of memory"),
    ):
        fail_first_reconstruction(monkeypatch, error)
        assert COMMANDS[command]() == 2
        error_text = capsys.readouterr().err
        assert message in error_text
        assert "Traceback" not in error_text


def test_failed_write_leaves_no_files(monkeypatch):
    def fail(*args):
        raise OSError("disk full")

    monkeypatch.setattr("torch_hbmap.experiments.plots.create_run_figure", fail)
    assert run_denoising("in/0.npy", "--figure", "true") == 2
    assert not list(Path("out").iterdir())


def test_killed_run_resumes_and_leaves_no_staging_files(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert subprocess.run([sys.executable, "-c", CRASHING_PROGRAM], timeout=300).returncode == 9
    assert Path("out/.partial-1/1.npy").exists()
    assert run_denoising("in") == 0
    assert capsys.readouterr().out.count("Wrote") == 2
    suffixes = (".npy", ".json", ".config.yaml")
    expected = {f"{index}{suffix}" for index in range(3) for suffix in suffixes}
    assert {path.name for path in Path("out").iterdir()} == expected
