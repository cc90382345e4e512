"""Whole commands, with and without their start-up, against the same solves called from Python."""

from contextlib import closing
from functools import cache

from timing import Job, measure_median_seconds
from workloads.files import CommandWorkload, RunWorkload

import torch_hbmap as hb
from rows import Cells

_HELP_ARGUMENTS = ("run", "--help")


def _measure_seconds(job: Job) -> float:
    return measure_median_seconds({"job": job})["job"]


@cache
def _measure_start_up() -> tuple[float, float]:
    """Return the seconds and peak megabytes of a command that only starts."""
    with closing(CommandWorkload(*_HELP_ARGUMENTS)) as workload:
        return _measure_seconds(workload.run), workload.peak_megabytes


def measure_row(workload: CommandWorkload) -> Cells:
    start_up_seconds, megabytes = _measure_start_up()
    seconds, solve_cell = start_up_seconds, ""
    if workload.arguments != _HELP_ARGUMENTS:
        seconds, megabytes = _measure_seconds(workload.run), workload.peak_megabytes
    if isinstance(workload, RunWorkload):
        images = workload.images.split(1)
        solve_seconds = _measure_seconds(lambda: [hb.reconstruct(y, hb.Identity()) for y in images])
        solve_cell = f"{solve_seconds:.1f}"
    return {
        "Seconds": f"{seconds:.1f}",
        "After start-up": f"{seconds - start_up_seconds:.1f}",
        "Solves alone": solve_cell,
        "MB": f"{megabytes:.0f}",
    }
