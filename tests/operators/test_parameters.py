"""Every tensor that an operator takes may be a parameter."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_hbmap as hb
from tests.catalogue import (
    compute_relative_error,
    create_coil_maps,
    create_kernel,
    create_mask,
    create_phantom,
    create_trajectory,
    draw_normal,
    simulate_measurement,
)

SHAPE = (6, 6)
WEIGHTS = 0.3 + draw_normal(*SHAPE, seed=3).abs()
COMPLEX_MATRIX = draw_normal(7, 9, dtype=torch.complex128)
# Each entry has a factory and the tensor that it takes.
CASES = {
    "blur": (hb.Blur, create_kernel(SHAPE, (3, 2))),
    "downsample": (lambda taps: hb.Downsample(2, taps), create_kernel(SHAPE)),
    "inpainting": (hb.Inpainting, WEIGHTS),
    "mri-mask": (hb.MRI, WEIGHTS),
    "mri-maps": (lambda maps: hb.MRI(create_mask(SHAPE), maps), create_coil_maps(SHAPE)),
    "mri-real-maps": (lambda maps: hb.MRI(create_mask(SHAPE), maps), create_coil_maps(SHAPE).abs()),
    "mri-trajectory": (
        lambda trajectory: hb.NonCartesianMRI(trajectory, SHAPE, create_coil_maps(SHAPE)),
        create_trajectory(SHAPE),
    ),
    "mri-non-cartesian-maps": (
        lambda maps: hb.NonCartesianMRI(create_trajectory(SHAPE), SHAPE, maps),
        create_coil_maps(SHAPE),
    ),
    "matrix": (lambda rows: hb.Matrix(rows, SHAPE), draw_normal(20, 36) / 6),
    "matrix-complex": (lambda rows: hb.Matrix(rows, SHAPE), COMPLEX_MATRIX.repeat(1, 4) / 6),
    "blocks-complex": (lambda rows: hb.BlockSensing(rows, SHAPE), COMPLEX_MATRIX / 3),
    "radon-angles": (lambda angles: hb.Radon(6, angles, 2.83), 70 * draw_normal(4)),
    "radon-center": (lambda center: hb.Radon(6, [11, 67, 133], center), WEIGHTS[0, 0] + 2),
    "fan-beam-angles": (lambda angles: hb.FanBeam(6, angles, 9, 3), 70 * draw_normal(4)),
}
pytestmark = pytest.mark.parametrize(("create_operator", "values"), CASES.values(), ids=CASES)


def test_parameter_gradient_matches_finite_difference(create_operator, values):
    parameter, truth = nn.Parameter(values.clone()), create_phantom(*SHAPE) / 100
    operator, y = (
        create_operator(parameter),
        simulate_measurement(truth, create_operator(values), 0.1),
    )
    assert [id(registered) for registered in operator.parameters()] == [id(parameter)]

    def compute_loss():
        x = hb.reconstruct(y, operator, 1.0, hb.SquaredL2(), 0.5, tol=1e-9).x
        return (x - truth).abs().square().sum()

    compute_loss().backward()
    step = 1e-4 * parameter.grad / parameter.grad.norm()
    with torch.no_grad():
        parameter += step
        upper = compute_loss()
        parameter -= 2 * step
        slope = (upper - compute_loss()) / 2e-4
    assert compute_relative_error(parameter.grad.norm(), slope) < 1e-2


def test_parameter_survives_casting_and_copying(create_operator, values):
    parameter, x = nn.Parameter(values.clone()), create_phantom(*SHAPE)
    operator, expected = create_operator(parameter), create_operator(values)(x)
    assert next(operator.float().to(torch.float64).parameters()) is parameter
    assert parameter.dtype == values.dtype
    restored = create_operator(nn.Parameter(values + 0.25))
    restored.load_state_dict(operator.state_dict())
    for other in (
        operator,
        restored,
        copy.deepcopy(operator),
        pickle.loads(pickle.dumps(operator)),
    ):
        assert compute_relative_error(other(x), expected) < 1e-5


def test_state_dict_has_the_layout_of_a_constant(create_operator, values):
    state = create_operator(nn.Parameter(values.clone())).state_dict()
    for key, expected in create_operator(values).state_dict().items():
        assert not expected.is_complex()
        assert torch.equal(state[key], expected)
