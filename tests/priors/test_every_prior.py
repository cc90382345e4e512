import itertools
from unittest import mock

import cvxpy as cp
import pytest
import torch

import torch_hbmap as hb
from tests import reference
from tests.catalogue import PRIORS, compute_relative_error, draw_normal
from torch_hbmap.core.tensors import compute_inner_product
from torch_hbmap.priors import iterative_prox

DTYPES = [torch.float64, torch.complex128]


def test_catalogue_lists_every_convex_prior_class():
    exported = {cls for cls in vars(hb).values() if isinstance(cls, type)}
    listed = {type(factory()) for factory in PRIORS.values()}
    assert {cls for cls in exported if issubclass(cls, hb.Prior) and cls.convex} - listed == {
        hb.Prior
    }


@pytest.mark.parametrize("shape", [(9,), (6, 7), (4, 5, 4)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_value_is_homogeneous_and_matches_cvxpy(prior, shape, dtype):
    x = draw_normal(2, 3, *shape, dtype=dtype)
    torch.testing.assert_close(prior.value(3.7 * x), 3.7**prior.degree * prior.value(x))
    h = reference.penalty(prior, cp.Constant(x[1].flatten().numpy()), x[:1])
    expected = cp.Problem(cp.Minimize(h)).solve(cp.CLARABEL) if h.variables() else h.value
    assert prior.value(x)[1].item() == pytest.approx(expected, rel=1e-3 if h.variables() else 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_prox_matches_cvxpy(prior, dtype):
    x, weights = draw_normal(2, 2, 6, 5, dtype=dtype), torch.tensor([0.2, 0.7])
    for actual, sample, weight in zip(prior(x, weights), x, weights.tolist(), strict=True):
        expected = reference.minimise(sample, hb.Identity(), prior, weight, x[:1])
        assert (actual - expected[0]).norm() < 3e-4 * sample.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_conjugate_prox_satisfies_moreau_identity(prior, dtype):
    prior = prior.prepare(draw_normal(2, 3, 6, 5, dtype=dtype))
    z = 2 * prior.transform(draw_normal(2, 3 + prior.auxiliary, 6, 5, dtype=dtype))
    step = torch.tensor([0.3, 4.0]).double().view(2, *[1] * (z.ndim - 1))
    torch.testing.assert_close(
        prior.conjugate_prox(z, step), hb.Prior.conjugate_prox(prior, z, step)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_are_finite_at_zero(prior, dtype):
    prior = prior.prepare(torch.zeros(1, 2, 6, 6, dtype=dtype))
    x = torch.zeros(1, 2 + prior.auxiliary, 6, 6, dtype=dtype, requires_grad=True)
    z, step = prior.transform(x), torch.tensor(0.5)
    proxes = prior.penalty_prox(z, step) + prior.conjugate_prox(z, step)
    (prior.value(x) + proxes.real.sum()).backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("name", ["l1", "l1-wavelet", "group", "squared"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 1), (1, 3)])
def test_normalising_constant_scales_as_in_proposition_3_1(name, shape):
    prior, n = PRIORS[name](), shape[0] * shape[1]
    axis = torch.linspace(-10, 10, 141 if n == 3 else 1001, dtype=torch.float64)
    values = prior.value(torch.cartesian_prod(*[axis] * n).view(-1, *shape))
    for low, high in itertools.pairwise([0.9, 1.3, 1.8]):
        ratio = torch.exp(-high * values).sum() / torch.exp(-low * values).sum()
        assert ratio.item() == pytest.approx((high / low) ** (-n / prior.degree), rel=0.01)


def test_subclass_requires_only_penalty_and_prox(solver):
    class EuclideanNorm(hb.Prior):
        degree = 1

        def penalty(self, z):
            return compute_inner_product(z, z).sqrt()

        def penalty_prox(self, z, weight):
            return z * (1 - weight / self.penalty(z).view(weight.shape)).relu()

    y = draw_normal(1, 1, 8, 8)
    x = hb.reconstruct(y, hb.Identity(), 1.0, EuclideanNorm(), 3.0, solver, tol=1e-6).x
    assert compute_relative_error(x, y * (1 - 3 / y.norm())) < 1e-5


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nuclear_prox_passes_gradcheck(shape, dtype):
    z = draw_normal(2, 1, *shape, dtype=dtype).requires_grad_()
    assert torch.autograd.gradcheck(lambda z: hb.Nuclear()(z, 1.5), z)
    repeated = (2 * torch.eye(*shape, dtype=dtype))[None, None].requires_grad_()
    assert torch.autograd.gradcheck(lambda z: hb.Nuclear()(z, 1.5), repeated)


def test_spacing_scales_finite_differences():
    z, _, x = torch.meshgrid(*[torch.arange(5.0)] * 3, indexing="ij")
    ramp = (3 * (2.5 * z) + 4 * (0.5 * x))[None, None]
    slopes = hb.FiniteDifference((2.5, 0.5, 0.5))(ramp)[0, 0, :, 0, 0, 0]
    assert slopes.tolist() == [3, 0, 4]
    assert hb.TotalVariation((2, 2, 2)).value(ramp) == hb.TotalVariation().value(ramp) / 2


def test_squared_l2_builds_its_gram_matrix_once():
    prior, x = hb.SquaredL2(hb.FiniteDifference()), draw_normal(1, 1, 6, 5)
    with mock.patch.object(prior.transform, "gram", wraps=prior.transform.gram) as gram:
        prior(x, 0.5)
    assert gram.call_count == 1


@pytest.mark.parametrize("prior_class", [hb.TotalVariation, hb.TGV])
def test_iterative_prox_warns_at_the_iteration_limit(prior_class, monkeypatch):
    monkeypatch.setattr(iterative_prox._DualAscent, "max_iter", 8)
    monkeypatch.setattr(iterative_prox._LiftedPrimalDual, "max_iter", 8)
    x = torch.cat([torch.zeros(1, 1, 6, 5), draw_normal(1, 1, 6, 5)])
    with pytest.warns(hb.ConvergenceWarning, match=r"8 iterations for sample\(s\) \[1\]"):
        prior_class()(x, 0.5)


def test_iterative_prox_of_a_sample_is_independent_of_the_batch():
    prior, x, weights = hb.TotalVariation(), draw_normal(2, 1, 6, 5), torch.tensor([0.05, 0.7])
    torch.testing.assert_close(prior(x, weights)[:1], prior(x[:1], weights[:1]))
