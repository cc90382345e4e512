"""Each rule's time relative to that of one total-variation solve at the λ that it chose."""

from functools import partial

from timing import format_milliseconds, measure_median_seconds, measure_peak_megabytes
from workloads.solvers import RuleWorkload

import torch_hbmap as hb
from rows import Cells


def measure_row(workload: RuleWorkload) -> Cells:
    weight = workload.run().weight
    fixed_solve = partial(hb.reconstruct, workload.y, workload.operator, 1.0, rule=weight)
    seconds = measure_median_seconds(workload.get_jobs() | {"fixed": fixed_solve})
    ratios = {label: f"{time / seconds['fixed']:.1f}" for label, time in seconds.items()}
    return {
        "ms": format_milliseconds(seconds[""]),
        "MB": f"{measure_peak_megabytes(workload.run):.0f}",
        "Solves": ratios[""],
        "With no σ": ratios.get("no σ", ""),
    }
