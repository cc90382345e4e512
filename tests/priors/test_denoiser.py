"""Plug-and-play against closed forms, a network that is trained here, and deepinv's BM3D."""

import pytest
import torch
from torch import nn

import torch_hbmap as hb
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    MEASUREMENTS,
    build_dense_matrix,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)

SHAPE = (9, 8)
UNIT_RANGE = (0.0, 1.0)


class ShrinkageDenoiser(nn.Module):
    """The prox of σ²·h, for h(x) = precision·‖x‖²/2."""

    def __init__(self, precision=0.1):
        super().__init__()
        self.precision = nn.Parameter(torch.tensor(precision, dtype=torch.float64))

    def forward(self, x, sigma):
        return x / (1 + self.precision * sigma**2)


class SmallNetwork(nn.Module):
    """Learned filters, each with a shrinkage whose threshold is proportional to σ."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(0.1 * draw_normal(12, 1, 3, 3, dtype=torch.float32))
        self.log_gains = nn.Parameter(torch.zeros(12, 1, 1))

    def forward(self, x, sigma):
        filters = self.filters - self.filters.mean((2, 3), keepdim=True)
        threshold = sigma.view(-1, 1, 1, 1) * self.log_gains.exp()
        responses = nn.functional.conv2d(nn.functional.pad(x, (2, 2, 2, 2), "reflect"), filters)
        noise = threshold * (responses / threshold).tanh()
        return x - nn.functional.conv_transpose2d(noise, filters, padding=2)


@pytest.fixture(scope="module")
def network():
    image = hb.io.read("skimage:coins")[:, ::2, ::2] / 255
    crops = image.unfold(1, 16, 16).unfold(2, 16, 16).reshape(-1, 1, 16, 16)
    model, sigma = SmallNetwork(), torch.linspace(0.02, 0.2, 12)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(150):
        truth = crops[step % 9 :: 9]
        noise = draw_normal(*truth.shape, dtype=torch.float32, seed=step)
        errors = model(truth + sigma.view(-1, 1, 1, 1) * noise, sigma) - truth
        optimizer.zero_grad()
        errors.square().mean((1, 2, 3)).log().mean().backward()
        optimizer.step()
    return model.requires_grad_(False)


def solve_with_shrinkage(y, operator, module=None, **settings):
    prior = hb.Denoiser(module or ShrinkageDenoiser().requires_grad_(False), UNIT_RANGE)
    return hb.reconstruct(y, operator, 2.0, prior, 0.5, tol=1e-6, max_iter=1000, **settings)


@pytest.mark.parametrize("name", ["identity", "blur", "inpainting", "matrix", "mri-coils"])
def test_exact_prox_gives_the_minimiser(name):
    operator, truth = (
        FIXED_SHAPE_CASES[name]()
        if name in FIXED_SHAPE_CASES
        else (MEASUREMENTS[name](SHAPE), create_phantom(*SHAPE))
    )
    y, matrix = simulate_measurement(truth, operator, 10), build_dense_matrix(operator, truth)
    normal = matrix.mH @ matrix + 0.5 * 2.0**2 * 0.1 * torch.eye(truth.numel())
    expected = torch.linalg.solve(normal, matrix.mH @ y.flatten()).view_as(truth)
    result = solve_with_shrinkage(y, operator)
    assert result.converged.all()
    assert compute_relative_error(result.x, expected) < 1e-3


def test_poisson_solution_is_stationary():
    counts = create_phantom(*SHAPE).round() + 3 * draw_normal(1, 1, *SHAPE).round()
    x = solve_with_shrinkage(counts, hb.Identity(), likelihood=hb.Poisson()).x
    torch.testing.assert_close(counts / x - 1, 0.5 * 0.1 * x, rtol=1e-3, atol=0)


def test_constraint_is_satisfied():
    y = 10 * draw_normal(1, 1, *SHAPE)
    x = solve_with_shrinkage(y, hb.Identity(), nonnegative=True).x
    torch.testing.assert_close(x, y.relu() / 1.2)


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
@pytest.mark.parametrize("name", ["identity", "blur-circular", "matrix"])
def test_gradients_match_the_closed_form(name, gradient):
    operator, truth = MEASUREMENTS[name](SHAPE), create_phantom(*SHAPE)
    y, module = simulate_measurement(truth, operator, 10).requires_grad_(), ShrinkageDenoiser()
    matrix, direction = build_dense_matrix(operator, truth), draw_normal(truth.numel(), seed=5)
    normal = matrix.T @ matrix + 2 * module.precision * torch.eye(truth.numel())
    solutions = (
        solve_with_shrinkage(y, operator, module, gradient=gradient).x.flatten(),
        torch.linalg.solve(normal, matrix.T @ y.flatten()),
    )
    actual, expected = (torch.autograd.grad(x, (y, module.precision), direction) for x in solutions)
    assert max(map(compute_relative_error, actual, expected)) < 0.02


@pytest.mark.parametrize(
    ("name", "sigma", "sigma_factor"),
    [("identity", 20, 1), ("identity", 20, 0.5), ("blur-circular", 5, 1), ("inpainting", 10, 1)],
)
def test_default_rule_is_near_the_oracle(network, photo, name, sigma, sigma_factor):
    operator, prior = (
        MEASUREMENTS[name]((64, 64)),
        hb.Denoiser(lambda x, level: network(x, sigma_factor * level)),
    )
    y = simulate_measurement(photo, operator, sigma)
    default, oracle = (
        hb.reconstruct(y, operator, None, prior, rule) for rule in (None, hb.Oracle(photo))
    )
    assert default.converged.all()
    assert compute_psnr(default.x, photo) > compute_psnr(oracle.x, photo) - 0.2


def test_result_is_independent_of_units_and_batch_and_repeats_at_its_lambda(network, photo):
    operator, prior = MEASUREMENTS["blur-circular"]((24, 24)), hb.Denoiser(network)
    y = simulate_measurement(photo[..., 20:44, 20:44].double(), operator, 5)
    single = hb.reconstruct(y, operator, prior=prior)
    batch = hb.reconstruct(torch.cat([1e-6 * y, 1e4 * y]), operator, prior=prior)
    repeated = hb.reconstruct(y, operator, single.sigma, prior, single.lam)
    for x in (batch.x[:1] / 1e-6, batch.x[1:] / 1e4, repeated.x):
        assert compute_relative_error(x, single.x) < 1e-3


def test_lambda_multiplies_the_variance_in_denoising(network, photo):
    y = simulate_measurement(photo, hb.Identity(), 20)
    prior = hb.Denoiser(network, (0, 255))
    result = hb.reconstruct(y, hb.Identity(), 20.0, prior, 2.25)
    assert result.prior_scale.item() == pytest.approx(30)
    for x in (result.x, prior(y, 30.0**2)):
        assert compute_relative_error(x, 255 * network(y / 255, torch.tensor(30 / 255))) < 1e-5


def test_complex_denoising_commutes_with_a_global_phase(network):
    y, prior = 100 + 20 * draw_normal(1, 1, 12, 12, dtype=torch.complex64), hb.Denoiser(network)
    assert (
        compute_relative_error(prior((0.6 + 0.8j) * y, 400.0), (0.6 + 0.8j) * prior(y, 400.0))
        < 1e-5
    )


@pytest.mark.parametrize("name", ["identity", "inpainting"])
@pytest.mark.parametrize(("level", "sigma"), [(0.0, None), (7.0, None), (7.0, 0.0)])
def test_constant_image_is_recovered(network, name, level, sigma):
    truth, operator = torch.full((1, 1, 12, 12), level), MEASUREMENTS[name]((12, 12))
    result = hb.reconstruct(operator(truth), operator, sigma, hb.Denoiser(network))
    torch.testing.assert_close(result.x, truth, rtol=0, atol=1e-3)


def test_deepinv_bm3d_outperforms_total_variation():
    module = pytest.importorskip("deepinv").models.BM3D(use_legacy=False, search_radius=6)
    truth = hb.io.read("skimage:brick")[None, :, :40, :40]
    y = simulate_measurement(truth, hb.Identity(), 20)
    tv, bm3d = (hb.reconstruct(y, hb.Identity(), prior=p).x for p in (None, hb.Denoiser(module)))
    assert compute_psnr(bm3d, truth) > compute_psnr(tv, truth) + 1

    operator = MEASUREMENTS["inpainting"]((40, 40))
    tv = hb.reconstruct(operator(y), operator)
    bm3d = hb.reconstruct(operator(y), operator, 20.0, hb.Denoiser(module), 1.0, max_iter=100)
    assert bm3d.converged.all()
    assert compute_psnr(bm3d.x, truth) > compute_psnr(tv.x, truth) + 1


def test_divergent_module_is_reported():
    operator, prior = MEASUREMENTS["inpainting"](SHAPE), hb.Denoiser(lambda x, sigma: x + 1)
    with pytest.warns(hb.ConvergenceWarning, match="max_iter"):
        hb.reconstruct(create_phantom(*SHAPE), operator, 1.0, prior, 1.0, max_iter=100)


def test_default_rule_has_no_gradient():
    result = hb.reconstruct(create_phantom(*SHAPE), hb.Identity(), 1.0, hb.Denoiser(SmallNetwork()))
    with pytest.raises(RuntimeError, match="AutoLambda chooses λ by a search"):
        result.x.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *(
            (
                lambda y, prior, rule=rule: hb.reconstruct(y, hb.Identity(), 1.0, prior, rule()),
                "for Denoiser",
            )
            for rule in (hb.HierarchicalLambda, hb.EmpiricalBayes, hb.SUGAR, hb.GCV, hb.Discrepancy)
        ),
        *(
            (
                lambda y, prior, solver=solver: hb.reconstruct(
                    y, hb.Identity(), 1.0, prior, 1.0, solver()
                ),
                "requires .*Denoiser",
            )
            for solver in (hb.GeneralizedForwardBackward, hb.QuasiNewton)
        ),
        (lambda y, prior: hb.sample(y, hb.Identity(), 1.0, prior), "Sampling .* for Denoiser"),
        (lambda y, prior: hb.reconstruct(y, hb.Identity(), 1.0, prior + hb.L1(), 1.0), "Denoiser"),
        (lambda y, prior: hb.Denoiser(lambda x, sigma: x[0])(y), r"module returned \(1, 9, 8\)"),
        (lambda y, prior: hb.Denoiser(lambda x, sigma: x.detach())(y.requires_grad_()), "has none"),
        (lambda y, prior: hb.Denoiser(SmallNetwork), "expected an instance"),
        (lambda y, prior: hb.Denoiser(prior.module, (1, 0)), r"value_range is \(1, 0\)"),
    ],
)
def test_unsupported_use_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(create_phantom(*SHAPE), hb.Denoiser(ShrinkageDenoiser()))
