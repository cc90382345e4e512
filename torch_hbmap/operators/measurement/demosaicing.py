"""Measurement through a colour filter array."""

import math

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import apply_mask
from torch_hbmap.operators.algebra import Diagonal, Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.measurement.inpainting import interpolate_missing

_CHANNEL_NAMES = "RGB"


class Demosaic(Operator):
    """Measures one of the RGB channels at each pixel. The other entries of y are ignored.

    y is shaped like x: `(B, 3, height, width)`. Pass a raw mosaic with one channel as
    `mosaic.expand(-1, 3, -1, -1)`.

    Args:
        pattern: The colours of the square tile at the top left, row by row. The Bayer patterns are
            "RGGB", "BGGR", "GRBG" and "GBRG". Larger tiles, such as 6×6 for X-Trans, work too.
    """

    cheap = True

    def __init__(self, pattern: str = "RGGB") -> None:
        super().__init__()
        if not (
            isinstance(pattern, str)
            and set(pattern) == set(_CHANNEL_NAMES)
            and math.isqrt(len(pattern)) ** 2 == len(pattern)
        ):
            raise InputError(
                f"pattern is {pattern!r}; expected the rows of a square tile that has each of the "
                f"letters R, G and B, such as 'RGGB'."
            )
        self.pattern = pattern

    def forward(self, x: Tensor) -> Tensor:
        _check_colour_image("x", x)
        return apply_mask(x, self._create_mask(x))

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        return apply_mask(y, self._create_mask(y))

    def prepare(self, like: Tensor) -> Operator:
        return Diagonal(self._create_weights(like))

    def first_guess(self, y: Tensor) -> Tensor:
        """Interpolate green, and then the difference of each channel from green."""
        weights = self._create_weights(y)
        green = interpolate_missing(y[:, 1:2], weights[:, 1:2])
        return green + interpolate_missing(y - weights * green, weights)

    def gram(self, like: Tensor) -> Gram:
        return Gram(self._create_weights(like))

    def support(self, like: Tensor) -> Tensor:
        return self._create_mask(like).expand(like.shape)

    def check_measurement(self, y: Tensor) -> None:
        _check_colour_image("y", y)

    def extra_repr(self) -> str:
        return f"pattern={self.pattern!r}"

    def _create_mask(self, like: Tensor) -> Tensor:
        """Return the bool mask `(3, height, width)`."""
        tile_size, (height, width) = math.isqrt(len(self.pattern)), like.shape[2:]
        matches = [[letter == name for letter in self.pattern] for name in _CHANNEL_NAMES]
        tile = torch.tensor(matches, device=like.device).view(-1, tile_size, tile_size)
        tiled = tile.repeat(1, math.ceil(height / tile_size), math.ceil(width / tile_size))
        return tiled[:, :height, :width]

    def _create_weights(self, like: Tensor) -> Tensor:
        return self._create_mask(like)[None].to(like.dtype.to_real())


def _check_colour_image(name: str, image: Tensor) -> None:
    if image.ndim == 4 and image.shape[1] == len(_CHANNEL_NAMES):
        return
    is_mosaic = name == "y" and image.ndim == 4 and image.shape[1] == 1
    hint = " For a raw mosaic, pass y.expand(-1, 3, -1, -1)." if is_mosaic else ""
    raise InputError(
        f"{name} has shape {tuple(image.shape)}, but Demosaic expects (batch, 3, height, width)."
        f"{hint}"
    )
