"""The representation of a sum of terms φ_i(Ψ_i x) as a single φ(Ψx)."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.operators import Operator
from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.iterative_prox import solve_lifted_prox


class CompositePrior(Prior):
    """A prior whose form φ(Ψx) depends on the shape of x, so that `prepare` constructs it."""

    @abstractmethod
    def prepare(self, like: Tensor) -> Prior: ...

    def penalty(self, z: Tensor) -> Tensor:
        prepared = self.prepare(z)
        if not prepared.auxiliary:
            return prepared.value(z)
        # By the envelope theorem, the optimal auxiliary channels do not affect the gradient.
        with torch.no_grad():
            minimiser = _solve_lifted(prepared, z, z.real.new_zeros(len(z)))
        return prepared.value(torch.cat([z, minimiser[:, z.shape[1] :]], 1))

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        prepared = self.prepare(z)
        if not prepared.auxiliary:
            return prepared(z, weight.flatten())
        return _solve_lifted(prepared, z, weight.flatten())[:, : z.shape[1]]


class StackedPrior(Prior):
    """Σ φ_i(Ψ_i x) as one φ(Ψx), where Ψ concatenates the flattened outputs of the Ψ_i.

    Args:
        parts: The pairs (φ_i, Ψ_i).
        like: A batch shaped like x, without auxiliary channels.
        auxiliary: The number of auxiliary channels that each Ψ_i expects after those of x.
    """

    def __init__(
        self, parts: Sequence[tuple[Prior, Operator]], like: Tensor, auxiliary: int
    ) -> None:
        transforms = [transform for _, transform in parts]
        lifted = append_zero_channels(like.detach(), auxiliary)
        shapes = [transform(lifted).shape[1:] for transform in transforms]
        super().__init__(_StackedTransform(transforms, shapes))
        self.terms, self.transforms, self.shapes = [term for term, _ in parts], transforms, shapes
        self.degree, self.auxiliary = get_common_degree(self.terms), auxiliary
        self.convex = all(term.convex for term in self.terms)

    def parts(self) -> list[tuple[Prior, Operator]]:
        return list(zip(self.terms, self.transforms, strict=True))

    def penalty(self, z: Tensor) -> Tensor:
        return torch.stack([term.penalty(part) for term, part in self._split_by_term(z)]).sum(0)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        pairs = self._split_by_term(z)
        return _concatenate_flat(
            [term.penalty_prox(part, broadcast_samples(weight, part)) for term, part in pairs]
        )

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        pairs = self._split_by_term(z)
        return _concatenate_flat(
            [term.conjugate_prox(part, broadcast_samples(step, part)) for term, part in pairs]
        )

    def _split_by_term(self, z: Tensor) -> list[tuple[Prior, Tensor]]:
        return list(zip(self.terms, _split_flat(z, self.shapes), strict=True))


class _StackedTransform(Operator):
    """x ↦ the concatenation of the flattened outputs of `transforms`, whose shapes are `shapes`."""

    def __init__(self, transforms: Sequence[Operator], shapes: Sequence[torch.Size]) -> None:
        super().__init__()
        self.transforms, self.shapes = list(transforms), shapes
        self.varies_by_sample = any(transform.varies_by_sample for transform in transforms)

    def forward(self, x: Tensor) -> Tensor:
        return _concatenate_flat([transform(x) for transform in self.transforms])

    def adjoint(self, y: Tensor) -> Tensor:
        pairs = zip(self.transforms, _split_flat(y, self.shapes), strict=True)
        return reduce(torch.add, [transform.adjoint(part) for transform, part in pairs])

    def select_samples(self, indices: Tensor) -> Operator | None:
        candidates = [transform.select_samples(indices) for transform in self.transforms]
        selected = [transform for transform in candidates if transform is not None]
        return _StackedTransform(selected, self.shapes) if selected == candidates else None


def get_common_degree(priors: Sequence[Prior]) -> float | None:
    """Return the degree of the sum of `priors`, or None if the sum is not homogeneous."""
    degrees = {prior.degree for prior in priors}
    return degrees.pop() if len(degrees) == 1 else None


def _solve_lifted(prior: Prior, x: Tensor, weight: Tensor) -> Tensor:
    return solve_lifted_prox(
        prior.transform, prior.penalty, prior.conjugate_prox, prior.auxiliary, x, weight
    )


def _concatenate_flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], 1)


def _split_flat(z: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = z.split_with_sizes([math.prod(shape) for shape in shapes], 1)
    return [part.view(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
