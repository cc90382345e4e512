"""λ by maximum marginal likelihood."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Noise
from torch_hbmap.core.tensors import (
    compute_inner_product,
)
from torch_hbmap.mcmc.langevin import SAMPLING_REQUIREMENTS, LangevinChains
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.minimisation import minimise_risk
from torch_hbmap.risk.trials import append_history, solve_final
from torch_hbmap.rules.base import SearchRule

_WARM_UP_STEPS, _STEPS_PER_UPDATE, _INITIAL_WINDOW = 40, 4, 25
# The relaxation factor of one update. Averaging over a window removes the remaining variance.
_UPDATE_GAIN = 0.7
# The tolerance on log λ and log σ between two windows. The second is twice as long, so its error is
# below this.
_LOG_TOLERANCE = 0.015
# Chains are added until they hold this many values.
_CHAIN_VALUE_COUNT, _MAX_CHAIN_COUNT = 16_000, 8


class EmpiricalBayes(SearchRule):
    """The λ, and the σ if none is given, of maximum marginal likelihood (Vidal et al. 2020).

    For a prior of degree k, the marginal likelihood's gradient in log λ is n/k − λ·E[h(x) | y], and
    that in log σ is E[‖y − Ax‖² | y]/σ² − p. Langevin chains estimate both. Stochastic
    approximation follows them until the averages over two successive windows agree.

    Args:
        seed: The seed of the chains' noise.
    """

    requirements = SAMPLING_REQUIREMENTS

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed

    def search(self, problem: Problem, solve: Solve) -> Solution:
        if problem.sigma_known and (problem.sigma == 0).any():
            raise InputError("EmpiricalBayes needs sigma above 0 or None, but sigma is 0.")
        noise, log_weight, state = minimise_risk(problem, solve)
        assert log_weight is not None
        assert state.solution is not None
        unknown_count = problem.unknown_count
        chain_count = min(-(-_CHAIN_VALUE_COUNT // unknown_count), _MAX_CHAIN_COUNT)
        chains = LangevinChains(
            problem, state.solution.x[: len(log_weight)], chain_count, self.seed
        )
        # Rows 0 and 1 are log λ and log σ.
        parameters = torch.stack([log_weight - 2 * noise.sigma.log(), noise.sigma.log()])

        def advance_chains(step_count: int) -> None:
            lam, sigma = parameters.exp().repeat(1, chain_count)
            chains.advance(lam, sigma, step_count, accelerate=problem.sigma_known)

        advance_chains(_WARM_UP_STEPS)
        # The posterior standard deviation of log λ is about √(k/n), which limits useful accuracy.
        tolerance = max(_LOG_TOLERANCE, 0.5 * (problem.degree / unknown_count) ** 0.5)
        # For small images h(x) has a high variance, and short windows would agree by chance.
        window_scale = min(max(6 * _CHAIN_VALUE_COUNT / (chain_count * unknown_count), 1), 6)
        window = round(_INITIAL_WINDOW * window_scale)
        average, found = parameters, torch.zeros_like(log_weight, dtype=torch.bool)
        steps = torch.full_like(problem.sample_indices, _WARM_UP_STEPS)
        iteration_history: list[Tensor] = []
        weight_history: list[Tensor] = []
        while True:
            total = torch.zeros_like(parameters)
            for _ in range(window):
                advance_chains(_STEPS_PER_UPDATE)
                change = _compute_targets(problem, chains, parameters[1]) - parameters
                parameters = parameters + _UPDATE_GAIN * change.clamp(-0.2, 0.2)
                total += parameters
            steps = steps + ~found * window * _STEPS_PER_UPDATE
            agrees = ((total / window - average).abs() <= tolerance).all(0) & bool(weight_history)
            average, found = average.where(found, total / window), found | agrees
            iteration_history.append(chain_count * steps)
            weight_history.append((average[0] + 2 * average[1]).exp())
            window *= 2
            if found.all() or steps.max() + window * _STEPS_PER_UPDATE > solve.max_iter:
                break

        if not problem.sigma_known:
            noise = Noise.white(average[1].exp())._replace(identified=noise.identified)
        history = torch.stack(iteration_history), torch.stack(weight_history)
        state = append_history(SearchState(), *history)
        solution = solve_final(problem, solve, state, average[0] + 2 * average[1], noise)
        return solution.mark_unconverged(found)


def _compute_targets(problem: Problem, chains: LangevinChains, log_sigma: Tensor) -> Tensor:
    """Return log λ and log σ at which the gradients vanish for the chains' current states."""
    stacked = chains.problem
    value = stacked.prior.value(chains.x).view(stacked.copy_count, -1).mean(0)
    if not problem.sigma_known:
        residual = stacked.y - stacked.operator(chains.x)
        rss = compute_inner_product(residual, residual).view(stacked.copy_count, -1).mean(0)
        log_sigma = (rss / problem.measurement_count).log() / 2
    return torch.stack([(problem.unknown_count / problem.degree / value).log(), log_sigma])
