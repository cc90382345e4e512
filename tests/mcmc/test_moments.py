import pytest
import torch

from tests.catalogue import draw_normal
from torch_hbmap.mcmc.moments import Moments


def accumulate_draws(draws):
    moments = Moments(draws[0], 16)
    for draw in draws:
        moments.add_draws(draw)
    return moments.compute_summary()


def test_summary_of_independent_draws():
    draws = 1e4 + 2 * draw_normal(448, 4, 500)
    mean, variance, inverse_ess, rhat = accumulate_draws(draws)
    # The first of seven segments is burn-in.
    torch.testing.assert_close(mean, draws[64:].mean((0, 1)))
    torch.testing.assert_close(variance, draws[64:].var((0, 1), correction=0))
    assert 1 / inverse_ess.mean().item() == pytest.approx(4 * 384, rel=0.05)
    assert rhat.max() < 1.02


def test_rhat_detects_separated_chains():
    assert accumulate_draws(draw_normal(448, 4, 10) + torch.arange(4.0)[:, None])[3].min() > 1.3
