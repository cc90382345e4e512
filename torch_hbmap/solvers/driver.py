"""The `Solve` that a rule receives: any solver, with the caller's settings."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_hbmap.core.results import Callback, History, Status
from torch_hbmap.iteration.loop import run_loop
from torch_hbmap.iteration.stopping import ConvergenceMonitor
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, Solution, encode_status
from torch_hbmap.problem.protocols import Update, resolve_regularisation
from torch_hbmap.solvers.base import Solver
from torch_hbmap.solvers.gradient_modes import GradientMode, ImplicitGradient
from torch_hbmap.solvers.implicit import BackwardSettings
from torch_hbmap.solvers.solve_iteration import LoopState, SolveIteration
from torch_hbmap.solvers.stepping import Iterate, WarmStart


@dataclass(frozen=True)
class Driver:
    """Starts the loop, cold or warm, and turns its output into a `Solution` with a gradient."""

    solver: Solver
    tol: float
    max_iter: int
    gradient_mode: GradientMode = field(default_factory=ImplicitGradient)
    x0: Tensor | None = None
    callback: Callback | None = None
    compile: bool = False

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
        regularisation = resolve_regularisation(problem, lam)
        tol = self.tol if tol is None else tol
        active = torch.ones_like(problem.sigma, dtype=torch.bool) if skip is None else ~skip
        with self.defer_gradient():
            iteration = self.create_iteration(problem, regularisation, update, tol)
            solver = iteration.solver
            solver.check_weight(problem, regularisation.weight)
            (iterate, status), _ = run_loop(
                iteration,
                self.create_state(problem, solver, regularisation, warm, max_iter),
                active,
                self.max_iter,
            )
            if update is not None:
                solver.check_weight(problem, iterate.regularisation.weight)
        history = History(*map(torch.stack, (iteration.iteration_history, iteration.lam_history)))
        iterations = history.iterations[-1]
        horizon = iterations.maximum(_get_horizon(problem, warm))
        lam, weight = iterate.regularisation
        warm_start = WarmStart(horizon, iterate.step_sizes, iterate.state)
        solution = Solution(iterate.x, lam, weight, iterations, status, history, warm_start)
        settings = BackwardSettings(solver, tol, self.max_iter, self.compile)
        return self.gradient_mode.attach(settings, problem, solution, regularisation, update)

    def defer_gradient(self) -> torch.set_grad_enabled:
        recording = self.gradient_mode.records_iterations and torch.is_grad_enabled()
        return torch.set_grad_enabled(recording)

    def attach_gradient(
        self, problem: Problem, solution: Solution, lam: Tensor, update: Update | None
    ) -> Solution:
        solver = self.solver.suited_to(problem)
        settings = BackwardSettings(solver, self.tol, self.max_iter, self.compile)
        regularisation = resolve_regularisation(problem, lam)
        return self.gradient_mode.attach(settings, problem, solution, regularisation, update)

    def create_iteration(
        self, problem: Problem, regularisation: Regularisation, update: Update | None, tol: float
    ) -> SolveIteration:
        """Return the recurrence of one solve, with the first row of its history."""
        return SolveIteration(
            problem,
            self.solver.suited_to(problem),
            update,
            tol,
            self.gradient_mode.run_segment,
            self.compile,
            self.callback,
            iteration_history=[torch.zeros_like(problem.sample_indices)],
            lam_history=[regularisation.lam.detach()],
        )

    def create_state(
        self,
        problem: Problem,
        solver: Solver,
        regularisation: Regularisation,
        warm: Solution | None = None,
        max_iter: Tensor | None = None,
    ) -> LoopState:
        """Return the state before the first iteration."""
        iterations = torch.zeros_like(problem.sample_indices)
        if warm is None:
            x = problem.start if self.x0 is None else torch.cat([self.x0] * problem.copy_count)
            step_sizes = solver.first_step_sizes(problem, regularisation.weight.detach())
            iterate = Iterate(x, regularisation, step_sizes, solver.start(problem, x))
            status = torch.full_like(iterations, encode_status(Status.MAX_ITER))
        else:
            iterate, status = Iterate.from_solution(warm, regularisation), warm.status
        monitor = ConvergenceMonitor.create(
            iterate.x.detach(),
            regularisation.lam.detach(),
            _get_horizon(problem, warm),
            problem.start.detach(),
        )
        limits = torch.full_like(iterations, self.max_iter) if max_iter is None else max_iter
        return LoopState(iterate, status, iterations, limits, monitor, iterate.state)


def _get_horizon(problem: Problem, warm: Solution | None) -> Tensor:
    if warm is None:
        return torch.zeros_like(problem.sample_indices)
    return WarmStart._make(warm.solver_state).horizon
