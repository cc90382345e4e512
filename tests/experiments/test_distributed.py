import subprocess
from pathlib import Path

import pytest

from tests.catalogue import TORCHRUN
from tests.commands import load_score_rows, read_files, run_comparison, run_denoising, save_image

COMPARISON = "images: in\nproblems: {p: {sigma: 20}}\nmethods: {m: {model: {rule: 0.04}}}"
#: Runs one command with a default collective timeout that rank 1 exceeds.
SLOW_RANK_PROGRAM = """
import os, sys, time
from datetime import timedelta
from pathlib import Path

from torch import distributed

from tests.commands import run_denoising
from torch_hbmap.cli import main
from torch_hbmap.experiments import runner

rank, run_job = os.environ["RANK"], runner.Job.run

def run_job_slowly(job):
    distributed.group.WORLD.set_timeout(timedelta(seconds=0.2))
    time.sleep(1 if rank == "1" else 0)
    return run_job(job)

runner.Job.run = run_job_slowly
if sys.argv[1] == "run":
    exit_code = run_denoising("in", "--output", "two")
else:
    exit_code = main(["compare", "compare.yaml", "--figures", "0", "--output", "two"])
Path(f"exit-code-{rank}").write_text(str(exit_code))
"""


def read_images(directory):
    return {name: data for name, data in read_files(directory).items() if name.endswith(".npy")}


@pytest.mark.parametrize(
    ("command", "run_alone", "load_results"),
    [
        ("run", lambda: run_denoising("in"), read_images),
        ("compare", lambda: run_comparison(COMPARISON), load_score_rows),
    ],
    ids=["run", "compare"],
)
def test_slow_rank_finishes_and_all_ranks_return_the_worst_exit_code(
    command, run_alone, load_results, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    for index in range(4):
        save_image(f"in/{index}.npy", seed=index)
    Path("in/bad.tif").write_text("not an image")
    Path("slow_rank.py").write_text(SLOW_RANK_PROGRAM)
    assert run_alone() == 2
    subprocess.run([*TORCHRUN[:-1], "slow_rank", command], check=True, timeout=300)
    assert [Path(f"exit-code-{rank}").read_text() for rank in range(2)] == ["2", "2"]
    assert len(load_results("two")) == 4
    assert load_results("two") == load_results("out")
