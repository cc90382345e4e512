"""Every code path runs on the device of its input."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, compute_relative_error, simulate_measurement
from tests.model_cases import CASES, create_case
from tests.mri_scans import create_anatomy, create_birdcage_maps, create_spokes

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
RULES = [
    *(hb.AutoLambda, hb.HierarchicalLambda, hb.SUGAR, hb.GCV, hb.Discrepancy),
    *(hb.EmpiricalBayes, hb.LeastSquares),
]
# Each takes a photograph on the device.
KERNEL_FUNCTIONS = {
    "estimated": lambda y: hb.estimate_kernel(y, 7),
    "computed": lambda y: hb.compute_psf((3, 9, 9), 0.1, y.new_tensor([0.5, 0.6]), 1.2, pinhole=1),
    "measured": lambda y: hb.prepare_psf(
        10 + hb.compute_psf((21, 21), 0.1, y.new_tensor(0.5), 1.2), 1, 1.5
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_solve_allocates_nothing_on_default_device(name):
    model, A, y = create_case(**CASES[name])
    with torch.device("meta"):
        x = model(y, A, 5.0).x
    assert torch.equal(x, model(y, A, 5.0).x)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("operator", ["identity", "blur-circular"])
def test_rule_allocates_nothing_on_default_device(photo, rule, operator):
    A, model = MEASUREMENTS[operator]((64, 64)), hb.Reconstructor(rule=rule(), tol=1e-2)
    y, sigma = simulate_measurement(photo, A, 10), 10.0 if rule is hb.EmpiricalBayes else None
    with torch.device("meta"):
        x = model(y, A, sigma).x
    assert torch.equal(x, model(y, A, sigma).x)


@pytest.mark.parametrize("name", KERNEL_FUNCTIONS)
def test_kernel_allocates_nothing_on_default_device(photo, name):
    with torch.device("meta"):
        kernel = KERNEL_FUNCTIONS[name](photo)
    assert torch.equal(kernel, KERNEL_FUNCTIONS[name](photo))


@needs_cuda
@pytest.mark.parametrize("name", KERNEL_FUNCTIONS)
def test_cuda_kernel_matches_cpu(photo, name):
    kernel = KERNEL_FUNCTIONS[name](photo.cuda())
    assert kernel.is_cuda
    assert compute_relative_error(kernel.cpu(), KERNEL_FUNCTIONS[name](photo)) < 1e-2


@needs_cuda
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_solution_matches_cpu(name, compile):
    model, A, y = create_case(**CASES[name], tol=0, max_iter=30)
    expected = model(y, A, 5.0).x
    model, A, y = create_case(**CASES[name], tol=0, max_iter=30, compile=compile)
    x = model.cuda()(y.cuda(), A.cuda(), 5.0).x
    model.cpu()
    assert x.is_cuda
    assert compute_relative_error(x.cpu(), expected) < 1e-6


@needs_cuda
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_runs_on_cuda(photo, rule):
    A, model = MEASUREMENTS["blur-circular"]((64, 64)), hb.Reconstructor(rule=rule())
    y = simulate_measurement(photo, A, 10)
    expected = model(y, A).x
    assert compute_relative_error(model(y.cuda(), A.cuda()).x.cpu(), expected) < 2e-2


@needs_cuda
@pytest.mark.parametrize("operator", ["radon", "fan-beam", "cone-beam"])
def test_cuda_calibration_and_geometry_gradient_match_cpu(operator):
    results = []
    for device in ("cpu", "cuda"):
        _, A, y = create_case(operator)
        A.angles = torch.nn.Parameter(torch.tensor(A.angles, dtype=y.dtype) + 0.37)
        calibrated = hb.calibrate_scan(y := y.to(device), A.to(device))
        loss = calibrated(calibrated.adjoint(y)).square().sum()
        results += torch.autograd.grad(loss, A.angles)
    assert compute_relative_error(results[1].cpu(), results[0]) < 1e-6


@needs_cuda
@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_cuda_gradient_matches_cpu(gradient):
    model, A, y = create_case("sensing", gradient=gradient)
    gradients = []
    for device in ("cpu", "cuda"):
        data = y.to(device).requires_grad_()
        gradients += torch.autograd.grad(model(data, A.to(device), 5.0).x.square().sum(), data)
    assert compute_relative_error(gradients[1].cpu(), gradients[0]) < 1e-2


def simulate_coil_scan(encoding):
    """Return three coils of unequal noise."""
    images = create_birdcage_maps(3, 24, 24) * create_anatomy(size=24)
    return simulate_measurement(
        images[None], encoding, torch.tensor([0.02, 0.05, 0.1])[:, None, None]
    )


def reconstruct_coil_scan(y, *geometry):
    operator = (hb.NonCartesianMRI if geometry else hb.MRI).from_kspace(y, *geometry)
    return hb.reconstruct(*operator.whiten_noise(y, False), 1.0, rule=0.02, tol=0, max_iter=20).x


def test_coil_calibration_allocates_nothing_on_default_device():
    geometry = create_spokes(14, 24), (24, 24)
    y = simulate_coil_scan(hb.NonCartesianMRI(*geometry))
    with torch.device("meta"):
        x = reconstruct_coil_scan(y, *geometry)
    assert torch.equal(x, reconstruct_coil_scan(y, *geometry))


@needs_cuda
@pytest.mark.parametrize("geometry", [(), (create_spokes(14, 24), (24, 24))])
def test_cuda_coil_calibration_matches_cpu(geometry):
    y = simulate_coil_scan(
        hb.NonCartesianMRI(*geometry) if geometry else hb.MRI(torch.ones(24, 24))
    )
    x = reconstruct_coil_scan(y.cuda(), *geometry)
    assert x.is_cuda
    assert compute_relative_error(x.cpu(), reconstruct_coil_scan(y, *geometry)) < 1e-2
