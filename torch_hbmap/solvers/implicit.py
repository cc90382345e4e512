"""Implicit differentiation of the fixed point z = T(z, θ), where z is the solver's state and λ.

The backward pass solves v = g + (∂T/∂z)ᵀv on the graph of one iteration, and then propagates v
through that iteration to θ. Memory is independent of the number of iterations.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_hbmap.core.batching import flatten_batch, map_batch, select_batch
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.results import ConvergenceWarning, Status
from torch_hbmap.core.tensors import broadcast_samples, compute_inner_product, list_samples
from torch_hbmap.iteration.loop import Iteration, run_loop
from torch_hbmap.iteration.stopping import ConvergenceMonitor
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, Solution, encode_status
from torch_hbmap.problem.protocols import Update
from torch_hbmap.solvers.base import Solver
from torch_hbmap.solvers.compiling import compile_step, retain_compiled_graphs
from torch_hbmap.solvers.stepping import Iterate, WarmStart, run_segment

Tensors = tuple[Tensor, ...]


class BackwardSettings(NamedTuple):
    """The settings of the forward solve that the backward solve follows."""

    solver: Solver
    tol: float
    max_iter: int
    compile: bool


class _RecordedStep(NamedTuple):
    """The autograd graph of one iteration from the fixed point."""

    inputs: Tensors
    outputs: Tensors
    x: Tensor
    lam: Tensor

    def compute_vjp(self, v: Tensors) -> Tensors:
        return torch.autograd.grad(
            self.outputs, self.inputs, v, retain_graph=True, materialize_grads=True
        )


class _SeriesState(NamedTuple):
    v: Tensors
    source: Tensors
    error: Tensor
    iteration_limits: Tensor
    monitor: ConvergenceMonitor


@dataclass(frozen=True)
class _NeumannSeries(Iteration[_SeriesState]):
    """v = Σ (∂T/∂z)ᵀᵏ·source."""

    settings: BackwardSettings
    problem: Problem
    fixed_point: Iterate
    update: Update | None
    step: _RecordedStep

    # Recording a graph costs about two iterations, so finished samples are removed in groups.
    compaction_fraction = 0.7

    @property
    def tol(self) -> float:
        # An error ε in x causes an error of about √ε in the gradient.
        return float(0.5 * self.settings.tol**0.5)

    def get_monitored(self, v: Tensors) -> Tensor:
        # The output of an exact solver does not depend on its state, so only λ feeds back.
        return v[-1].reshape(len(v[-1]), 1, -1) if self.settings.solver.exact else v[0]

    def advance(self, state: _SeriesState, start: int, stop: int) -> _SeriesState:
        v = state.v
        for _ in range(start, stop):
            v = tuple(map(torch.add, self.step.compute_vjp(v), state.source))
        return state._replace(v=v)

    def check(self, state: _SeriesState, iteration: int) -> tuple[_SeriesState, Tensor]:
        monitored = self.get_monitored(state.v)
        error, monitor = state.monitor.estimate_error(monitored, state.monitor.lam, iteration)
        finished = (error < self.tol) | (iteration >= state.iteration_limits)
        return state._replace(error=error, monitor=monitor), finished

    def select_samples(self, indices: Tensor) -> Self | None:
        if (problem := self.problem.select_samples(indices)) is None:
            return None
        fixed_point = select_batch(self.fixed_point, indices)
        step = _record_step(self.settings, problem, fixed_point, self.update)
        return replace(self, problem=problem, fixed_point=fixed_point, step=step)

    def get_output(self, state: _SeriesState) -> tuple[Tensors, Tensor]:
        return state.v, state.error


def attach_implicit_gradient(
    settings: BackwardSettings,
    problem: Problem,
    solution: Solution,
    regularisation: Regularisation,
    update: Update | None,
) -> Solution:
    """Return `solution` with the gradient of its fixed point, through `update` or a fixed λ."""
    if update is not None:
        regularisation = Regularisation(solution.lam, solution.weight)
    fixed_point = Iterate.from_solution(solution, regularisation)
    # This step is part of the caller's graph, so it must not depend on a compiler setting.
    step = _record_step(settings._replace(compile=False), problem, fixed_point, update)
    series = _NeumannSeries(settings, problem, map_batch(Tensor.detach, fixed_point), update, step)
    iterations = solution.iterations
    if settings.tol > 0:  # a warm start shortens the forward solve, but not the backward one
        iterations = iterations.maximum(WarmStart._make(solution.solver_state).horizon)
    solve_adjoint = partial(_solve_adjoint, series, iterations, solution.status)
    x, lam = _FixedPoint.apply(solve_adjoint, solution, step.x, step.lam, *step.outputs)
    return solution._replace(x=x, lam=lam)


@torch.enable_grad()
def _record_step(
    settings: BackwardSettings, problem: Problem, fixed_point: Iterate, update: Update | None
) -> _RecordedStep:
    state = map_batch(lambda values: values.detach().requires_grad_(), fixed_point.state)
    regularisation = fixed_point.regularisation
    if update is not None:
        lam = regularisation.lam.detach().requires_grad_()
        regularisation = Regularisation.from_lam(lam, problem.sigma)
    step_sizes = settings.solver.backward_step_sizes(fixed_point.step_sizes)
    step = settings.solver.step(problem, regularisation.weight, step_sizes)
    step = compile_step(step, retain_graph=True) if settings.compile else step
    iterate = Iterate(fixed_point.x, regularisation, step_sizes, state)
    after = run_segment(problem, iterate, step, update, 1)
    inputs, outputs = flatten_batch(state), flatten_batch(after.state)
    if update is not None:
        # Damping the update by one half keeps the fixed point and prevents oscillation.
        inputs, outputs = (*inputs, lam), (*outputs, torch.lerp(lam, after.regularisation.lam, 0.5))
    return _RecordedStep(inputs, outputs, after.x, after.regularisation.lam)


def _solve_adjoint(
    series: _NeumannSeries,
    forward_iterations: Tensor,
    status: Tensor,
    x_gradient: Tensor,
    lam_gradient: Tensor,
) -> Tensors:
    """Return the gradients of x, of λ and of the outputs of the recorded step."""
    step, settings = series.step, series.settings
    with torch.enable_grad():
        loss = compute_inner_product(step.x, x_gradient).sum() + (step.lam * lam_gradient).sum()
    source = torch.autograd.grad(loss, step.inputs, retain_graph=True, materialize_grads=True)
    # A non-finite incoming gradient is passed on unchanged, because a gradient scaler detects it.
    active = (compute_inner_product(x_gradient, x_gradient) + lam_gradient).isfinite()
    active &= status != encode_status(Status.COLLAPSED)

    # Components that the forward solve did not resolve are not resolved here either.
    limits = (10 + 1.2 * forward_iterations).clamp_max(settings.max_iter)
    monitored, one = series.get_monitored(source), torch.ones_like(lam_gradient)
    monitor = ConvergenceMonitor.create(monitored, one, 0 * one, monitored)
    monitor = monitor._replace(max_scale=torch.inf * one)  # the sum may far exceed its first term
    state = _SeriesState(source, source, 0 * one, limits, monitor)
    with retain_compiled_graphs() if settings.compile else nullcontext():
        if settings.compile:
            step = _record_step(settings, series.problem, series.fixed_point, series.update)
        (v, error), _ = run_loop(replace(series, step=step), state, active, settings.max_iter)

    squared_norms = [compute_inner_product(part[:, None], part[:, None]) for part in v]
    finite = torch.stack(squared_norms).sum(0).isfinite()
    if (diverged := active & ~finite).any():
        message = (
            f"The backward solve diverged, so sample(s) {list_samples(diverged)} give no gradient."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    if series.tol > 0 and (finite & (error > max(0.1, 120 * series.tol))).any():
        message = (
            "The backward solve stopped early, so the gradient is a smoothed approximation. That "
            "is common for ℓ₁ priors with redundant transforms. Lower tol or raise max_iter to "
            "improve it, or accept it with tol=0."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    gradients = x_gradient, lam_gradient, *v
    return tuple(g.masked_fill(broadcast_samples(diverged, g), 0) for g in gradients)


class _FixedPoint(torch.autograd.Function):
    """Returns the values of the solution, with the gradient of the fixed point."""

    @staticmethod
    def forward(
        ctx: Any, solve_adjoint: Callable[..., Tensors], solution: Solution, *recorded: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.solve_adjoint = solve_adjoint
        return solution.x.clone(), solution.lam.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_gradient: Tensor, lam_gradient: Tensor) -> tuple[Tensor | None, ...]:
        with use_full_precision(x_gradient.device):
            return None, None, *ctx.solve_adjoint(x_gradient, lam_gradient)
