"""Reconstruction of a series of MRI scans, each with its own operator and solve."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_hbmap import io
from torch_hbmap.core.batching import map_batch
from torch_hbmap.core.padding import crop_or_pad
from torch_hbmap.core.results import Result
from torch_hbmap.experiments.mri_scans import Scan, ScanSeries
from torch_hbmap.operators import NonCartesianMRI, Operator
from torch_hbmap.operators.mri.coils import CoilOperator


class OperatorSeries(Operator):
    """One operator for each sample. Outputs of `shapes` are zero-padded to the largest."""

    varies_by_sample = True

    def __init__(self, operators: Sequence[Operator], shapes: Sequence[torch.Size]) -> None:
        super().__init__()
        self.operators: Any = nn.ModuleList(operators)
        self.shapes = shapes

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.operators, x.split(1), strict=True)
        return self.join_scans([operator(image) for operator, image in pairs])

    def adjoint(self, y: Tensor) -> Tensor:
        return torch.cat([operator.adjoint(scan) for scan, operator in self.split_scans(y)])

    def first_guess(self, y: Tensor) -> Tensor | None:
        guesses: list[Any] = [operator.first_guess(scan) for scan, operator in self.split_scans(y)]
        return None if guesses[0] is None else torch.cat(guesses)

    def join_scans(self, scans: Sequence[Tensor]) -> Tensor:
        """Return the batch of `scans`."""
        return torch.cat([crop_or_pad(scan, max(self.shapes)) for scan in scans])

    def split_scans(self, y: Tensor) -> list[tuple[Tensor, Operator]]:
        """Return each sample of `y` without its padding, and its operator."""
        rows = zip(y.split(1), self.shapes, self.operators, strict=True)
        return [(crop_or_pad(scan, shape), operator) for scan, shape, operator in rows]


def arrange_scans(
    series: ScanSeries, first_operator: Operator, build_operator: Callable[[Scan], Operator]
) -> tuple[io.Record, Tensor, Operator] | None:
    """Return the result's record, y and the operator, or None unless each scan gives one image."""
    encoders = [module for module in first_operator.modules() if isinstance(module, CoilOperator)]
    if not encoders or (encoders[0].maps is None and series.kspace.shape[1] > 1):
        return None
    scans = [Scan(series, index) for index in range(len(series.kspace))]
    record, operators = series.create_image_record(first_operator), [first_operator]
    if len(scans) == 1:
        return record, scans[0].samples, first_operator
    for scan in scans[1:]:
        operators.append(operator := build_operator(scan))
        if (
            isinstance(operator, NonCartesianMRI)
            and isinstance(first_operator, NonCartesianMRI)
            and torch.equal(operator.trajectory, first_operator.trajectory)
        ):
            operator.nufft = first_operator.nufft  # its matrices are larger than the scan
    joined = OperatorSeries(operators, [scan.samples.shape[2:] for scan in scans])
    return record, joined.join_scans([scan.samples for scan in scans]), joined


def solve_each_scan(
    solve: Callable[[Tensor, Operator], Result], y: Tensor, operator: Operator
) -> Result:
    """Solve the samples of an `OperatorSeries` in turn, and any other batch at once."""
    if not isinstance(operator, OperatorSeries):
        return solve(y, operator)
    return _concatenate_results([solve(*pair) for pair in operator.split_scans(y)])


def _concatenate_results(results: Sequence[Result]) -> Result:
    record_count = max(len(result.history.lam) for result in results)
    records = torch.arange(record_count, device=results[0].x.device)

    def concatenate_histories(*parts: Tensor) -> Tensor:
        return torch.cat([part[records.clamp_max(len(part) - 1)] for part in parts], 1)

    history = map_batch(concatenate_histories, *(result.history for result in results))
    fields = {
        name: map_batch(lambda *parts: torch.cat(parts), *(vars(r)[name] for r in results))
        for name in vars(results[0]).keys() - {"history", "status"}
    }
    return Result(**fields, history=history, status=tuple(r.status[0] for r in results))
