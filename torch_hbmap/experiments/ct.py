"""The input of a CT run: from a file of counts or line integrals to y and a calibrated operator."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from torch_hbmap import io
from torch_hbmap.api.ct_calibration import calibrate_scan
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_count
from torch_hbmap.experiments.counts import Counts
from torch_hbmap.io.axes import SPATIAL_LETTERS, find_axes
from torch_hbmap.io.ct_scans import Scan, load_scan
from torch_hbmap.operators import Operator
from torch_hbmap.operators.ct.tomography import Tomography


@dataclass(frozen=True)
class CTSettings:
    """What must be known to read the input, before the operator is built."""

    is_cone: bool
    binning: int


class Acquisition(NamedTuple):
    """What the input states about the geometry."""

    angles: tuple[float, ...] | None
    detector_count: int  #: after binning


@dataclass(frozen=True)
class Projections:
    """One input of a CT run."""

    record: io.Record  #: with its axes
    has_rows: bool  #: whether the channels are detector rows, which are separate samples
    scan: Scan | None
    settings: CTSettings

    @property
    def acquisition(self) -> Acquisition:
        degrees = None if self.scan is None else self.scan.degrees
        width = _get_column_count(self.record)
        angles = None if degrees is None else tuple(degrees.tolist())
        return Acquisition(angles, width // self.settings.binning)

    def prepare_measurement(
        self, data: Tensor, counts: Counts | None, operator: Operator
    ) -> tuple[Tensor, Operator]:
        """Return the line integrals of the batch `data`, and `operator` calibrated to them."""
        y, mask = data, None
        if self.scan is not None and (counts is not None or self.scan.flat is not None):
            counts = counts or Counts()
            flat = self.scan.flat if counts.flat is None else counts.flat
            dark = self.scan.dark if counts.dark is None else counts.dark
            counts = replace(counts, flat=flat, dark=dark)
        if counts is not None:
            sinogram, is_valid = counts.compute_sinogram(data.flatten(0, 1).cpu(), self.has_rows)
            y, weights = (
                self._bin_detector(values).unflatten(0, data.shape[:2]).to(data.device)
                for values in (sinogram, is_valid[:, None].float())
            )
            mask = weights > 0.5
        if not isinstance(operator, Tomography) or y.is_complex():
            return y, operator
        return y, calibrate_scan(y, operator, mask)

    def _bin_detector(self, values: Tensor) -> Tensor:
        binning = self.settings.binning
        for axis in (-1, -2) if self.settings.is_cone else (-1,):
            _check_binning(binning, values.shape[axis])
            values = values.unfold(axis, binning, binning).mean(-1)
        return values


def load_projections(source: str, axes: str | None, settings: CTSettings) -> Projections:
    """Read `source`. A 3-D array without `axes` is `(angles, rows, detectors)`."""
    scan = load_scan(source)
    record = io.load_record(source) if scan is None else scan.record
    is_stack = axes is None and record.array.ndim == 3 and set(record.axes or "").isdisjoint("CS")
    has_rows = is_stack and not settings.is_cone and min(record.array.shape) > 1
    if has_rows:
        record = replace(record, array=record.array.swapaxes(0, 1), axes=None).with_axes("CYX")
    else:
        record = record.with_axes("ZYX" if is_stack and settings.is_cone else axes)
    _check_binning(settings.binning, _get_column_count(record))
    return Projections(record, has_rows, scan, settings)


def _get_column_count(record: io.Record) -> int:
    return int(record.array.shape[find_axes(record.axes or "", SPATIAL_LETTERS)[-1]])


def _check_binning(binning: int, pixel_count: int) -> None:
    if check_count("counts.binning", binning) > pixel_count:
        raise InputError(f"counts.binning={binning} exceeds the {pixel_count} detector pixels.")
