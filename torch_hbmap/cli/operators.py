"""Operators for configs, whose mask is derived from the input instead of read from a file."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.cli.mri import resolve_cartesian_arguments, resolve_non_cartesian_arguments
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_seed, check_shape
from torch_hbmap.experiments.mri_scans import Scan
from torch_hbmap.operators import MRI, Inpainting, NonCartesianMRI


class MRIScan(MRI):
    """MRI whose mask is the nonzero entries of the input k-space.

    Args:
        kspace: One slice, frame or echo of the input.
        maps: The coil sensitivities, for all images or for each. By default ESPIRiT estimates them.
    """

    def __init__(self, kspace: Scan, maps: Tensor | None = None) -> None:
        super().__init__(*resolve_cartesian_arguments(kspace, maps))


class NonCartesianMRIScan(NonCartesianMRI):
    """Non-Cartesian MRI of the input k-space.

    Args:
        kspace: One slice, frame or echo of the input.
        trajectory: In cycles per field of view, as `(*samples, ndim)` or in BART's layout, for all
            images or for each. By default it is that of an ISMRMRD input.
        shape: The spatial shape of x. By default it follows from the input or the trajectory.
        maps: The coil sensitivities, for all images or for each. By default they are estimated.
    """

    def __init__(
        self,
        kspace: Scan,
        trajectory: Tensor | None = None,
        shape: Sequence[int] | None = None,
        maps: Tensor | None = None,
    ) -> None:
        super().__init__(*resolve_non_cartesian_arguments(kspace, trajectory, shape, maps))


class RandomLinesMRI(MRI):
    """Single-coil MRI of random rows: the central 8%, and a density that decays with frequency.

    Args:
        shape: The spatial shape of x.
        share: The fraction of rows that is sampled.
        seed: The seed of the mask.
    """

    def __init__(self, shape: Sequence[int], share: float = 0.25, seed: int = 0) -> None:
        mask = _create_empty_mask(shape, share)
        generator = torch.Generator().manual_seed(check_seed("seed", seed))
        frequency = (torch.arange(len(mask)) - len(mask) // 2).abs() / len(mask)
        weights = torch.where(frequency < 0.04, 1e6, 1 / (1 + (frequency / 0.08) ** 2))
        row_count = max(int(share * len(mask)), 1)
        mask[torch.multinomial(weights, row_count, generator=generator)] = True
        super().__init__(mask)


class RandomInpainting(Inpainting):
    """Inpainting with each pixel measured independently at random.

    Args:
        shape: The spatial shape of x.
        share: The probability that a pixel is measured.
        seed: The seed of the mask.
    """

    def __init__(self, shape: Sequence[int], share: float = 0.5, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(check_seed("seed", seed))
        mask_shape = _create_empty_mask(shape, share).shape
        super().__init__(torch.rand(mask_shape, generator=generator) < share)


def _create_empty_mask(shape: Sequence[int], share: float) -> Tensor:
    if not 0 < share <= 1:
        raise InputError(f"share={share} must be in (0, 1].")
    return torch.zeros(check_shape(shape), dtype=torch.bool)
