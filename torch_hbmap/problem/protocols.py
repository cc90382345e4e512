"""The interfaces between the noise stage, the rules that choose λ, and the driver."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from torch_hbmap.problem.batch import Problem
from torch_hbmap.problem.estimates import NoiseEstimate, Regularisation, Solution


class Estimate(NamedTuple):
    """The input of an update of λ, for the samples that are still in the batch."""

    x: Tensor
    value: Tensor  #: h(x)
    problem: Problem  #: of these samples; see its `sample_indices`


#: Maps the current λ and the estimate to the next λ. It must not synchronise with the host.
Update = Callable[[Tensor, Estimate], Tensor | Regularisation]


class Solve(Protocol):
    """Solves a problem with the caller's solver and settings."""

    @property
    def tol(self) -> float:
        """The relative accuracy of x that the caller requested."""

    @property
    def max_iter(self) -> int:
        """The caller's iteration limit for one solve."""

    def __call__(
        self,
        problem: Problem,
        lam: Tensor | Regularisation,
        *,
        update: Update | None = None,
        warm: Solution | None = None,
        skip: Tensor | None = None,
        tol: float | None = None,
        max_iter: Tensor | None = None,
    ) -> Solution:
        """Solve at `lam`, or with λ starting at `lam` and following `update`.

        Args:
            problem: The batch to solve.
            lam: λ for each sample, or a `Regularisation` that gives the weight explicitly.
            update: Called every few iterations.
            warm: An earlier solution to continue from.
            skip: A mask of the samples that keep their `warm` solution.
            tol: Overrides the caller's tolerance.
            max_iter: A lower iteration limit for each sample, rounded up to the next check.
        """

    def defer_gradient(self) -> AbstractContextManager[object]:
        """Return a context for solves that converge to one fixed point. Then `attach_gradient`."""

    def attach_gradient(
        self, problem: Problem, solution: Solution, lam: Tensor, update: Update | None
    ) -> Solution:
        """Connect a solution from `defer_gradient` to the graph, through `update` or `lam`."""


class NoiseEstimator(Protocol):
    """The stage that runs before the rule if the caller gave no σ."""

    def __call__(self, problem: Problem, solve: Solve) -> NoiseEstimate:
        """Estimate the noise in `problem.y`, without reading `problem.sigma`."""


def resolve_regularisation(problem: Problem, lam: Tensor | Regularisation) -> Regularisation:
    """Return `lam` as a `Regularisation` at the noise level of `problem`."""
    return Regularisation.from_lam(lam, problem.sigma) if isinstance(lam, Tensor) else lam
