"""The job loop of `hbmap run` and `hbmap compare`: skipping, error isolation and distribution."""

import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import torch
from tqdm import tqdm

from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.distributed import DistributedContext
from torch_hbmap.experiments.outputs import Manifest, OutputGroup, PendingOutputs

OutputWriter = Callable[[PendingOutputs], None]


class Outcome(IntEnum):
    """How a job ended, in order of severity."""

    SUCCEEDED = 0
    NOT_CONVERGED = 1
    BAD_INPUT = 2  #: includes a missing resource, such as disk space or memory
    INTERNAL_ERROR = 3


@dataclass
class JobResult:
    """The outcome of a job, with its manifest unless it failed."""

    outcome: Outcome = Outcome.SUCCEEDED
    manifest: Manifest | None = None


class Job(ABC):
    """A unit of work with one group of output files. Constructing it reads no file."""

    label: str  #: identifies the job in diagnostics

    @property
    @abstractmethod
    def outputs(self) -> OutputGroup:
        """The files that the job owns."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash of everything on which the outputs depend."""

    @abstractmethod
    def compute_outputs(self) -> OutputWriter:
        """Do the work, and return the function that writes its files."""

    @abstractmethod
    def finish(self, manifest: Manifest, was_skipped: bool) -> Outcome:
        """Handle the new or verified outputs, and return the outcome that they record."""

    def run(self) -> JobResult:
        """Compute and commit the outputs, unless up-to-date ones exist."""
        fingerprint = self.compute_fingerprint()
        manifest = self.outputs.load_verified_manifest(fingerprint)
        was_skipped = manifest is not None
        if manifest is None:
            self.outputs.check_writable()
            write_outputs = self.compute_outputs()
            with self.outputs.write(fingerprint) as pending:
                write_outputs(pending)
            manifest = pending.report
        return JobResult(self.finish(manifest, was_skipped), manifest)


def run_jobs[T](
    items: Sequence[T], create_job: Callable[[T], Job], context: DistributedContext, unit: str
) -> list[JobResult]:
    """Run this rank's share of the jobs, and return the results of all ranks in item order.

    A failed job is reported and does not stop the others. Each job is created when it starts, so
    that only one holds data at a time.
    """
    indexed_results = []
    indices = range(context.rank, len(items), context.world_size)
    for index in tqdm(indices, unit=unit, disable=len(items) == 1 or context.rank > 0):
        job = create_job(items[index])
        indexed_results.append((index, run_isolated(job.label, job.run)))
    results = dict(context.all_gather(indexed_results))
    return [results[index] for index in range(len(items))]


def run_isolated(label: str, function: Callable[[], JobResult]) -> JobResult:
    """Call `function`, and print its warnings and its error with the prefix `label`."""
    try:
        with report_warnings(label), torch.no_grad():
            return function()
    except Exception as error:
        return JobResult(report_error(error, label))


def get_worst_outcome(results: Iterable[JobResult]) -> Outcome:
    """Return the most severe outcome."""
    return max((result.outcome for result in results), default=Outcome.SUCCEEDED)


def report_error(error: Exception, label: str = "") -> Outcome:
    """Print bad input or a missing resource as one message, and any other error as a traceback."""
    prefix = f"{label}: " if label else ""
    if isinstance(error, InputError | OSError):
        print_diagnostic("error", f"{prefix}{error}")
        return Outcome.BAD_INPUT
    # torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        advice = "Select a region with FILE:[INDEX], or use a device with more memory."
        print_diagnostic("error", f"{prefix}The job ran out of memory. {advice}")
        return Outcome.BAD_INPUT
    details = "".join(traceback.format_exception(error)).rstrip()
    print_diagnostic("internal error", f"{prefix}unexpected {type(error).__name__}\n{details}")
    return Outcome.INTERNAL_ERROR


def print_diagnostic(severity: str, message: str) -> None:
    """Print to standard error, above any progress bar."""
    tqdm.write(f"hbmap: {severity}: {message}", file=sys.stderr)


@contextmanager
def report_warnings(label: str) -> Iterator[None]:
    """Print the warnings of the block as diagnostics with the prefix `label`."""
    with warnings.catch_warnings(record=True, action="default") as caught:
        try:
            yield
        finally:
            for warning in caught:
                print_diagnostic("warning", f"{label}: {warning.message}")
