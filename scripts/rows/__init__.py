"""The sections of benchmark.py. Each module's `measure_row` maps a workload to table cells."""

from collections.abc import Mapping

from timing import Job, format_milliseconds, measure_median_seconds, measure_peak_megabytes

Cells = dict[str, str]


def compare_timings(
    job: Job, peers: Mapping[str, Job], variants: Mapping[str, Job], budget_seconds: float = 1
) -> Cells:
    """Measure `job` and its `variants`, and its speed-up over the fastest of `peers`."""
    seconds = measure_median_seconds({"ms": job, **variants, **peers}, budget_seconds)
    cells = {name: format_milliseconds(seconds[name]) for name in ("ms", *variants)}
    cells |= {"MB": f"{measure_peak_megabytes(job):.0f}", "Fastest peer": "", "Speed-up": ""}
    if peer := min(peers, key=seconds.get, default=None):
        cells |= {"Fastest peer": peer, "Speed-up": f"{seconds[peer] / seconds['ms']:.1f}"}
    return cells
