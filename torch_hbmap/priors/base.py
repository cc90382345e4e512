"""The prior interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputTypeError
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.core.validation import check_image, check_positive, check_values, expand_to_batch
from torch_hbmap.operators import Identity, Operator
from torch_hbmap.priors.iterative_prox import solve_dual_prox


class Prior(nn.Module, ABC):
    """h(x) = φ(Ψx), for a penalty φ and a linear transform Ψ. Calling it applies the prox of h.

    A subclass defines `penalty` and `penalty_prox`. If φ(cz) = c^k·φ(z), it sets `degree` to k.

    Args:
        transform: Ψ. By default the prior acts on x itself.
    """

    #: The degree k of homogeneity, or None if φ is not homogeneous.
    degree: float | None = None
    #: Whether h is convex. A non-convex prior may define `majorise`.
    convex: bool = True
    #: The number of auxiliary channels appended to x. h is the minimum over their values.
    auxiliary: int = 0
    # `Sum` subclasses `Prior`, so its module assigns this; importing it here would be a cycle.
    _sum_type: ClassVar[Callable[..., "Prior"]]

    def __init__(self, transform: Operator | None = None) -> None:
        super().__init__()
        if not isinstance(transform, Operator | None):
            raise InputTypeError(
                f"transform is {transform!r}; expected an Operator, such as Wavelet(). "
                f"Wrap a function in FunctionOperator."
            )
        self.transform = Identity() if transform is None else transform

    @abstractmethod
    def penalty(self, z: Tensor) -> Tensor:
        """Compute φ(z) for each sample."""

    @abstractmethod
    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        """Compute argmin_u ½‖u − z‖² + weight·φ(u), where `weight` broadcasts against `z`."""

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        """Compute the prox of step·φ* by Moreau's identity. `out` may alias `z`."""
        return torch.addcmul(z, step, self.penalty_prox(z / step, 1 / step), value=-1, out=out)

    def prepare(self, like: Tensor) -> "Prior":
        """Return the equivalent prior that a solver uses for an x shaped like `like`."""
        return self

    def majorise(self, x: Tensor) -> "Prior | None":
        """Return a convex prior that, up to a constant, bounds h from above and touches it at `x`.

        A reconstruction then alternates between this call and a solve with the returned prior
        (iterative reweighting). The default, None, means that h has no such majoriser.
        """
        return None

    def parts(self) -> list[tuple["Prior", Operator]]:
        """Return the terms of h as pairs of a penalty and its transform."""
        return [(self, self.transform)]

    def __add__(self, other: "Prior") -> "Prior":
        return Prior._sum_type([self, other]) if isinstance(other, Prior) else NotImplemented

    def __mul__(self, weight: float | Tensor) -> "Prior":
        return Prior._sum_type([self], [weight])

    __rmul__ = __mul__

    if TYPE_CHECKING:

        def __call__(self, x: Tensor, weight: float | Tensor = 1.0) -> Tensor: ...

    def value(self, x: Tensor) -> Tensor:
        """Compute h(x) for each sample."""
        return self.penalty(self.transform(x))

    def forward(self, x: Tensor, weight: float | Tensor = 1.0) -> Tensor:
        """Compute argmin_u ½‖u − x‖² + weight·h(u), for a scalar or `(B,)` weight.

        Without a closed form (see `has_exact_prox`), it iterates to a relative tolerance of 1e-4.
        """
        check_values("x", x)
        check_image("x", x, type(self).__name__)
        check_positive("weight", weight, zero=True)
        weight = expand_to_batch("weight", weight, x)
        return self._compute_prox(x, weight)

    def has_exact_prox(self, like: Tensor) -> bool:
        """Return whether the prox of h has a closed form, as it has for a unitary transform."""
        return self.transform.unitary

    def exact_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        """Compute the closed-form prox of h for a `(B,)` weight."""
        z = self.transform(x)
        return self.transform.adjoint(self.penalty_prox(z, broadcast_samples(weight, z)))

    def prox(self, x: Tensor, weight: float | Tensor = 1.0) -> Tensor:
        """Compute the prox of h. Equivalent to calling the prior."""
        return self.forward(x, weight)

    def _compute_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.has_exact_prox(x):
            return self.exact_prox(x, weight)
        return solve_dual_prox(self.transform, self.conjugate_prox, x, weight)
