"""The adapter for a deepinv `LinearPhysics`, its measurements and its noise model.

deepinv itself is never imported.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.tensors import (
    broadcast_samples,
    draw_batch_noise,
    view_as_real,
)
from torch_hbmap.core.validation import check_dtype, check_image, expand_to_batch
from torch_hbmap.operators.algebra import Diagonal, Operator
from torch_hbmap.operators.gram import Gram

# The largest weight that whitening gives to one part of a stack, which bounds the condition number.
_MAX_SIGMA_RATIO = 30.0


class _PartLayout(NamedTuple):
    """The layout of one sample of one tensor in a list of measurements."""

    real_shape: torch.Size  #: ends with an axis of size 2 if the tensor is complex
    is_complex: bool


class Physics(Operator):
    """The noiseless part of a physics, whose parameters belong to this operator."""

    varies_by_sample = True

    def __init__(self, physics: Any) -> None:
        super().__init__()
        self.physics = physics

    # deepinv calls `view` on its input, which therefore must be contiguous.
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.physics.A(x.contiguous())
        return y

    def adjoint(self, y: Tensor) -> Tensor:
        x: Tensor = self.physics.A_adjoint(y.contiguous())
        return x

    def gram(self, like: Tensor) -> Gram | None:
        """Return the SVD of a `DecomposablePhysics`, unless a subclass has overridden A."""
        if not hasattr(self.physics, "V_adjoint"):
            return None
        singular_values = torch.as_tensor(self.physics.mask, device=like.device).abs()
        eigenvalues = singular_values.square().to(like.real.dtype)
        gram = Gram(eigenvalues, self.physics.V_adjoint, self.physics.V)
        with torch.no_grad():
            x = draw_batch_noise(like)
            expected = self.adjoint(self(x))
            error = (gram.filter(x, eigenvalues) - expected).norm()
        return gram if error <= 1e-4 * expected.norm() else None

    @torch.no_grad()
    def check_measurement(self, y: Tensor) -> None:
        name = type(self.physics).__name__
        try:
            x = self.adjoint(y)
            expected_shape = self(x).shape
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"y has shape {tuple(y.shape)} and dtype {y.dtype}, which {name} rejects: {error}"
            ) from error
        if expected_shape != y.shape:
            raise InputError(
                f"y has shape {tuple(y.shape)}, but {name} returns {tuple(expected_shape)}."
            )
        check_image("x", x, name)


class FlattenedPhysics(Physics):
    """A physics whose output is not `(B, C, *spatial)` and is reshaped to `(B, 1, N)`."""

    def __init__(self, physics: Any, sample_shape: torch.Size) -> None:
        super().__init__(physics)
        self.sample_shape = sample_shape

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).reshape(len(x), 1, -1)

    def adjoint(self, y: Tensor) -> Tensor:
        return super().adjoint(y.reshape(len(y), *self.sample_shape))


class StackedPhysics(Physics):
    """A physics that returns a list of tensors, which are packed into one real `(B, 1, N)`."""

    def __init__(self, physics: Any, parts: Sequence[Tensor]) -> None:
        super().__init__(physics)
        self.layouts = [
            _PartLayout(view_as_real(part).shape[1:], part.is_complex()) for part in parts
        ]

    def forward(self, x: Tensor) -> Tensor:
        return _pack_parts(self.physics.A(x.contiguous()))

    def adjoint(self, y: Tensor) -> Tensor:
        segments = y.split_with_sizes([layout.real_shape.numel() for layout in self.layouts], 2)
        parts = []
        for segment, layout in zip(segments, self.layouts, strict=True):
            part = segment.reshape(len(y), *layout.real_shape).contiguous()
            parts.append(torch.complex(*part.unbind(-1)) if layout.is_complex else part)
        x: Tensor = self.physics.A_adjoint(parts)
        return x


def adapt_measurement(y: Any, operator: Any) -> tuple[Tensor, Operator]:
    """Return `y` as one tensor, and `operator` as the `Operator` that produces that tensor."""
    if isinstance(operator, Operator):
        return y, operator.adapt_to_measurement(y) if isinstance(y, Tensor) else operator
    if not (isinstance(operator, torch.nn.Module) and hasattr(operator, "A_adjoint")):
        raise InputTypeError(
            f"operator must be an instance of Operator or deepinv's LinearPhysics, not "
            f"{operator!r}. Identity() denoises, and FunctionOperator wraps a function."
        )
    if isinstance(y, Tensor) and (y.ndim == 2 or y.ndim > 5):
        return y.flatten(1)[:, None], FlattenedPhysics(operator, y.shape[1:])
    if not (isinstance(y, list | tuple) or type(y).__name__ == "TensorList"):
        return y, Physics(operator)
    parts = list(y)
    for index, part in enumerate(parts):
        check_dtype(f"y[{index}]", part)
    if len({part.shape[:1] for part in parts}) != 1 or min(part.ndim for part in parts) < 2:
        raise InputError(
            f"y has shapes {[tuple(part.shape) for part in parts]}, but each tensor must be "
            f"(batch, ...) with the same batch size."
        )
    return _pack_parts(parts), StackedPhysics(operator, parts)


def adapt_noise_model(y: Any, physics: Any) -> tuple[Tensor, Operator, Tensor | None]:
    """Return the results of `adapt_measurement`, and the σ of the physics' Gaussian noise model.

    σ is None for any other noise model. If stacked physics have different σ, `y` and the operator
    are whitened to the largest.
    """
    packed, operator = adapt_measurement(y, physics)
    if not isinstance(operator, StackedPhysics):
        return packed, operator, _get_gaussian_sigma(physics, y)
    part_physics = _get_stacked_physics(physics)
    if len(part_physics) != len(operator.layouts):
        return packed, operator, None
    part_sigmas = []
    for member, part in zip(part_physics, y, strict=True):
        if (part_sigma := _get_gaussian_sigma(member, part)) is None:
            return packed, operator, None
        part_sigmas.append(expand_to_batch("sigma", part_sigma, packed))
    sigmas = torch.stack(part_sigmas)
    sigma = sigmas.amax(0)
    # A noiseless part would need an infinite weight.
    weights = torch.where(sigmas == sigma, 1.0, sigma / sigmas.maximum(sigma / _MAX_SIGMA_RATIO))
    factors = _pack_parts(
        [
            broadcast_samples(weight, packed).expand(-1, 1, layout.real_shape.numel())
            for weight, layout in zip(weights, operator.layouts, strict=True)
        ]
    )
    return factors * packed, Diagonal(factors) @ operator, sigma


def _get_stacked_physics(physics: Any) -> list[Any]:
    """Return the members of a stack, which may be the last stage of a composition."""
    members = list(getattr(physics, "physics_list", ()))
    if type(physics).__name__.startswith("Composed"):
        return _get_stacked_physics(members[-1])
    return members


def _get_gaussian_sigma(physics: Any, y: Any) -> Tensor | None:
    """Return σ for each real component. deepinv's σ is that of the complex value."""
    noise_model: Any = getattr(physics, "noise_model", None)
    if type(noise_model).__name__ != "GaussianNoise" or not isinstance(y, Tensor):
        return None
    sigma: Tensor = noise_model.sigma
    return sigma * 0.5**0.5 if y.is_complex() else sigma


def _pack_parts(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([view_as_real(part).flatten(1) for part in parts], 1)[:, None]
