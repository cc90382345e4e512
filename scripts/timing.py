"""Measurement of time and memory."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Job = Callable[[], object]


def time_job(job: Job) -> tuple[object, float]:
    """Run `job`, and return its result and its duration in seconds."""
    start_time = time.perf_counter()
    return job(), time.perf_counter() - start_time


def measure_median_seconds[Key](
    jobs: Mapping[Key, Job], budget_seconds: float = 1.0
) -> dict[Key, float]:
    """Time interleaved rounds of `jobs`, so that drift in the machine's speed affects all equally.

    The first round is a warm-up. It is used only if it exceeds ten times `budget_seconds`.
    """

    def time_round() -> dict[Key, float]:
        return {key: time_job(job)[1] for key, job in jobs.items()}

    warm_up = time_round()
    if (total := sum(warm_up.values())) > 10 * budget_seconds:
        return warm_up
    min_round_count = 3 if total < 2 * budget_seconds else 1
    round_count = min(max(round(budget_seconds / total), min_round_count), 101)
    rounds = [time_round() for _ in range(round_count)]
    return {key: statistics.median(times[key] for times in rounds) for key in jobs}


def measure_peak_megabytes(job: Job) -> float:
    """Return the increase in this process's resident memory during `job`. Requires glibc."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    initial_megabytes = _read_peak_megabytes()
    job()
    return _read_peak_megabytes() - initial_megabytes


def parse_peak_megabytes(process_status: str) -> float:
    """Return the peak resident memory in the text of a /proc/PID/status file."""
    return int(re.search(r"VmHWM:\s*(\d+)", process_status)[1]) * 1024 / 1e6


def format_milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):g}"


def describe_machine() -> str:
    return f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}"


def _read_peak_megabytes() -> float:
    return parse_peak_megabytes(Path("/proc/self/status").read_text())
