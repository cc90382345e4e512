"""Reading a file into a channels-first float tensor, against the usual library for its format."""

import numpy as np
import torch
from workloads.files import ReaderWorkload

from rows import Cells, compare_timings


def measure_row(workload: ReaderWorkload) -> Cells:
    def read_with_peer() -> torch.Tensor:
        array = workload.read_array(workload.path)
        array = np.moveaxis(array, -1, 0) if workload.has_channels else array
        return torch.from_numpy(np.ascontiguousarray(array, np.result_type(array, np.float32)))

    peers = {workload.library_name: read_with_peer}
    return compare_timings(workload.run, peers, {}, budget_seconds=0.5)
