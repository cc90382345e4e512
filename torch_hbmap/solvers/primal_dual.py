"""The primal-dual method of Chambolle and Pock (2011), over-relaxed as in Condat (2013)."""

import copy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_buffer, allocate_output, reuse_buffer
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.priors import Denoiser, SmoothPrior
from torch_hbmap.problem import Problem
from torch_hbmap.solvers.base import Solver, Step
from torch_hbmap.solvers.closed_form import ClosedForm
from torch_hbmap.solvers.plug_and_play import PlugAndPlay
from torch_hbmap.solvers.primal_update import PrimalUpdate, choose_primal_update
from torch_hbmap.solvers.quasi_newton import QuasiNewton
from torch_hbmap.solvers.step_sizes import DualTerm, adapt_step_size, compute_max_scaled_step

# The largest ratio between the step of one term of TGV and the geometric mean of all of them.
_MAX_COUPLED_STEP_RATIO = 1.3


class PrimalDualState(NamedTuple):
    """The variables of the primal-dual iteration."""

    x: Tensor
    duals: tuple[Tensor, ...]  #: one for each `DualTerm`
    spectrum: Tensor | None  #: of x, if the primal update stores it


class PrimalDual(Solver):
    """Minimises f(x) + φ(Ψx), with f = ‖y − Ax‖²/(2w), by

        x̃ = prox_τf(x − τ·Ψᴴu),   ũ = prox_sφ*(u + s·Ψ(2x̃ − x)),   (x, u) += ρ·(x̃ − x, ũ − u).

    Each term of the prior has a dual variable. So has f if its prox has no closed form, and so may
    x ≥ 0. Each has its own adaptive step s, and τ·Σ s·‖K‖² = 1 over their operators K.

    If one Fourier or cosine basis bounds every K, each frequency has its own τ, as in ADMM.
    Otherwise the update of u is one gradient step on the subproblem that ADMM solves exactly, and
    it is repeated if A dominates the cost of an iteration.
    """

    _primal_update: PrimalUpdate | None = None

    def suited_to(self, problem: Problem) -> Solver:
        if isinstance(problem.prior, SmoothPrior):
            return QuasiNewton()
        if isinstance(problem.prior, Denoiser):
            return PlugAndPlay().suited_to(problem)
        if ClosedForm.can_solve(problem):
            return ClosedForm()
        specialised = copy.copy(self)
        specialised._primal_update = choose_primal_update(problem)
        return specialised

    def start(self, problem: Problem, x: Tensor) -> PrimalDualState:
        update = self._get_primal_update(problem)
        duals = (allocate_buffer(term.operator(x)).zero_() for term in update.create_terms(problem))
        return PrimalDualState(x, tuple(duals), update.create_spectral_state(problem, x))

    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        update = self._get_primal_update(problem)
        scaled_step = update.config.initial_scale / problem.natural_step
        scaled_step = scaled_step.minimum(compute_max_scaled_step(problem, weight))
        sizes = [scaled_step / term.squared_norm for term in update.create_terms(problem)]
        if update.dualises_data:
            sizes[len(problem.prior_terms)] = update.initialise_data_step(problem, weight, sizes)
        return torch.stack(sizes, 1)

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        update, prior_count = self._get_primal_update(problem), len(problem.prior_terms)
        config, terms = update.config, update.create_terms(problem)
        sizes = list(step_sizes.unbind(1))
        take_primal_step = update.create_step(problem, terms, weight, sizes)
        # The primal step of each extra dual pass. It is 0 on channels that the term does not use.
        pass_steps = [
            (1 / (broadcast_samples(s, problem.start) * term.gram_diagonal)).nan_to_num(posinf=0.0)
            for s, term in zip(sizes, problem.prior_terms, strict=False)
            if config.pass_count > 1
        ]
        sizes = [s * term.config.pass_scale for s, term in zip(sizes, terms, strict=True)]

        def take_dual_step(term: DualTerm, dual: Tensor, x: Tensor, step_size: Tensor) -> Tensor:
            s, image = broadcast_samples(step_size, dual), term.operator(x)
            ascent = torch.addcmul(dual, s, image, out=reuse_buffer(image, x))
            return term.conjugate_prox(ascent, s, weight)

        def relax(old: Tensor, new: Tensor, buffer: Tensor) -> Tensor:
            return torch.lerp(old, new, config.relaxation, out=reuse_buffer(buffer))

        def compute_next_state(state: PrimalDualState) -> tuple[Tensor, PrimalDualState]:
            """One iteration (Chambolle and Pock 2011, algorithm 1; Condat 2013, algorithm 3.1)."""
            x, duals, spectrum = state
            gradients = [t.operator.adjoint(dual) for t, dual in zip(terms, duals, strict=True)]
            # Extra passes read `gradients` again, so it can be overwritten only with one pass.
            single_pass = config.pass_count == 1
            buffer = reuse_buffer(gradients[0], duals[0]) if single_pass else allocate_output(x)
            gradient = gradients[0]
            for other in gradients[1:]:
                gradient = torch.add(gradient, other, out=buffer)
            estimate, next_spectrum = take_primal_step(x, gradient, buffer, spectrum)
            buffer = None if buffer is None else reuse_buffer(buffer, estimate)
            extrapolated = torch.lerp(x, estimate, 2.0, out=buffer)

            next_duals = []
            for index, (term, dual) in enumerate(zip(terms, duals, strict=True)):
                new = take_dual_step(term, dual, extrapolated, sizes[index])
                for _ in range(config.pass_count - 1 if index < prior_count else 0):
                    change = term.operator.adjoint(new)
                    change = torch.sub(gradients[index], change, out=reuse_buffer(change, new))
                    out = reuse_buffer(change)
                    corrected = torch.addcmul(extrapolated, pass_steps[index], change, out=out)
                    new = take_dual_step(term, new, corrected, sizes[index])
                next_duals.append(relax(dual, new, new))

            next_x = relax(x, estimate, extrapolated)
            if spectrum is not None and next_spectrum is not None:
                spectrum = relax(spectrum, next_spectrum, next_spectrum)
            next_state = PrimalDualState(next_x, tuple(next_duals), spectrum)
            return problem.project_feasible(estimate), next_state

        return compute_next_state

    def retune(
        self,
        problem: Problem,
        weight: Tensor,
        step_sizes: Tensor,
        before: PrimalDualState,
        after: PrimalDualState,
    ) -> Tensor:
        update, prior_count = self._get_primal_update(problem), len(problem.prior_terms)
        sizes, change = list(step_sizes.unbind(1)), _subtract(after.x, before.x)
        for index, term in enumerate(update.create_terms(problem)):
            compute_dual_change = partial(_subtract, after.duals[index], before.duals[index])
            sizes[index] = (
                update.adapt_data_step(problem, term, weight, sizes, change, compute_dual_change)
                if index == prior_count and update.dualises_data
                else adapt_step_size(
                    problem, term, weight, sizes[index], change, compute_dual_change()
                )
            )
        if problem.prior.auxiliary:
            # Terms that share auxiliary channels are coupled, and their steps would drift apart.
            mean = torch.stack(sizes[:prior_count]).log().mean(0).exp()
            bounds = mean / _MAX_COUPLED_STEP_RATIO, mean * _MAX_COUPLED_STEP_RATIO
            sizes[:prior_count] = [size.clamp(*bounds) for size in sizes[:prior_count]]
        return torch.stack(sizes, 1)

    def backward_step_sizes(self, step_sizes: Tensor) -> Tensor:
        # A solve ends with long dual steps, which identify the active set. That set is fixed in the
        # backward solve, where shorter steps halve the iteration count.
        return 0.45 * step_sizes

    def _get_primal_update(self, problem: Problem) -> PrimalUpdate:
        return self._primal_update or choose_primal_update(problem)


def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return torch.sub(a, b, out=allocate_output(a))
