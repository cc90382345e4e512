"""Operators and transforms that differ between the samples of a batch."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, compute_relative_error, draw_normal, simulate_measurement
from torch_hbmap.problem.construction import build_problem

SIGMAS = torch.tensor([40.0, 2.0, 10.0], dtype=torch.float64)
GAINS = (1 + draw_normal(3, 1, 32, 32).abs()) * torch.tensor([1, 30, 0.1]).view(3, 1, 1, 1)


class UndeclaredGain(hb.Operator):
    """Has one gain for each sample, but does not set `varies_by_sample`."""

    def __init__(self, gains):
        super().__init__()
        self.gains = gains

    def forward(self, x):
        return self.gains * x

    def adjoint(self, y):
        return self.gains * y


class IndexableGain(UndeclaredGain):
    varies_by_sample = True

    def select_samples(self, indices):
        return IndexableGain(self.gains[indices])


@pytest.fixture
def truth(photo):
    return photo[..., ::2, ::2].double()


def check_matches_single_samples(solve_samples):
    batched = solve_samples(slice(None))
    assert len(batched.iterations.unique()) > 1
    for index in range(3):
        single = solve_samples(slice(index, index + 1))
        assert compute_relative_error(batched.x[index], single.x[0]) < 2e-3


@pytest.mark.parametrize("rule", [hb.AutoLambda(), hb.HierarchicalLambda()])
@pytest.mark.parametrize("operator_class", [UndeclaredGain, IndexableGain])
def test_per_sample_operator(truth, operator_class, rule):
    y = GAINS * truth + SIGMAS.view(3, 1, 1, 1) * draw_normal(1, 1, 32, 32)
    check_matches_single_samples(
        lambda rows: hb.reconstruct(y[rows], operator_class(GAINS[rows]), SIGMAS[rows], rule=rule)
    )


@pytest.mark.parametrize("rule", [hb.AutoLambda(), hb.HierarchicalLambda()])
@pytest.mark.parametrize("prior_class", [hb.L1, hb.GroupL2])
def test_undeclared_per_sample_transform(truth, prior_class, rule):
    y = torch.cat([simulate_measurement(truth, hb.Identity(), sigma) for sigma in SIGMAS])
    weights = 1 + 0.5 * draw_normal(3, 1, 1, 32, 32).sigmoid()

    def solve_samples(rows):
        gain = UndeclaredGain(weights[rows])
        gain.has_bands = True
        prior = prior_class(gain @ hb.FiniteDifference())
        return hb.reconstruct(y[rows], hb.Identity(), SIGMAS[rows], prior, rule)

    check_matches_single_samples(solve_samples)


@pytest.mark.parametrize("name", ["identity", "blur", "sensing"])
def test_per_sample_weights_iterate_as_single_samples(truth, name):
    operator = MEASUREMENTS[name]((32, 32))
    y = torch.cat([simulate_measurement(truth, operator, sigma) for sigma in SIGMAS])
    weights = (1 + draw_normal(*y.shape).abs()) * (1 / SIGMAS**2).view(3, *[1] * (y.ndim - 1))

    def solve_samples(rows, callback=None):
        likelihood = hb.Gaussian(weights[rows])
        return hb.reconstruct(
            y[rows], operator, 1.0, rule=0.1, likelihood=likelihood, callback=callback
        )

    sizes = []
    batched = solve_samples(slice(None), lambda progress: sizes.append(len(progress.x)))
    assert (sizes[0], sizes[-1]) == (3, 1)
    for index in range(3):
        single = solve_samples(slice(index, index + 1))
        assert batched.iterations[index] == single.iterations
        assert compute_relative_error(batched.x[index], single.x[0]) < 1e-9


def test_norms_are_per_sample(truth):
    problem = build_problem(GAINS * truth, IndexableGain(GAINS), SIGMAS, hb.L1(), hb.Gaussian())
    ratios = problem.factorisation.squared_norms / GAINS.square().amax((1, 2, 3))
    assert ((ratios > 0.95) & (ratios < 1.06)).all()


def test_weighted_ct_starts_from_filtered_back_projection(truth):
    operator = hb.Radon(32, range(0, 180, 6))
    y = operator(truth)
    likelihood = hb.Gaussian(0.1 + draw_normal(*y.shape).square())
    problem = build_problem(y, operator, SIGMAS[:1], hb.TotalVariation(), likelihood)
    torch.testing.assert_close(problem.start, operator.first_guess(y))
