"""Processing of projections that does not depend on the scan geometry."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_values
from torch_hbmap.operators.ct.columns import interpolate_columns

# A pixel is dead if its response to the open beam, or its mean transmission, is below this.
_MIN_RELATIVE_RESPONSE = 0.01


def compute_line_integrals(
    counts: Tensor, flat: Tensor, dark: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Apply flat-field correction and the Beer-Lambert law to `(angles, *detector)` counts.

    Return the line integrals, and a mask that is False at dead pixels, which are interpolated.
    """
    counts = _convert_counts("counts", counts)
    flat, dark = _average_frames("flat", flat, counts), _average_frames("dark", dark, counts)
    beam, signal = (flat - dark).expand(counts.shape[1:]), counts - dark
    if beam.median() <= 0:
        raise InputError(
            f"flat must exceed dark, but does not at {int((beam <= 0).sum())} of {beam.numel()} "
            f"pixels. Check that the two are not swapped."
        )
    is_valid = beam > _MIN_RELATIVE_RESPONSE * beam.median()
    if counts.ndim > 1 and len(counts) > 1:
        spread, mean = torch.std_mean(signal.detach(), 0)
        is_silent = (mean <= 3 * spread / len(counts) ** 0.5) & (
            mean < _MIN_RELATIVE_RESPONSE * beam
        )
        is_valid &= ~is_silent
    floor = _estimate_count_floor(counts.detach(), signal.detach(), is_valid)
    integrals = (beam.where(is_valid, 1) / signal.clamp_min(floor)).log()
    return integrals if is_valid.all() else interpolate_columns(integrals, is_valid), is_valid


def _estimate_count_floor(counts: Tensor, signal: Tensor, is_valid: Tensor) -> float:
    """Return the least signal that the detector resolves, which replaces smaller ones."""
    if (counts == counts.round()).all():
        return 1.0
    # Counts in other units fall below the dark level by about the size of the readout noise.
    starved = signal[(signal <= 0) & is_valid]
    noise = starved.square().mean().sqrt().nan_to_num()
    return float(signal.where(signal > 0, signal.abs().max()).min().maximum(noise / 2))


def _convert_counts(name: str, values: Tensor | float) -> Tensor:
    counts = torch.as_tensor(values)
    if counts.is_complex():
        raise InputError(f"{name} has dtype {counts.dtype}, but detector counts are real.")
    counts = counts if counts.dtype == torch.float64 else counts.float()
    check_values(name, counts)
    if (counts < 0).any():
        raise InputError(
            f"{name} holds negative counts, down to {counts.min():g}. Pass the raw detector values."
        )
    return counts


def _average_frames(name: str, values: Tensor | float, counts: Tensor) -> Tensor:
    """Return a flat or dark field that broadcasts against one projection of `counts`."""
    frames = _convert_counts(name, values)
    field = frames.mean(0) if frames.ndim == counts.ndim else frames
    if field.ndim and field.shape != counts.shape[-field.ndim :]:
        raise InputError(
            f"{name} has shape {tuple(frames.shape)}, but must match one projection of counts, "
            f"{tuple(counts.shape[1:])}, optionally after a leading axis of frames."
        )
    return field.to(counts.device)
