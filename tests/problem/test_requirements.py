"""Priors that are not homogeneous or not convex, and components that refuse them."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    MEASUREMENTS,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from torch_hbmap.core.errors import InputError

Y = 3 * draw_normal(2, 1, 40)


class ElasticNet(hb.Prior):
    """|z| + z²/2, which is convex but has no degree."""

    def penalty(self, z):
        return (z.abs() + z.square() / 2).flatten(1).sum(1)

    def penalty_prox(self, z, weight):
        return z.sign() * (z.abs() - weight).relu() / (1 + weight)


class LogSum(hb.Prior):
    """scale·log(1 + |z|/scale), whose majoriser is a weighted ℓ₁ norm."""

    convex = False

    def __init__(self, transform=None, scale=2.0):
        super().__init__(transform)
        self.scale = scale

    def penalty(self, z):
        return self.scale * (z.abs() / self.scale).log1p().flatten(1).sum(1)

    def penalty_prox(self, z, weight):
        raise NotImplementedError

    def majorise(self, x):
        weights, transform = 1 / (1 + self.transform(x).abs() / self.scale), self.transform
        return hb.L1(
            hb.FunctionOperator(
                lambda x: weights * transform(x),
                x.shape[2:],
                lambda z: transform.adjoint(weights * z),
            )
        )


def compute_log_sum_prox(y, weight, scale=2.0):
    """The closed form, for weight < scale: the positive root of (x − |y|)(x + scale) + w·scale."""
    discriminant = ((y.abs() + scale) ** 2 - 4 * weight * scale).clamp_min(1e-12)
    return y.sign() * ((y.abs() - scale + discriminant.sqrt()) / 2).where(y.abs() > weight, 0)


def test_prior_without_degree_at_fixed_lam(solver):
    operator = hb.FunctionOperator(torch.clone, (40,))
    x = hb.reconstruct(Y, operator, 1.0, ElasticNet(), 0.7, solver, tol=1e-6).x
    assert compute_relative_error(x, Y.sign() * (Y.abs() - 0.7).relu() / 1.7) < 1e-5


def test_reweighting_matches_closed_form_with_its_gradient():
    gradients = []
    for solve in (
        lambda y: hb.reconstruct(y, hb.Identity(), 1.0, LogSum(), 1.0, tol=1e-5).x,
        lambda y: compute_log_sum_prox(y, 1.0),
    ):
        y = Y.clone().requires_grad_()
        x = solve(y)
        assert compute_relative_error(x, compute_log_sum_prox(Y, 1.0)) < 1e-4
        gradients.append(torch.autograd.grad(x.square().sum(), y)[0])
    assert compute_relative_error(*gradients) < 0.01


@pytest.mark.parametrize("name", ["identity", "blur"])
def test_reweighting_lowers_the_energy_and_the_error_of_its_convex_start(name):
    truth, operator = create_phantom(24, 24), MEASUREMENTS[name]((24, 24))
    y, prior = simulate_measurement(truth, operator, 8), LogSum(hb.FiniteDifference(), 30.0)
    convex, reweighted = (
        hb.reconstruct(y, operator, 1.0, h, 12.0).x for h in (hb.L1(prior.transform), prior)
    )
    energies = [
        (y - operator(x)).square().sum() / 2 + 12 * prior.value(x) for x in (convex, reweighted)
    ]
    assert energies[1] < energies[0]
    assert compute_relative_error(reweighted, truth) < 0.8 * compute_relative_error(convex, truth)


def test_noise_stage_supports_non_convex_prior(photo):
    class ProportionalRule(hb.Rule):
        def forward(self, problem, solve):
            return solve(problem, 0.1 / problem.sigma)

    operator, prior = MEASUREMENTS["blur"]((64, 64)), LogSum(hb.FiniteDifference(), 100.0)
    result = hb.reconstruct(
        simulate_measurement(photo, operator, 20),
        operator,
        None,
        prior,
        ProportionalRule(),
        tol=0.02,
    )
    assert result.sigma.item() == pytest.approx(20, rel=0.1)


def create_l1(**attributes):
    return type("Custom", (hb.L1,), attributes)()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": ElasticNet()}, "AutoLambda requires a homogeneous prior.*degree is None"),
        ({"prior": LogSum(), "rule": hb.HierarchicalLambda()}, "HierarchicalLambda requires"),
        ({"prior": create_l1(degree=0)}, "Custom.degree is 0"),
        ({"prior": create_l1(convex=False), "rule": 1.0}, "requires a convex prior"),
        ({"rule": hb.LeastSquares(), "nonnegative": True}, "LeastSquares requires no constraint"),
        ({"rule": hb.EmpiricalBayes(), "prior": hb.TGV()}, "EmpiricalBayes requires.*TGV"),
        (
            {"solver": hb.GeneralizedForwardBackward(), "likelihood": hb.Poisson()},
            "GeneralizedForwardBackward requires Gaussian noise, but likelihood is Poisson",
        ),
    ],
)
def test_unmet_requirement_is_refused_before_iterating(settings, message):
    records = []
    with pytest.raises(InputError, match=message):
        hb.reconstruct(Y.abs(), hb.Identity(), 1.0, callback=records.append, **settings)
    assert records == []


def test_sampler_refuses_prior_without_degree():
    with pytest.raises(InputError, match="Sampling requires a homogeneous prior"):
        hb.sample(Y, hb.Identity(), 1.0, ElasticNet(), 1.0)
