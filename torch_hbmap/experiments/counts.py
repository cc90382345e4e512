"""Raw detector counts of a CT scan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.operators.ct.preprocessing import compute_line_integrals


@dataclass(frozen=True)
class Counts:
    """Treat the input as raw CT counts: (angles, detectors) or (angles, rows, detectors)."""

    flat: Tensor | None = None
    """The flat field (open beam): one or more frames. By default, that of a scan file."""
    dark: Tensor | None = None
    """The dark field (no beam): one or more frames. By default, that of a scan file, or zero."""
    binning: int = 1
    """The number of adjacent detector columns that are averaged, and for ConeBeam of rows too."""

    def compute_sinogram(self, counts: Tensor, channels_are_rows: bool) -> tuple[Tensor, Tensor]:
        """Return the line integrals of `(C, angles, *detector)`, and a mask of its live pixels.

        Detector rows have their own flat and dark fields. Other channels share them.
        """
        if self.flat is None:
            raise InputError("counts.flat is required, because the input file has no flat field.")
        if any(
            values is not None and values.is_complex() for values in (counts, self.flat, self.dark)
        ):
            raise InputError("The input, counts.flat or counts.dark is complex; expected real.")
        if counts.ndim < 3:
            raise InputError(
                f"counts needs an input with an angle axis and a detector axis, but its spatial "
                f"shape is {tuple(counts.shape[1:])}. For (angles, rows, detectors), set no axes."
            )
        dark = 0.0 if self.dark is None else self.dark
        has_row_fields = self.flat.ndim == 3 or self.flat.shape[:-1] == counts.shape[:1]
        if counts.ndim == 3 and (channels_are_rows or has_row_fields):
            sinogram, is_valid = compute_line_integrals(counts.transpose(0, 1), self.flat, dark)
            return sinogram.transpose(0, 1), is_valid
        channels = [compute_line_integrals(channel, self.flat, dark) for channel in counts]
        sinogram, is_valid = map(torch.stack, zip(*channels, strict=True))
        return sinogram, is_valid
