import gc

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, compute_relative_error, simulate_measurement


@pytest.mark.parametrize("name", ["identity", "sensing", "sensing@function"])
@pytest.mark.parametrize("sigma", [2.0, 25.0])
def test_converged_means_within_the_tolerance(photo, solver, name, sigma):
    operator = MEASUREMENTS[name]((64, 64))
    y = simulate_measurement(photo, operator, sigma)
    result = hb.reconstruct(y, operator, sigma, rule=hb.HierarchicalLambda(), solver=solver)
    exact = hb.reconstruct(y, operator, sigma, rule=hb.HierarchicalLambda(), tol=0, max_iter=2000)
    assert result.converged.all()
    assert compute_relative_error(result.x, exact.x) < 1.5e-3
    assert result.lam.item() == pytest.approx(exact.lam.item(), rel=0.015)


def test_an_offset_does_not_loosen_the_tolerance(photo):
    y = simulate_measurement(photo.double(), hb.Identity(), 25)
    reference, shifted = (hb.reconstruct(y + c, hb.Identity(), 25.0, rule=0.03).x for c in (0, 3e4))
    assert compute_relative_error(shifted - 3e4, reference) < 2e-3


def test_a_poor_start_does_not_stop_early(photo, solver):
    operator = hb.CompressiveSensing((64, 64), 0.25)
    y, model = simulate_measurement(photo, operator, 5), hb.Reconstructor(rule=0.1, solver=solver)
    from_zero = model(y, operator, 5.0, x0=torch.zeros_like(photo))
    assert compute_relative_error(from_zero.x, model(y, operator, 5.0).x) < 2e-3


@pytest.mark.parametrize("name", ["sensing", "function"])
def test_stopping_is_independent_of_batch(photo, solver, name):
    operator, sigma = MEASUREMENTS[name]((64, 64)), torch.tensor([60.0, 1.0, 10.0])
    y = torch.cat([simulate_measurement(photo, operator, s) for s in sigma])
    model = hb.Reconstructor(rule=hb.HierarchicalLambda(), solver=solver)
    batched = model(y, operator, sigma)
    assert len(batched.iterations.unique()) > 1
    for i in range(3):
        single = model(y[i : i + 1], operator, sigma[i])
        assert batched.iterations[i] == single.iterations
        assert compute_relative_error(batched.x[i], single.x[0]) < 1e-5
        assert batched.history.lam[-1, i] == batched.lam[i]


def test_finished_samples_are_removed_from_batch(photo):
    y, sizes = simulate_measurement(photo, hb.Identity(), 25).expand(2, -1, -1, -1), []
    lam = torch.tensor([1.0, 100.0])
    hb.reconstruct(
        y, hb.Identity(), 1.0, rule=lam, callback=lambda progress: sizes.append(len(progress.x))
    )
    assert (sizes[0], sizes[-1]) == (2, 1)


def test_iteration_limit_is_reported(photo, solver):
    with pytest.warns(hb.ConvergenceWarning, match="Raise max_iter"):
        result = hb.reconstruct(photo, hb.Identity(), 25.0, rule=0.1, solver=solver, max_iter=7)
    assert result.status == (hb.Status.MAX_ITER,)
    assert not result.converged.any()


def test_zero_tolerance_runs_exactly_max_iter(photo):
    result = hb.reconstruct(photo, hb.Identity(), 1.0, rule=1.0, tol=0, max_iter=123)
    assert result.iterations.tolist() == [123]


def test_memory_does_not_grow_with_the_iterations(photo):
    images = {}

    def count_tensors(progress):
        if progress.iteration in (100, 5000):
            tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
            images[progress.iteration] = sum(item.numel() >= progress.x.numel() for item in tensors)

    y, rule = photo[..., :16, :16], hb.HierarchicalLambda()
    result = hb.reconstruct(
        y, hb.Identity(), 9.0, rule=rule, tol=0, max_iter=5000, callback=count_tensors
    )
    assert images[5000] <= images[100]
    assert len(result.history.lam) < 50


@pytest.mark.parametrize(
    "prior", [hb.L1(hb.Wavelet()), hb.Nuclear(), hb.SquaredL2(hb.FiniteDifference())]
)
def test_denoising_with_an_exact_prox_needs_no_iteration(photo, prior):
    y = simulate_measurement(photo, hb.Identity(), 20)
    result = hb.reconstruct(y, hb.Identity(), 1.0, prior, 9.0)
    iterated = hb.reconstruct(y, hb.Identity(), 1.0, prior, 9.0, hb.GeneralizedForwardBackward())
    assert result.converged.all()
    assert result.iterations <= 2
    assert compute_relative_error(result.x, iterated.x) < 2e-3


@pytest.mark.parametrize("weight", [1e2, 1e6])
def test_a_flat_solution_converges_in_single_precision(weight):
    y = simulate_measurement(torch.full((1, 1, 32, 32), 200.0), hb.Identity(), 20)
    result = hb.reconstruct(y, hb.Identity(), 1.0, rule=weight, max_iter=1000)
    assert compute_relative_error(result.x, y.mean().expand_as(y)) < 1e-3


def test_divergence_is_reported(photo):
    with pytest.warns(hb.ConvergenceWarning, match="diverged"):
        result = hb.reconstruct(photo, hb.Identity(), 1e30, rule=1.0)
    assert result.status == (hb.Status.DIVERGED,)
