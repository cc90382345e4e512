"""The solver interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_hbmap.problem import Problem
from torch_hbmap.problem.requirements import Requirement

#: A tuple or named tuple of batch-first tensors, possibly nested. The first is shaped like x.
State = Any
#: One iteration. It returns the estimate of x and the next state. It neither modifies its input
#: nor synchronises with the host.
Step = Callable[[State], tuple[Tensor, State]]


class Solver(ABC):
    """An algorithm for a fixed λ. The driver runs the loop and the stopping test, and updates λ.

    States and step sizes have one row for each sample.
    """

    #: Whether one iteration gives the solution, from any state.
    exact = False
    #: What the algorithm requires of the model. `Reconstructor` checks it before solving.
    requirements = Requirement.CONVEX

    def suited_to(self, problem: Problem) -> "Solver":
        """Return this solver, or a specialisation of it for `problem`."""
        return self

    def check_weight(self, problem: Problem, weight: Tensor) -> None:  # noqa: B027 (optional)
        """Raise an error if the algorithm cannot converge at this weight λσ²."""

    @abstractmethod
    def start(self, problem: Problem, x: Tensor) -> State:
        """Return the initial state for the starting point `x`."""

    @abstractmethod
    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        """Return the initial step sizes for the weight λσ², in the units of the problem."""

    @abstractmethod
    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        """Return the iteration for the weight λσ², with its constant tensors precomputed."""

    def retune(
        self, problem: Problem, weight: Tensor, step_sizes: Tensor, before: State, after: State
    ) -> Tensor:
        """Return step sizes adapted to the change of the state from `before` to `after`."""
        return step_sizes

    def backward_step_sizes(self, step_sizes: Tensor) -> Tensor:
        """Return the step sizes of the implicit backward solve, with the same fixed point."""
        return step_sizes

    def get_residual_norm(self, state: State) -> Tensor | None:
        """Return a measure of optimality in the units of x, to stop on in place of x's speed."""
        return None

    def attach_gradient(
        self, problem: Problem, x: Tensor, weight: Tensor, tol: float, max_iter: int
    ) -> Tensor | None:
        """Return the solution `x` with its implicit gradient, or None to differentiate `step`."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
