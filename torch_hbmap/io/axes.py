"""Axis letters: their validation, and their inference where the array leaves no doubt."""

import math

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import Array

#: Channel, colour sample and time. These axes are flattened into the channel axis of a tensor.
CHANNEL_LETTERS = "CST"
SPATIAL_LETTERS = "ZYX"
_MAX_COLOUR_COUNT = 4
_MAX_PLANE_PAIRS = 8
_BLOCKS_PER_SIDE = 12
#: Adjacent planes of a volume share more than this fraction of their structure.
_MIN_SHARED_FRACTION = 0.2


def find_axes(axes: str, letters: str) -> list[int]:
    """Return the indices in `axes` of any of `letters`."""
    return [index for index, letter in enumerate(axes) if letter in letters]


def check_axes(axes: str, shape: tuple[int, ...]) -> None:
    """Raise InputError unless `axes` describes an image of `shape`."""
    if (
        len(axes) != len(shape)
        or set(axes) - set(CHANNEL_LETTERS + SPATIAL_LETTERS)
        or not 1 <= len(find_axes(axes, SPATIAL_LETTERS)) <= 3
    ):
        raise InputError(
            f"axes={axes!r} must have a letter for each axis of shape {shape}: C for channels, "
            f"and Z, Y or X for one to three spatial axes."
        )


def infer_axes(array: Array) -> str:
    """Return the axes of an unlabelled single-channel array, or raise if they are ambiguous."""
    shape = array.shape
    sizes = [size for size in shape if size > 1]
    if not sizes:
        raise InputError(f"The array has shape {shape}; an image needs more than one value.")
    choices = "CYX, YXC or ZYX" if len(shape) == 3 else "CZYX, ZYXC, TCYX or similar"
    if len(sizes) > 3 or (len(sizes) == 3 and min(sizes[0], sizes[-1]) <= _MAX_COLOUR_COUNT):
        raise InputError(f"An array of shape {shape} is ambiguous. Set axes to {choices}.")
    if len(sizes) == 3 and np.iscomplexobj(array):
        raise InputError(
            f"A complex array of shape {shape} is ambiguous: an axis may index coils or slices. "
            f"Set axes to {choices}, with C for coils."
        )
    letters = iter(SPATIAL_LETTERS[-len(sizes) :])
    return "".join(next(letters) if size > 1 else "C" for size in shape)


def check_planes_related(array: Array, axes: str, axis: int) -> None:
    """Raise InputError if the planes of a presumed volume are separate images along `axis`."""
    spatial_axes = find_axes(axes, SPATIAL_LETTERS)
    if len(spatial_axes) < 3 or axis not in spatial_axes or array.shape[axis] < 2:
        return
    first_channel = tuple(slice(None) if letter in SPATIAL_LETTERS else 0 for letter in axes)
    if _are_planes_unrelated(np.moveaxis(array[first_channel], spatial_axes.index(axis), 0)):
        plane_letters = iter("YX")
        separate_axes = "".join(
            "C" if index == axis else next(plane_letters) if index in spatial_axes else letter
            for index, letter in enumerate(axes)
        )
        raise InputError(
            f"An array of shape {array.shape} is ambiguous: the file does not name axis {axis}, "
            f"and the planes along it are unrelated. For separate images, set axes to "
            f"{separate_axes} and separate_channels to true; for a volume, set axes to {axes}."
        )


def _are_planes_unrelated(planes: Array) -> bool:
    """Whether the planes have significant structure, of which adjacent planes share little.

    The even and the odd rows of a plane have the same structure and independent noise, so their
    covariance measures the structure alone. The same covariance across planes is the shared part.
    """
    if min(planes.shape[1:]) < 4:
        return False
    indices = np.unique(np.linspace(0, len(planes) - 2, _MAX_PLANE_PAIRS).astype(int))
    with np.errstate(all="ignore"):  # non-finite values are reported by the solver's validation
        pairs = np.array([[_compute_gradients(planes[k + d]) for d in (0, 1)] for k in indices])
        even, odd = pairs[:, :, 0], pairs[:, :, 1]
        within, across = (even * odd).mean(), (even * odd[:, ::-1]).mean()
        # Four standard errors of the correlation of pure noise, whose planes may occur twice.
        noise_correlation = 8 / math.sqrt(even.size)
        is_significant = within > noise_correlation * np.square(pairs).mean()
        return bool(is_significant and across < _MIN_SHARED_FRACTION * within)


def _compute_gradients(plane: Array) -> Array:
    """Return the differences between adjacent block means, for the even and the odd rows."""
    height, width = (max(size // (2 * _BLOCKS_PER_SIDE), 1) for size in plane.shape)
    row_count, column_count = plane.shape[0] // (2 * height), plane.shape[1] // (2 * width)
    blocks = plane[: 2 * height * row_count, : 2 * width * column_count].real
    means = blocks.reshape(row_count, height, 2, column_count, -1).mean((1, 4), dtype=float)
    return np.hstack([np.diff(means.swapaxes(0, 1), axis=k).reshape(2, -1) for k in (1, 2)])
