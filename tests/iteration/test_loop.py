from dataclasses import dataclass, replace

import pytest
import torch

from tests.catalogue import compute_relative_error, draw_normal
from torch_hbmap.iteration.conjugate_gradients import solve_least_squares
from torch_hbmap.iteration.loop import Iteration, run_loop


@dataclass
class GeometricDecay(Iteration):
    rates: torch.Tensor
    indexable: bool
    batch_sizes: list

    def get_block_end(self, start):
        return start + 1

    def advance(self, state, start, stop):
        self.batch_sizes.append(len(state))
        return self.rates * state

    def check(self, state, iteration):
        return state, state < 0.1

    def select_samples(self, indices):
        return replace(self, rates=self.rates[indices]) if self.indexable else None


@pytest.mark.parametrize(
    ("indexable", "expected_sizes"), [(True, [3, 3, 2, 2, 1, 1]), (False, [4] * 6)]
)
def test_each_sample_keeps_the_state_at_which_it_finished(indexable, expected_sizes):
    rates, active = torch.tensor([0.5, 0.75, 0.5, 0.25]), torch.tensor([True, True, False, True])
    iteration = GeometricDecay(rates, indexable, [])
    state, finished = run_loop(iteration, torch.ones(4), active, max_iter=6)
    assert state.tolist() == [0.5**4, 0.75**6, 1.0, 0.25**2]
    assert finished.tolist() == [True, False, True, True]
    assert iteration.batch_sizes == expected_sizes


def test_conjugate_gradients_matches_pseudo_inverse():
    matrix, y = draw_normal(6, 9), torch.cat([draw_normal(2, 6, seed=1), torch.zeros(1, 6)])
    x, iterations, converged = solve_least_squares(
        lambda x: x @ matrix.T, lambda y: y @ matrix, y, 1e-9, 50
    )
    assert compute_relative_error(x, y @ torch.linalg.pinv(matrix).T) < 1e-8
    assert converged.all()
    assert iterations.tolist() == [6, 6, 0]
