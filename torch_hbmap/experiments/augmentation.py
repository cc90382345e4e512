"""Application of torchvision transforms to images in any units."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torchvision.transforms import v2

from torch_hbmap.core.errors import InputError

# Geometric transforms with a `fill` value. They accept any range, so they receive the image in its
# own units and `fill` is in those units.
_FILLING_TRANSFORMS = (
    v2.ElasticTransform,
    v2.Pad,
    v2.RandomAffine,
    v2.RandomCrop,
    v2.RandomPerspective,
    v2.RandomRotation,
    v2.RandomZoomOut,
)
# An image inside [0, 1] with a smaller range than this is taken to be in other units.
_MIN_NORMALIZED_RANGE = 0.1


class ValueRange(NamedTuple):
    """The interval from `offset` to `offset + scale`, which torchvision receives as [0, 1]."""

    offset: float
    scale: float


def compute_value_range(image: Tensor, peak: float | None) -> ValueRange:
    """Return [0, `peak`] or [0, 1] if it contains the image, or else its minimum to its maximum."""
    values = image.abs() if image.is_complex() else image
    minimum, maximum = 0.0 if image.is_complex() else values.min().item(), values.max().item()
    if peak is None and maximum - minimum >= _MIN_NORMALIZED_RANGE:
        peak = 1.0
    if peak is not None and minimum >= 0 and maximum <= peak:
        return ValueRange(0.0, peak)
    return ValueRange(minimum, maximum - minimum or 1.0)


def apply_transforms(
    image: Tensor, transforms: Sequence[v2.Transform], value_range: ValueRange
) -> Tensor:
    """Transform a `(C, *spatial)` image, and return the result in the image's units."""
    is_volume = image.ndim == 4
    if is_volume:  # torchvision expects (..., C, H, W), and treats all leading indices alike
        image = image.transpose(0, 1)
    for transform in transforms:
        if isinstance(transform, _FILLING_TRANSFORMS):
            image = _call_transform(transform, image)
        else:
            normalized = (image - value_range.offset) / value_range.scale
            image = _call_transform(transform, normalized) * value_range.scale + value_range.offset
    return image.transpose(0, 1) if is_volume else image


def _call_transform(transform: v2.Transform, image: Tensor) -> Tensor:
    try:
        output = transform(image)
    except Exception as error:  # torchvision has no common type for an unsupported input
        raise InputError(
            f"the transform {transform} does not accept a {image.dtype} image of shape "
            f"{tuple(image.shape)}: {error}"
        ) from error
    if not isinstance(output, Tensor):
        raise InputError(
            f"the transform {transform} returns a {type(output).__name__}; expected one tensor."
        )
    if output.is_floating_point() or output.is_complex():
        return output.as_subclass(Tensor)
    rescaled: Tensor = v2.functional.to_dtype(output, image.dtype, scale=True)
    return rescaled
