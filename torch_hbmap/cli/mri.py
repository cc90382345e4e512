"""The arguments of the MRI operators for one scan, from its file and the settings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_values
from torch_hbmap.experiments.mri_scans import Scan
from torch_hbmap.operators import MRI
from torch_hbmap.operators.mri.non_cartesian import estimate_trajectory_maps

# An axis along which a trajectory reaches this fraction of its widest extent gets the same size.
_ISOTROPY_FRACTION = 0.9


def resolve_cartesian_arguments(
    scan: Scan, maps: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the mask, the maps and the noise covariance of `MRI`."""
    if scan.trajectory is not None:
        raise InputError("The input has a non-Cartesian trajectory. Use NonCartesianMRIScan.")
    mask, covariance = (scan.samples[0] != 0).any(0), scan.noise_covariance
    if _is_empty(scan):
        return ~mask, _create_uniform_maps(scan, mask.shape), None
    if maps is None:
        return mask, MRI.from_kspace(scan.calibration, covariance).maps, covariance
    return mask, _select_maps(scan, maps, mask.ndim), covariance


def resolve_non_cartesian_arguments(
    scan: Scan, trajectory: Tensor | None, shape: Sequence[int] | None, maps: Tensor | None
) -> tuple[Tensor, Sequence[int], Tensor | None, Tensor | None]:
    """Return the trajectory, the shape, the maps and the noise covariance of `NonCartesianMRI`."""
    header, covariance = scan.series.header, scan.noise_covariance
    if trajectory is not None:
        trajectories = _convert_trajectory(trajectory, scan.samples.shape[2:], shape)
        trajectory = scan.select_setting("trajectory", trajectories)
        if shape is None and maps is not None:
            shape = maps.shape[-trajectory.shape[-1] :]
        shape = shape or _infer_shape(trajectories)
    elif header is not None and (trajectory := scan.trajectory) is not None:
        shape = shape or header.image_shape
    else:
        raise InputError("The input stores no trajectory. Set operator.trajectory.")
    if _is_empty(scan):
        maps = _create_uniform_maps(scan, shape)
    elif maps is None:
        maps = estimate_trajectory_maps(scan.samples, trajectory, shape, covariance)
    else:
        maps = _select_maps(scan, maps, len(shape))
    return trajectory, shape, maps, covariance


def _is_empty(scan: Scan) -> bool:
    """Return whether `scan` is all zero in a series that is not. Its image is then zero."""
    return not scan.samples.any() and bool(scan.series.kspace.any())


def _create_uniform_maps(scan: Scan, shape: Sequence[int]) -> Tensor:
    return scan.samples.new_ones(scan.samples.shape[1], *shape)


def _select_maps(scan: Scan, maps: Tensor, ndim: int) -> Tensor:
    """Return the maps of `scan`, from one set or several."""
    coil_count = scan.samples.shape[1]
    if maps.ndim > ndim + 1:
        return scan.select_setting("maps", maps.flatten(0, -ndim - 2))
    if scan.series.record.suffix == ".cfl" and maps.ndim > ndim and len(maps) % coil_count == 0:
        # BART's coil axis precedes its series axes, and they are read as one.
        return scan.select_setting("maps", maps.unflatten(0, (coil_count, -1)).transpose(0, 1))
    return maps


def _convert_trajectory(
    trajectory: Tensor, sample_shape: torch.Size, shape: Sequence[int] | None
) -> Tensor:
    """Return `(sets, *samples, ndim)`. BART stores complex `(3, *samples)`, also in 2-D."""
    check_values("trajectory", trajectory)
    file_shape, axis_count = tuple(trajectory.shape), len(sample_shape) + 1
    if trajectory.is_complex() and trajectory.shape[-axis_count:] == (3, *sample_shape):
        trajectory = trajectory.real.movedim(-axis_count, -1)
    if trajectory.is_complex() or trajectory.shape[-axis_count:-1] != sample_shape:
        raise InputError(
            f"trajectory has shape {file_shape} and dtype {trajectory.dtype}, but the input has "
            f"{tuple(sample_shape)} samples for each coil. Expected real (*samples, ndim), or "
            f"BART's complex (3, *samples)."
        )
    trajectory = trajectory.reshape(-1, *trajectory.shape[-axis_count:])
    is_planar = trajectory.shape[-1] == 3 and not trajectory[..., 2].any()
    return trajectory[..., :2] if is_planar and len(shape or ()) != 3 else trajectory


def _infer_shape(trajectories: Tensor) -> list[int]:
    """Return the smallest even shape whose spectrum contains the trajectories."""
    peaks = trajectories.flatten(0, -2).abs().amax(0).tolist()
    if (widest := max(peaks)) < 1.01 * math.pi:
        raise InputError(
            f"trajectory reaches only ±{widest:.3g}; expected cycles per field of view, which span "
            f"±size/2. Multiply cycles per pixel by the size, and radians per pixel by size/2π."
        )
    peaks = [widest if peak > _ISOTROPY_FRACTION * widest else peak for peak in peaks]
    return [max(2 * math.ceil(peak - 1e-3), 1) for peak in peaks]
