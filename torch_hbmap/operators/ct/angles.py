"""The unit of view angles."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_values

type Angles = Sequence[float] | Tensor

# A scan in radians spans at least 30°, and stays within a turn and a half of zero.
_MIN_RADIAN_SPAN, _MAX_RADIAN_MAGNITUDE = math.pi / 6, 1.5 * math.tau


def convert_to_cpu_double(values: Angles | float) -> Tensor:
    """Return `values` as a constant in double precision."""
    # A tensor is moved before it is cast, because some devices have no float64.
    source = values.detach().cpu() if isinstance(values, Tensor) else values
    return torch.as_tensor(source, dtype=torch.float64, device="cpu")


def detect_radians(angles: Tensor) -> bool:
    """Return whether `angles` are a usual scan in radians, and not round numbers of degrees."""
    span, magnitude = float(angles.max() - angles.min()), float(angles.abs().max())
    is_plausible = span >= _MIN_RADIAN_SPAN and magnitude <= _MAX_RADIAN_MAGNITUDE
    is_round = bool(((4 * angles).round() == 4 * angles).all())
    return len(angles) > 2 and is_plausible and not is_round


def check_angles(angles: Angles) -> Tensor:
    """Return finite angles in degrees as a flat constant, and refuse angles in radians."""
    degrees = convert_to_cpu_double(angles).flatten()
    check_values("angles", degrees)
    if detect_radians(degrees):
        raise InputError(
            f"angles range from {degrees.min():.4g} to {degrees.max():.4g}, which suggests "
            f"radians, but degrees are expected. Convert them with torch.rad2deg, or add 360 if "
            f"they are degrees."
        )
    return degrees
