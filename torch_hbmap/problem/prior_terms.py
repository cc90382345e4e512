"""The terms of a prior, with the bounds on their transforms that determine step sizes."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.operators.algebra import Operator, Repeated
from torch_hbmap.operators.gram import Gram, identity_map
from torch_hbmap.operators.norm import compute_squared_norm
from torch_hbmap.operators.verification import verify_operator
from torch_hbmap.priors import Prior


class PriorTerm(NamedTuple):
    """One term φ(Ψx) of a prior."""

    prior: Prior  #: defines φ
    transform: Operator  #: Ψ
    squared_norm: float
    #: A diagonal bound on ΨᴴΨ: by frequency, by channel, or the scalar `squared_norm`.
    gram_diagonal: Tensor | float


@torch.no_grad()
def compute_prior_bounds(
    prior: Prior, basis: Gram | None, like: Tensor
) -> tuple[tuple[PriorTerm, ...], bool]:
    """Return the terms of `prior`, and whether any of their bounds is by frequency in `basis`."""
    terms, uses_basis = [], False
    for penalty, transform in prior.parts():
        verify_operator(transform, like)
        bound = transform.gram_bound(like)
        # A transform that is zero at this size, such as differences of one pixel, limits no step.
        squared_norm = compute_squared_norm(transform, like, bound) or 1.0
        diagonal = transform.power_bound(basis, like) if basis and basis.frequencies else None
        uses_basis |= diagonal is not None and diagonal.ndim > 0
        if diagonal is None and bound and bound.to_basis is identity_map and prior.auxiliary:
            diagonal = bound.eigenvalues
        gram_diagonal = squared_norm if diagonal is None else diagonal
        terms.append(PriorTerm(penalty, transform, squared_norm, gram_diagonal))
    return tuple(terms), uses_basis


class RepeatedPrior(Prior):
    """A prior whose transform cannot be indexed, applied to `copy_count` concatenated batches."""

    def __init__(self, prior: Prior, copy_count: int) -> None:
        super().__init__(Repeated(prior.transform, copy_count))
        self.prior, self.copy_count = prior, copy_count
        self.degree, self.convex, self.auxiliary = prior.degree, prior.convex, prior.auxiliary

    def penalty(self, z: Tensor) -> Tensor:
        return self.prior.penalty(z)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        return self.prior.penalty_prox(z, weight)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        return self.prior.conjugate_prox(z, step, out)

    def has_exact_prox(self, like: Tensor) -> bool:
        return self.prior.has_exact_prox(like.chunk(self.copy_count)[0])

    def exact_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        copies = zip(x.chunk(self.copy_count), weight.chunk(self.copy_count), strict=True)
        return torch.cat([self.prior.exact_prox(*copy) for copy in copies])
