"""The point-spread function of a fluorescence microscope, by scalar diffraction theory.

Radii are in units of wavelength/NA. In these units the Bessel functions and the pinhole are
constants, so gradients pass only through the defocus and the interpolation.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive, check_shape
from torch_hbmap.optics.validation import Values, convert_values

_AIRY_RADIUS = 0.60983  # the first zero of the Airy pattern
_TABLE_STEP = 1 / 64  # linear interpolation then errs by less than 0.1% of the peak
_TABLE_CHUNK_SIZE = 2048
# This far outside the cone of light or the pinhole, the intensity is below 10⁻⁶ of the peak.
_MAX_RADIUS = 40
# The transfer function ends at 2 cycles per unit, so larger pixels alias the total intensity.
_MAX_SAMPLED_PIXEL_SIZE = 0.5
# Pixel sizes outside this range suggest that the lengths have different units.
_PIXEL_SIZE_RANGE = (0.002, 30)
_MAX_PINHOLE = 15
_PANEL_NODE_COUNT = 16


def compute_psf(
    shape: Sequence[int],
    spacing: Values,
    wavelength: Values,
    numerical_aperture: float | Tensor,
    refractive_index: float | Tensor | None = None,
    *,
    pinhole: float | None = None,
    excitation_wavelength: Values | None = None,
) -> Tensor:
    """Return the PSF of a wide-field or confocal microscope, for `Blur`.

    The pupil is uniform and free of aberrations, and the defocus is exact at any aperture. Each
    PSF sums to 1, and has its focus at index `size // 2`. It is differentiable with respect to
    the arguments that are tensors, and takes their device and dtype.

    Args:
        shape: `(depth, height, width)`, or `(height, width)` for the focal plane.
        spacing: The voxel size along each axis, or along all. All lengths are in one unit. The PSF
            is sampled at the voxel centres, but averaged over pixels wider than wavelength/(2·NA).
        wavelength: Of the emission, in vacuum. With one for each of C channels, the result has
            the shape `(1, C, *shape)`.
        numerical_aperture: Of the objective.
        refractive_index: Of the immersion medium. By default that of air for an aperture below 1,
            of water below 1.3, and otherwise of oil.
        pinhole: The diameter of a confocal pinhole in Airy units of the emission, or 0 for a point
            detector. None is a wide-field microscope.
        excitation_wavelength: Of a confocal microscope's laser, for each channel. By default,
            `wavelength`.
    """
    _check_geometry(shape, pinhole)
    if pinhole is None and excitation_wavelength is not None:
        raise InputError(
            f"excitation_wavelength={excitation_wavelength} applies only to a confocal microscope, "
            f"but pinhole is None. Pass its diameter in Airy units, such as pinhole=1."
        )
    steps = convert_values("spacing", spacing, len(shape), "axis")
    emissions = convert_values("wavelength", wavelength, None, "channel")
    excitations = emissions
    if excitation_wavelength is not None:
        name = "excitation_wavelength"
        excitations = convert_values(name, excitation_wavelength, len(emissions), "channel")
    aperture, index = _convert_objective(numerical_aperture, refractive_index)
    _check_units(steps[-2:], torch.cat([emissions, excitations]), aperture)

    psfs = [
        _compute_channel_psf(shape, steps, emission, excitation, aperture, index, pinhole)
        for emission, excitation in zip(emissions, excitations, strict=True)
    ]
    has_channels = isinstance(wavelength, Sequence) or getattr(wavelength, "ndim", 0) > 0
    psf = torch.stack(psfs)[None] if has_channels else psfs[0]
    arguments = spacing, wavelength, numerical_aperture, refractive_index, excitation_wavelength
    like = next((value for value in arguments if isinstance(value, Tensor)), psf.float())
    return psf.to(like.device, torch.promote_types(like.dtype, torch.float32))


def choose_psf_shape(
    image_shape: Sequence[int],
    spacing: Values,
    wavelength: Values,
    numerical_aperture: float,
    refractive_index: float | None = None,
    pinhole: float | None = None,
) -> tuple[int, ...]:
    """Return an odd shape that holds the main part of the PSF, and that the image can resolve."""
    _check_geometry(image_shape, pinhole)
    steps = convert_values("spacing", spacing, len(image_shape), "axis").tolist()
    wavelength = float(convert_values("wavelength", wavelength, None, "channel").max())
    aperture, index = map(float, _convert_objective(numerical_aperture, refractive_index))
    radius = (3 + (pinhole or 0)) * _AIRY_RADIUS * wavelength / aperture
    half_sizes = []
    if len(image_shape) == 3:
        first_axial_zero = wavelength / (index - math.sqrt(index**2 - aperture**2))
        depth = (6 if pinhole is None else 3) * first_axial_zero
        half_sizes.append(min(math.ceil(depth / steps[0]), image_shape[0] - 1))
        if pinhole is None:  # the cone of the rays through the inner 80% of the pupil's radius
            radius += half_sizes[0] * steps[0] * math.tan(math.asin(0.8 * aperture / index))
    for size, step in zip(image_shape[-2:], steps[-2:], strict=True):
        half_sizes.append(min(math.ceil(radius / step), (size - 1) // 2))
    return tuple(2 * half_size + 1 for half_size in half_sizes)


def _check_geometry(shape: Sequence[int], pinhole: float | None) -> None:
    if len(check_shape(shape)) < 2:
        raise InputError(
            f"shape is {tuple(shape)}; expected (height, width) or (depth, height, width)."
        )
    if pinhole is not None:
        check_positive("pinhole", pinhole, zero=True)
        if pinhole > _MAX_PINHOLE:
            raise InputError(
                f"pinhole={pinhole:g} must be at most {_MAX_PINHOLE}. It is in Airy units, not a "
                f"length."
            )


def _convert_objective(
    numerical_aperture: float | Tensor, refractive_index: float | Tensor | None
) -> tuple[Tensor, Tensor]:
    (aperture,) = convert_values("numerical_aperture", numerical_aperture, 1, "")
    if refractive_index is None:
        refractive_index = 1.0 if aperture < 1 else 1.333 if aperture < 1.3 else 1.515
    (index,) = convert_values("refractive_index", refractive_index, 1, "")
    if aperture >= index:
        raise InputError(
            f"numerical_aperture={aperture.item():g} must be below the immersion medium's "
            f"refractive_index={index.item():g}."
        )
    return aperture, index


def _check_units(pixel_sizes: Tensor, wavelengths: Tensor, aperture: Tensor) -> None:
    ratios = pixel_sizes[:, None] * aperture / wavelengths
    if ratios.min() < _PIXEL_SIZE_RANGE[0] or ratios.max() > _PIXEL_SIZE_RANGE[1]:
        raise InputError(
            f"The lateral spacing is {pixel_sizes.tolist()}, but the wavelengths are "
            f"{sorted(set(wavelengths.tolist()))}. Give them in the same unit: a pixel must span "
            f"{_PIXEL_SIZE_RANGE[0]} to {_PIXEL_SIZE_RANGE[1]} times wavelength/numerical_aperture."
        )


def _compute_channel_psf(
    shape: Sequence[int],
    steps: Tensor,
    emission: Tensor,
    excitation: Tensor,
    aperture: Tensor,
    index: Tensor,
    pinhole: float | None,
) -> Tensor:
    # The PSF is even along each axis, so one octant is computed.
    offsets = [_create_range(size // 2 + 1) for size in shape]
    depths = offsets[0] * steps[0] if len(shape) == 3 else _create_range(1)
    rows, columns = (
        _locate_subpixels(offsets[axis], steps[axis] * aperture / emission) for axis in (-2, -1)
    )
    # The constant keeps the gradient finite on the optical axis.
    radii = (rows[:, :, None, None].square() + columns.square() + 1e-24).sqrt()
    if pinhole is None:
        cone_radius = depths[-1] * aperture**2 / emission / (index**2 - aperture**2).sqrt()
        max_radius = min(radii.max().item(), cone_radius.item() + _MAX_RADIUS)
        table = _tabulate_intensity(max_radius, depths / emission, aperture, index)
    else:
        pinhole_radius = pinhole * _AIRY_RADIUS
        max_radius = min(radii.max().item(), pinhole_radius + _MAX_RADIUS)
        table = _tabulate_intensity(max_radius + pinhole_radius, depths / emission, aperture, index)
        table = _integrate_over_pinhole(table, pinhole_radius)
        scale = emission / excitation
        beam = _tabulate_intensity(max_radius * scale.item(), depths / excitation, aperture, index)
        table = table * _interpolate_table(
            beam, _create_range(table.shape[1]) * _TABLE_STEP * scale
        )
    octant = torch.stack([_interpolate_table(plane, radii).mean((1, 3)) for plane in table])
    for axis, size in enumerate(shape, -len(shape)):
        octant = octant.index_select(axis, (_create_range(size).long() - size // 2).abs())
    return octant.view(*shape) / octant.sum()


def _create_range(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")


def _locate_subpixels(offsets: Tensor, pixel_size: Tensor) -> Tensor:
    """Return the coordinates `(pixels, samples)` at which each pixel samples the intensity."""
    count = 1 if pixel_size <= _MAX_SAMPLED_PIXEL_SIZE else math.ceil(8 * pixel_size.item())
    return (offsets[:, None] + (_create_range(count) + 0.5) / count - 0.5) * pixel_size


def _tabulate_intensity(
    max_radius: float, depths: Tensor, aperture: Tensor, index: Tensor
) -> Tensor:
    """Return |∫₀¹ J₀(2πrρ)·exp(2πi·z·√(n² − NA²ρ²))·ρ dρ|², as `(depths, radii)`.

    The depths z are in wavelengths, and the radii r are the multiples of `_TABLE_STEP`.
    """
    defocus_cycles = depths[-1] * (index - (index**2 - aperture**2).sqrt())
    nodes, weights = _create_quadrature(2 + math.ceil(max_radius / 3 + 2 * defocus_cycles.item()))
    phases = 2 * math.pi * depths[:, None] * (index**2 - (aperture * nodes).square()).sqrt()
    pupil = torch.stack([phases.cos(), phases.sin()]) * (nodes * weights)
    radii = _create_range(math.ceil(max_radius / _TABLE_STEP) + 2) * _TABLE_STEP
    amplitudes = [
        pupil @ torch.special.bessel_j0(2 * math.pi * nodes[:, None] * chunk)
        for chunk in radii.split(_TABLE_CHUNK_SIZE)
    ]
    return torch.cat(amplitudes, -1).square().sum(0)


def _create_quadrature(panel_count: int) -> tuple[Tensor, Tensor]:
    """Return the nodes and weights of a composite Gauss–Legendre rule on [0, 1] (Golub–Welsch)."""
    orders = _create_range(_PANEL_NODE_COUNT)[1:]
    roots, vectors = torch.linalg.eigh((orders / (4 * orders**2 - 1).sqrt()).diag(-1))
    nodes = (_create_range(panel_count)[:, None] + (roots + 1) / 2).flatten() / panel_count
    return nodes, vectors[0].square().repeat(panel_count) / panel_count


def _integrate_over_pinhole(table: Tensor, pinhole_radius: float) -> Tensor:
    """Return the mean of the intensity over a disc that is centred on each radius of `table`."""
    if pinhole_radius < 2 * _TABLE_STEP:
        return table
    rings = _create_range(table.shape[1]) * _TABLE_STEP
    centres = rings[:, None].clamp_min(_TABLE_STEP / 2)  # antialiases the rim of the first disc
    # By the law of cosines, this is half the angle of each ring that lies inside the disc.
    cosines = (rings**2 + centres**2 - pinhole_radius**2) / (2 * rings * centres).clamp_min(1e-12)
    arc_lengths = rings * cosines.clamp(-1, 1).acos()
    return table @ (arc_lengths / arc_lengths.sum(1, keepdim=True)).T


def _interpolate_table(table: Tensor, radii: Tensor) -> Tensor:
    """Interpolate the last axis of `table` linearly. Beyond its end, the result is zero."""
    positions = radii / _TABLE_STEP
    lower = positions.detach().long().clamp_max(table.shape[-1] - 2)
    fractions = positions - lower
    return torch.lerp(table[..., lower], table[..., lower + 1], fractions) * (fractions <= 1)
