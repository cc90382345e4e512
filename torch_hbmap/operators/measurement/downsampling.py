"""Reduction of the resolution."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_choice, check_image, check_shape
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.measurement.blur import Blur
from torch_hbmap.operators.measurement.resampling import FILTERS, create_resampler
from torch_hbmap.operators.prepared import PreparedOperator

# Factors are converted to fractions, so that one such as 4/3 gives exact sizes.
_MAX_DENOMINATOR = 10**6


class Downsample(Operator):
    """Reduces the size n of each axis to ⌊n/factor⌋.

    Args:
        factor: The ratio of the size of x to that of y: one number of at least 1, or one for each
            axis. It may be fractional, unless `kernel` is a tensor.
        kernel: By default each pixel of y is the mean of x over its area, as on a sensor.
            "bicubic" is the antialiased resize of Pillow and of torch's `interpolate`. A tensor
            blurs x as in `Blur`, and the middle pixel of each block is kept.
        boundary: How a tensor `kernel` extends x.
        shape: The spatial shape of x. By default, the smallest that gives the shape of y.
    """

    def __init__(
        self,
        factor: int | float | Sequence[float],
        kernel: Literal["bicubic"] | Tensor | None = None,
        *,
        boundary: Literal["reflect", "circular"] = "reflect",
        shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_choice("boundary", boundary, ("reflect", "circular"))
        factors = _check_factors(factor)
        self.factor = factors if isinstance(factor, Sequence) else factors[0]
        self._fractions = tuple(Fraction(f).limit_denominator(_MAX_DENOMINATOR) for f in factors)
        self.shape = None if shape is None else check_shape(shape)
        self.blur = None if kernel is None or isinstance(kernel, str) else Blur(kernel, boundary)
        self.varies_by_sample = self.blur is not None and self.blur.varies_by_sample
        # Without a resampling filter, y comes from whole blocks of x.
        self.filter_name = None if all(f % 1 == 0 for f in factors) else "area"
        if isinstance(kernel, str):
            check_choice("kernel", kernel, ("bicubic",))
            if boundary != "reflect":
                raise InputError(
                    f"boundary={boundary!r} requires a tensor as kernel, but kernel is {kernel!r}, "
                    f"whose weights are renormalised at the borders."
                )
            self.filter_name = kernel
        elif self.blur is not None and self.filter_name:
            raise InputError(
                f"factor is {factor!r}, but a tensor as kernel requires integers. Use "
                f"Downsample(factor) @ Blur(kernel, boundary)."
            )

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.shape)
        y_shape = self._compute_y_shape(x.shape[2:])
        if self._compute_x_shape(y_shape) != x.shape[2:]:
            raise InputError(
                f"x has shape {tuple(x.shape)}, which is not a multiple of factor={self.factor}, "
                f"so y would not determine its size. Pass shape={tuple(x.shape[2:])} to Downsample."
            )
        if self.filter_name:
            return self.prepare(x)(x)
        if self.blur is not None:
            return self._view_block_centres(self.blur(x))
        # Sums of strided slices are several times faster than a reduction over short axes.
        sums = self._view_blocks(x)
        for axis in range(3, x.ndim + 1):
            sums = reduce(torch.add, sums.unbind(axis))
        return torch.div(sums, self._count_block_pixels(x))

    def adjoint(self, y: Tensor) -> Tensor:
        if self.filter_name:
            return self._create_resampler(self._compute_x_shape(y.shape[2:]), y).adjoint(y)
        if self.blur is not None:
            return self.blur.adjoint(self._upsample_with_zeros(y))
        x = self._create_zero_image(y)
        scaled = y / self._count_block_pixels(y)
        self._view_blocks(x).copy_(scaled[:, :, *(slice(None), None) * (y.ndim - 2)])
        return x

    def prepare(self, like: Tensor) -> Operator:
        if self.filter_name:
            return self._create_resampler(like.shape[2:], like)
        if self.blur is None:
            return self
        blur = self.blur.prepare(like)
        return PreparedOperator(
            lambda x: self._view_block_centres(blur(x)),
            lambda y: blur.adjoint(self._upsample_with_zeros(y)),
        )

    def gram(self, like: Tensor) -> Gram | None:
        if self.filter_name or self.blur is not None:
            return None
        gain = math.sqrt(self._count_block_pixels(like))
        eigenvalue = like.real.new_tensor(gain**-2)
        return Gram(eigenvalue, lambda x: gain * self(x), lambda z: self.adjoint(gain * z))

    def gram_bound(self, like: Tensor) -> Gram | None:
        return None if self.blur is None else self.blur.gram_bound(like)

    def check_measurement(self, y: Tensor) -> None:
        check_image("y", y, type(self).__name__, self.shape and self._compute_y_shape(self.shape))

    def extra_repr(self) -> str:
        kernel = ", kernel='bicubic'" if self.filter_name == "bicubic" else ""
        return f"factor={self.factor}{kernel}"

    def get_factors(self, axis_count: int) -> tuple[Fraction, ...]:
        """Return the factor of each spatial axis."""
        if not isinstance(self.factor, tuple):
            return self._fractions * axis_count
        if len(self.factor) != axis_count:
            raise InputError(
                f"factor={self.factor} has {len(self.factor)} values, but the image has "
                f"{axis_count} spatial axes. Pass one number, or one for each axis."
            )
        return self._fractions

    def _compute_y_shape(self, x_shape: Sequence[int]) -> tuple[int, ...]:
        pairs = zip(x_shape, self.get_factors(len(x_shape)), strict=True)
        y_shape = tuple(size * factor.denominator // factor.numerator for size, factor in pairs)
        if 0 in y_shape:
            raise InputError(
                f"factor={self.factor} exceeds the spatial shape {tuple(x_shape)} of x, so y would "
                f"be empty."
            )
        return y_shape

    def _compute_x_shape(self, y_shape: Sequence[int]) -> tuple[int, ...]:
        pairs = zip(y_shape, self.get_factors(len(y_shape)), strict=True)
        return self.shape or tuple(-(-size * f.numerator // f.denominator) for size, f in pairs)

    def _create_resampler(self, x_shape: Sequence[int], like: Tensor) -> Operator:
        assert self.filter_name is not None
        factors, y_shape = self.get_factors(len(x_shape)), self._compute_y_shape(x_shape)
        return create_resampler(FILTERS[self.filter_name], factors, x_shape, y_shape, like)

    def _get_block_shape(self, like: Tensor) -> list[int]:
        return [factor.numerator for factor in self.get_factors(like.ndim - 2)]

    def _count_block_pixels(self, like: Tensor) -> int:
        return math.prod(self._get_block_shape(like))

    def _view_blocks(self, x: Tensor) -> Tensor:
        """Return a view of the complete blocks: `(B, C, rows, factor, columns, factor)`."""
        for axis, factor in reversed(list(enumerate(self._get_block_shape(x), 2))):
            block_count = x.shape[axis] // factor
            x = x.narrow(axis, 0, block_count * factor).unflatten(axis, (block_count, factor))
        return x

    def _view_block_centres(self, x: Tensor) -> Tensor:
        centres = self._view_blocks(x)
        for axis, factor in enumerate(self._get_block_shape(x), 3):
            centres = centres.select(axis, (factor - 1) // 2)
        return centres

    def _upsample_with_zeros(self, y: Tensor) -> Tensor:
        x = self._create_zero_image(y)
        self._view_block_centres(x).copy_(y)
        return x

    def _create_zero_image(self, y: Tensor) -> Tensor:
        shape = self._compute_x_shape(y.shape[2:])
        return torch.zeros(*y.shape[:2], *shape, dtype=y.dtype, device=y.device)


def _check_factors(factor: float | Sequence[float]) -> tuple[float, ...]:
    """Return the factors as a tuple, with whole numbers as `int`."""
    factors = factor if isinstance(factor, Sequence) else [factor]
    if not (factors and all(isinstance(f, Real) and 1 <= f < math.inf for f in factors)):
        raise InputError(
            f"factor must be a number of at least 1, or one for each spatial axis, not {factor!r}."
        )
    return tuple(int(f) if f % 1 == 0 else float(f) for f in factors)
