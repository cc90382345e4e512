"""Stein's unbiased gradient estimator of the risk."""

import torch
from torch import Tensor

from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    safe_divide,
)
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.divergence import draw_probe
from torch_hbmap.risk.initial_weight import compute_initial_log_weight
from torch_hbmap.risk.trials import TrialSolver
from torch_hbmap.rules.base import SearchRule


class SUGAR(SearchRule):
    """The least SURE, by quasi-Newton steps on its gradient in λ (Deledalle et al. 2014).

    As in that paper, df comes from one Gaussian probe and a difference of step 2σ·p^(−0.3), and
    the gradient is that of the solver. `Reconstructor(gradient=…)` chooses how it is taken.
    """

    def search(self, problem: Problem, solve: Solve) -> Solution:
        sigma, probe, count = problem.sigma, draw_probe(problem), problem.measurement_count
        perturbation = 2 * sigma * count**-0.3
        variances = problem.likelihood.variances(problem.y)
        variances = broadcast_samples(sigma.square(), probe) if variances is None else variances
        # Dividing first keeps the products within the range of float32.
        scaled_probe = safe_divide(probe * variances, broadcast_samples(perturbation, probe))
        stacked = problem.stack_copies([broadcast_samples(perturbation, probe) * probe])
        trials = TrialSolver(problem, stacked, solve)

        def compute_gradient(
            state: SearchState, log_weight: Tensor, skip: Tensor
        ) -> tuple[SearchState, Tensor]:
            state, _ = trials.run_trial(state, log_weight, skip)
            # Both copies run the same iterations, so that the solver's error cancels.
            max_iter = (state.iteration_history[0][-1] // 2).clamp_min(20)
            with torch.enable_grad():
                log_weight = log_weight.detach().requires_grad_()
                state, solution = trials.run_trial(
                    state, log_weight, skip, tol=0, max_iter=max_iter
                )
                residual, perturbed = trials.compute_residuals(solution.x)
                weighted_dof = compute_inner_product(perturbed - residual, scaled_probe)
                sure = compute_inner_product(residual, residual) - 2 * weighted_dof
                # A constant factor keeps the root, and keeps the backward solve within range.
                (gradient,) = torch.autograd.grad(
                    (sure / problem.measurement_rms).sum(), log_weight
                )
            # If x fits y to rounding error, no other λ has a lower risk.
            exact = compute_norm(residual) <= 10 * problem.rounding_error * count.sqrt()
            return state, gradient.where((sigma > 0) & ~exact, 0.0)

        log_weight = compute_initial_log_weight(problem)
        return trials.solve_at_root(compute_gradient, SearchState(), log_weight, 0.05)
