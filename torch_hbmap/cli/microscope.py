"""The operator for configs that describes a microscope by its optics."""

from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.kernels import InputImage, get_voxel_size
from torch_hbmap.operators import Blur
from torch_hbmap.operators.measurement.blur import Boundary
from torch_hbmap.optics import choose_psf_shape, compute_psf


class Microscope(Blur):
    """Blur by the PSF of `compute_psf`, on the grid of the input. Lengths are in micrometres.

    Args:
        image: The input.
        numerical_aperture: Of the objective.
        wavelength: Of the emission: one for all channels, or one for each.
        refractive_index: Of the immersion medium. By default it follows from the aperture.
        pinhole: The diameter of a confocal pinhole in Airy units. None is a wide-field microscope.
        excitation_wavelength: Of a confocal microscope's laser. By default, `wavelength`.
        voxel_size: Along each axis of the input. By default its file states it.
        boundary: As for `Blur`.
    """

    def __init__(
        self,
        image: InputImage,
        numerical_aperture: float,
        wavelength: float | list[float],
        refractive_index: float | None = None,
        pinhole: float | None = None,
        excitation_wavelength: float | list[float] | None = None,
        voxel_size: list[float] | None = None,
        boundary: Boundary = "unknown",
    ) -> None:
        voxel_size = voxel_size or get_voxel_size(image.record)
        if voxel_size is None:
            raise InputError(
                "Microscope needs voxel_size, which the input file does not state. Give it in "
                "micrometres for each axis, as in --operator.voxel_size '[0.3, 0.1, 0.1]'."
            )
        wavelengths = wavelength if isinstance(wavelength, list) else [wavelength]
        objective = numerical_aperture, refractive_index
        shape = choose_psf_shape(image.data.shape[2:], voxel_size, wavelengths, *objective, pinhole)
        psfs = compute_psf(
            shape,
            voxel_size,
            wavelengths,
            *objective,
            pinhole=pinhole,
            excitation_wavelength=excitation_wavelength,
        )
        super().__init__(image.arrange_channels("wavelength", psfs[0]), boundary)
