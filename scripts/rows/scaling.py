"""The cost of ten times the pixels, and of a batch relative to separate solves of its samples."""

from timing import measure_median_seconds, measure_peak_megabytes
from workloads.solvers import BatchScalingWorkload, SizeScalingWorkload

from rows import Cells


def measure_row(workload: SizeScalingWorkload | BatchScalingWorkload) -> Cells:
    is_size_scaling = isinstance(workload, SizeScalingWorkload)
    run_count = 3 if is_size_scaling else 1
    jobs = {
        "job": workload.run,
        "baseline": lambda: [workload.run_baseline() for _ in range(run_count)],
    }
    seconds = measure_median_seconds(jobs, budget_seconds=3)
    cells = {"Time": f"{run_count * seconds['job'] / seconds['baseline']:.3g}", "Memory": ""}
    if is_size_scaling:
        large, small = map(measure_peak_megabytes, (workload.run, workload.run_baseline))
        cells["Memory"] = f"{large / small:.3g}"
    return cells
