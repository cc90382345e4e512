"""The interface of a benchmark row's workload."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from timing import Job, measure_peak_megabytes
from torch import Tensor

import torch_hbmap as hb


class Workload(ABC):
    """The inputs of one row, and the jobs that torch_hbmap runs on them."""

    #: A job parameter that the library computes. Two revisions must be given the same value.
    calibration: float | None = None

    @abstractmethod
    def run(self) -> object:
        """Run the main job."""

    def get_jobs(self) -> dict[str, Job]:
        """Return the main job under the label "", and its variants under their labels."""
        return {"": self.run}

    def get_output(self, result: object) -> Tensor | None:
        """Return the values by which to compare a job's `result` between revisions."""
        return result.x if isinstance(result, hb.Result) else result

    def measure_megabytes(self, job: Job) -> float:
        """Run `job` once, and return its peak memory."""
        return measure_peak_megabytes(job)

    def close(self) -> None:  # noqa: B027
        """Delete any temporary files."""


#: A row's name, and the factory of its workload.
Row = tuple[str, Callable[[], Workload]]
