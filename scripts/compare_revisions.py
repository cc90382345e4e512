"""Time the torch_hbmap job of every benchmark row in another checkout and in this one.

Each checkout has one persistent worker process. The workers alternate and never run concurrently.
A time is the minimum over all runs, and the ratio is this checkout's time over the other's.
"""

import argparse
import math
import multiprocessing
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import describe_machine, format_milliseconds, time_job

#: A row's rounds continue for at least this long.
ROW_BUDGET_SECONDS = 1.0
#: A first round that takes longer is not repeated by default, as its warm-up cost is negligible.
LONG_ROUND_SECONDS = 5.0
#: A worker repeats a short job for this long in each round, to refill the caches after a switch.
MIN_TURN_SECONDS = 0.05
SLOWDOWN_THRESHOLD = 1.1


class FirstRun(NamedTuple):
    seconds: float
    megabytes: float
    output: np.ndarray | None


class Worker:
    """The state of a worker process. Only workers import torch_hbmap."""

    def __init__(self, checkout: Path) -> None:
        sys.path.insert(0, str(checkout))
        import workloads

        import torch_hbmap as hb

        warnings.simplefilter("ignore", hb.ConvergenceWarning)
        torch.set_grad_enabled(False)
        self.rows = {
            f"{section}: {name}": factory
            for section, list_rows in workloads.SECTIONS.items()
            for name, factory in list_rows()
        }
        self.workload = None

    def get_row_names(self) -> list[str]:
        return list(self.rows)

    def open_row(self, name: str, calibration: float | None) -> tuple[list[str], float | None]:
        """Create the row's workload, and return its job labels and its calibration."""
        self.workload = self.rows[name]()
        if calibration is not None:
            self.workload.calibration = calibration
        return list(self.workload.get_jobs()), self.workload.calibration

    def close_row(self) -> None:
        if self.workload is not None:
            self.workload.close()
        self.workload = None

    def run_first(self, label: str) -> FirstRun:
        job, runs = self.workload.get_jobs()[label], []
        megabytes = self.workload.measure_megabytes(lambda: runs.append(time_job(job)))
        result, seconds = runs[0]
        output = self.workload.get_output(result)
        return FirstRun(seconds, megabytes, None if output is None else output.numpy(force=True))

    def measure_seconds(self, label: str) -> float:
        job, durations = self.workload.get_jobs()[label], []
        while sum(durations) < MIN_TURN_SECONDS:
            durations.append(time_job(job)[1])
        return min(durations)


_worker: Worker


def _initialise_worker(checkout: Path) -> None:
    global _worker
    _worker = Worker(checkout)


def _dispatch_to_worker(method: Callable[..., Any], *arguments: object) -> Any:
    return method(_worker, *arguments)


def call_worker(pool: ProcessPoolExecutor, method: Callable[..., Any], *arguments: object) -> Any:
    """Run a method of `Worker` in the process of `pool`, and wait for its result."""
    return pool.submit(_dispatch_to_worker, method, *arguments).result()


def format_difference(reference: np.ndarray | None, output: np.ndarray | None) -> str:
    if reference is None and output is None:
        return ""
    if np.shape(reference) != np.shape(output):
        return f"shapes {np.shape(reference)} and {np.shape(output)}"
    return f"{np.linalg.norm(output - reference) / np.linalg.norm(reference):.1e}"


def compare_job(
    pools: Sequence[ProcessPoolExecutor], label: str, min_round_count: int | None
) -> tuple[float, list[str]]:
    """Return the time ratio and the table cells of one job of the open row."""
    start_time = time.perf_counter()
    first_runs = [call_worker(pool, Worker.run_first, label) for pool in pools]
    seconds = [run.seconds for run in first_runs]
    min_round_count = min_round_count or (1 if sum(seconds) > LONG_ROUND_SECONDS else 2)
    round_count = 1
    while round_count < min_round_count or time.perf_counter() - start_time < ROW_BUDGET_SECONDS:
        for index in (1, 0) if round_count % 2 else (0, 1):  # the order alternates to cancel drift
            duration = call_worker(pools[index], Worker.measure_seconds, label)
            seconds[index] = min(seconds[index], duration)
        round_count += 1
    ratio = seconds[1] / seconds[0]
    return ratio, [
        *map(format_milliseconds, seconds),
        f"{ratio:.2f}",
        *(f"{run.megabytes:.0f}" for run in first_runs),
        format_difference(*(run.output for run in first_runs)),
    ]


def compare_row(
    pools: Sequence[ProcessPoolExecutor], name: str, min_round_count: int | None
) -> Iterator[tuple[str, float]]:
    """Print a line for each job of a row, and yield its name and time ratio: NaN if it failed."""
    try:
        labels, calibration = call_worker(pools[0], Worker.open_row, name, None)
        call_worker(pools[1], Worker.open_row, name, calibration)
        for label in labels:
            job_name = f"{name}, {label}" if label else name
            ratio, cells = compare_job(pools, label, min_round_count)
            print(f"| {' | '.join([job_name, *cells])} |", flush=True)
            yield job_name, ratio
    except Exception as error:  # one failing row must not discard the remaining rows
        print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr, flush=True)
        yield name, math.nan
    finally:
        for pool in pools:
            call_worker(pool, Worker.close_row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root directory of the other checkout")
    parser.add_argument("--only", default="", help="a regular expression for 'section: job, input'")
    parser.add_argument("--repeat", type=int, help="the minimum number of rounds for each row")
    options = parser.parse_args()
    if not (options.checkout / "torch_hbmap/__init__.py").is_file():
        parser.error(f"checkout is {options.checkout}; expected a directory with torch_hbmap/.")

    ratios, context = {}, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _initialise_worker, (checkout,)))
            for checkout in (options.checkout.resolve(), Path(__file__).resolve().parents[1])
        ]
        names = call_worker(pools[1], Worker.get_row_names)
        if not (names := [name for name in names if re.search(options.only, name)]):
            parser.error(f"--only {options.only!r} matches no row.")
        print(f"{describe_machine()}\n")
        print("| Row | Other ms | ms | Ratio | Other MB | MB | Relative difference |")
        print("|---" * 7 + "|")
        for name in names:
            ratios.update(compare_row(pools, name, options.repeat))

    if measured := {name: ratio for name, ratio in ratios.items() if not math.isnan(ratio)}:
        mean_ratio = statistics.geometric_mean(measured.values())
        print(f"\nGeometric mean ratio over {len(measured)} jobs: {mean_ratio:.2f}")
    for name, ratio in measured.items():
        if ratio > SLOWDOWN_THRESHOLD:
            print(f"Ratio above {SLOWDOWN_THRESHOLD}: {name} ({ratio:.2f})")
    if failed := [name for name in ratios if name not in measured]:
        sys.exit(f"Failed rows: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
