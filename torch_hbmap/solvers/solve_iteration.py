"""One solve as an `Iteration`: step-size adaptation, the stopping test and the history."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_hbmap.core.buffers import trim_heap
from torch_hbmap.core.results import Callback, Progress, Status
from torch_hbmap.core.tensors import compute_norm
from torch_hbmap.iteration.loop import Iteration, get_next_check
from torch_hbmap.iteration.stopping import ConvergenceMonitor
from torch_hbmap.problem import Problem
from torch_hbmap.problem.collapse import detect_collapse
from torch_hbmap.problem.estimates import encode_status
from torch_hbmap.problem.protocols import Update
from torch_hbmap.solvers.base import Solver, State, Step
from torch_hbmap.solvers.compiling import compile_step
from torch_hbmap.solvers.stepping import Iterate, SegmentRunner, run_segment

# The intervals between adaptations grow by at least this factor, so the step sizes converge.
_RETUNE_GROWTH = 1.3
_RUNNING = encode_status(Status.MAX_ITER)


class LoopState(NamedTuple):
    """The state of the loop, with one row for each sample."""

    iterate: Iterate
    status: Tensor  #: the status if the sample stopped now
    iterations: Tensor
    iteration_limits: Tensor
    monitor: ConvergenceMonitor
    retune_state: State  #: the solver's state at the last adaptation of the step sizes


@dataclass
class SolveIteration(Iteration[LoopState]):
    """Runs `solver` on `problem`, and appends a row to both histories after each block."""

    problem: Problem
    solver: Solver
    update: Update | None
    tol: float
    run_recorded: SegmentRunner
    compile: bool
    callback: Callback | None
    iteration_history: list[Tensor]
    lam_history: list[Tensor]
    _step_cache: tuple[Tensor, Tensor, Step] | None = field(default=None, init=False)

    def get_segment_end(self, start: int, block_end: int) -> int:
        # λ is updated after each segment. Frequent updates converge fast, but can oscillate.
        return min(start + (2 if start < 24 else 4 if start < 100 else 8), block_end)

    def advance(self, state: LoopState, start: int, stop: int) -> LoopState:
        if _is_retune_iteration(start):
            state = self._retune(state)
        iterate, count = state.iterate, stop - start
        step = self._get_step(iterate.regularisation.weight, iterate.step_sizes)
        segment = partial(run_segment, self.problem, iterate, step, self.update, count)
        iterate = self.run_recorded(segment)
        if stop % 8 < count:
            trim_heap(iterate.x)
        if self.callback is not None:
            self.callback(self._create_progress(iterate, stop))
        return state._replace(iterate=iterate)

    @torch.no_grad()
    def check(self, state: LoopState, iteration: int) -> tuple[LoopState, Tensor]:
        x, (lam, weight), monitor = state.iterate.x, state.iterate.regularisation, state.monitor
        status = torch.full_like(state.status, _RUNNING)
        residual_norm = self.solver.get_residual_norm(state.iterate.state)
        if self.tol > 0 and self.solver.exact and self.update is None:
            status.fill_(encode_status(Status.CONVERGED))
        elif self.tol > 0 and self.update is None and residual_norm is not None:
            converged = residual_norm <= self.tol * monitor.clamp_norm(compute_norm(x))
            status.masked_fill_(converged, encode_status(Status.CONVERGED))
        elif self.tol > 0:
            error, monitor = monitor.estimate_error(x.detach(), lam.detach(), iteration)
            status.masked_fill_(error <= self.tol, encode_status(Status.CONVERGED))
        finite = (weight + x.flatten(1).sum(1)).isfinite()
        status.masked_fill_(~finite, encode_status(Status.DIVERGED))
        copy_count = self.problem.copy_count
        status = status.view(copy_count, -1)[0].repeat(copy_count)
        iterations = torch.full_like(state.iterations, iteration)
        finished = (status != _RUNNING) | (iterations >= state.iteration_limits)
        return state._replace(status=status, iterations=iterations, monitor=monitor), finished

    def poll(self, state: LoopState, active: Tensor, indices: Tensor) -> tuple[LoopState, Tensor]:
        if self.update is not None and self.tol > 0 and self.problem.copy_count == 1:
            collapsed = detect_collapse(self.problem, state.iterate.x)
            status = state.status.masked_fill(collapsed, encode_status(Status.COLLAPSED))
            state, active = state._replace(status=status), active & ~collapsed
        lam = state.iterate.regularisation.lam.detach()
        for history, values in (
            (self.iteration_history, state.iterations),
            (self.lam_history, lam),
        ):
            history.append(history[-1].index_copy(0, indices, values))
        return state, active

    def select_samples(self, indices: Tensor) -> Self | None:
        problem = self.problem.select_samples(indices)
        return None if problem is None else replace(self, problem=problem)

    def get_output(self, state: LoopState) -> tuple[Iterate, Tensor]:
        return state.iterate, state.status

    def _get_step(self, weight: Tensor, step_sizes: Tensor) -> Step:
        cached = self._step_cache
        if cached is None or cached[0] is not weight or cached[1] is not step_sizes:
            cached = self._step_cache = None  # frees the previous step's tensors first
            step = self.solver.step(self.problem, weight, step_sizes)
            cached = weight, step_sizes, compile_step(step) if self.compile else step
            self._step_cache = cached
        return cached[2]

    def _retune(self, state: LoopState) -> LoopState:
        iterate = state.iterate
        with torch.no_grad():
            weight, step_sizes = iterate.regularisation.weight, iterate.step_sizes
            step_sizes = self.solver.retune(
                self.problem, weight, step_sizes, state.retune_state, iterate.state
            )
        iterate = iterate._replace(step_sizes=step_sizes)
        return state._replace(iterate=iterate, retune_state=iterate.state)

    def _create_progress(self, iterate: Iterate, iteration: int) -> Progress:
        count = len(iterate.x) // self.problem.copy_count
        x, lam = self.problem.get_image(iterate.x[:count]), iterate.regularisation.lam[:count]
        return Progress(iteration, self.problem.sample_indices[:count], x, lam)


def _is_retune_iteration(iteration: int) -> bool:
    check = last_retune = 0
    while check < iteration:
        check = get_next_check(check)
        if check >= _RETUNE_GROWTH * last_retune:
            last_retune = check
    return last_retune == iteration > 0
