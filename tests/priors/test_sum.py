import copy

import pytest
import torch
from torch import nn

import torch_hbmap as hb
from tests import reference
from tests.catalogue import compute_relative_error, draw_normal
from torch_hbmap.core.errors import InputError


class ElasticNet(hb.Prior):
    """φ(z) = ‖z‖₁ + ‖z‖², which is not homogeneous."""

    def penalty(self, z):
        return (z.abs() + z.square()).flatten(1).sum(1)

    def penalty_prox(self, z, weight):
        return (z - z.clamp(-weight, weight)) / (1 + 2 * weight)


class LogSum(ElasticNet):
    """φ(z) = log(1 + ‖z‖₁), which its tangent in ‖z‖₁ majorises."""

    convex = False

    def penalty(self, z):
        return hb.L1().penalty(z).log1p()

    def majorise(self, x):
        return hb.L1() * (-self.value(x)).exp()


def test_sum_with_tgv_matches_cvxpy():
    y, prior = draw_normal(1, 1, 6, 5), hb.L1() + 0.5 * hb.TGV() + hb.TGV(0.5)
    expected = reference.minimise(y, hb.Identity(), prior, 0.1, y)
    x = hb.reconstruct(y, hb.Identity(), 1.0, prior, 0.1, tol=1e-5).x
    assert compute_relative_error(x, expected) < 2e-4


@pytest.mark.parametrize(
    ("priors", "weights", "message"),
    [
        ([hb.L1(), hb.SquaredL2()], None, "equal degree"),
        ([hb.L1()], [-1], "weight must be"),
        ([hb.L1()], [torch.ones(2)], "single value"),
        ([hb.L1()], [1, 2], "one weight for each"),
        ([hb.Wavelet()], None, "expected a Prior"),
    ],
)
def test_invalid_terms_are_rejected(priors, weights, message):
    with pytest.raises(InputError, match=message):
        hb.Sum(priors, weights)


def test_weights_of_non_homogeneous_terms():
    x, prior = 3 * draw_normal(2, 1, 6, 5), 0.3 * ElasticNet() + 2 * hb.L1()
    assert prior.degree is None
    torch.testing.assert_close(prior.value(x), (2.3 * x.abs() + 0.3 * x.square()).sum((1, 2, 3)))
    assert compute_relative_error(prior(x, 0.5), nn.functional.softshrink(x, 1.15) / 1.3) < 1e-3


def test_majoriser_of_a_sum_bounds_it_and_touches_it():
    x, prior = draw_normal(1, 1, 6, 5), 3 * LogSum() + 0.1 * hb.SquaredL2()
    majoriser = prior.majorise(x)
    assert (prior.convex, majoriser.convex) == (False, True)
    points = torch.cat([x, 0.99 * x, 1.01 * x, draw_normal(3, 1, 6, 5, seed=1)])
    gaps = majoriser.value(points) - prior.value(points)
    assert (gaps[1:] > gaps[0]).all()
    assert (hb.L1() + hb.TotalVariation()).majorise(x) is None


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_parameter_weight_has_the_finite_difference_gradient(gradient):
    y, weight = draw_normal(1, 1, 6, 6), nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def compute_loss(weight):
        prior = hb.TotalVariation() + weight * hb.L1(hb.Wavelet("haar", 1))
        model = hb.Reconstructor(prior, 0.2, tol=1e-7, gradient=gradient)
        assert list(model.parameters()) == ([weight] if torch.is_tensor(weight) else [])
        return model(y, hb.Identity(), 1.0).x.square().sum()

    compute_loss(weight).backward()
    expected = (compute_loss(0.501) - compute_loss(0.499)) / 0.002
    assert weight.grad.item() == pytest.approx(expected.item(), rel=0.02)


def test_weight_vector_is_one_parameter():
    x, weights = draw_normal(1, 1, 6, 5), nn.Parameter(torch.tensor([2.0, 0.5]))
    prior = hb.Sum([hb.L1(), hb.TotalVariation()], weights)
    prior.value(x).backward()
    expected = torch.cat([term.value(x) for term in prior.priors])
    torch.testing.assert_close(next(prior.parameters()).grad, expected.float())


def test_tensor_weight_follows_the_state_dict():
    x, prior = draw_normal(1, 1, 6, 5), hb.Sum([hb.L1(), hb.L1()], [1.0, torch.tensor(0.5)])
    restored = copy.deepcopy(prior)
    restored.load_state_dict({"weight_1": torch.tensor(3.0)})
    torch.testing.assert_close(restored.value(x), 4 * hb.L1().value(x))
    prior.load_state_dict({})
    torch.testing.assert_close(prior.value(x), 1.5 * hb.L1().value(x))


def test_weight_that_became_negative_is_rejected():
    weight = nn.Parameter(torch.tensor(0.5))
    prior = weight * hb.L1()
    weight.data.neg_()
    with pytest.raises(InputError, match=r"priors\[0\]'s weight"):
        prior.value(draw_normal(1, 1, 6, 5))
