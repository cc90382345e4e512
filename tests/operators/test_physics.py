"""deepinv physics as operators, against the dense matrix of each."""

import pytest
import torch
from deepinv import physics as dinv

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, create_mask, create_phantom, draw_normal

SIZE = 8
SHAPE = (1, SIZE, SIZE)
KERNEL = draw_normal(1, 1, 3, 3).abs().float() / 7
MASK = create_mask((SIZE, SIZE)).float()


def create_identity(sigma):
    return dinv.LinearPhysics(A_adjoint=lambda y: y, noise_model=dinv.GaussianNoise(sigma))


def create_sensing(**options):
    return dinv.CompressedSensing(40, SHAPE, rng=torch.Generator().manual_seed(0), **options)


# Each entry has the channel count of x and a factory.
PHYSICS = {
    "sensing": (1, create_sensing),
    "sensing-channelwise": (1, lambda: create_sensing(channelwise=True)),
    "single-pixel": (1, lambda: dinv.SinglePixelCamera(32, SHAPE)),
    "blur-valid": (1, lambda: dinv.Blur(KERNEL)),
    "blur-fft": (1, lambda: dinv.BlurFFT(SHAPE, KERNEL)),
    "downsampling": (1, lambda: dinv.Downsampling(SHAPE, "bilinear")),
    "upsampling": (1, lambda: dinv.Upsampling((1, 2 * SIZE, 2 * SIZE), "bilinear")),
    "fan-beam": (1, lambda: dinv.Tomography(6, SIZE, fan_beam=True, normalize=False)),
    "tomography": (1, lambda: dinv.Tomography(6, SIZE, normalize=False)),
    "demosaicing": (3, lambda: dinv.Demosaicing((3, SIZE, SIZE))),
    "decolorize": (3, dinv.Decolorize),
    "mri": (2, lambda: dinv.MRI(MASK)),
    "mri-coils": (
        2,
        lambda: dinv.MultiCoilMRI(MASK, draw_normal(1, 3, SIZE, SIZE, dtype=torch.complex64)),
    ),
    "composed": (1, lambda: dinv.compose(dinv.Blur(KERNEL, "circular"), create_sensing())),
    "stacked": (1, lambda: dinv.stack(dinv.Blur(KERNEL), create_sensing())),
    "pansharpen": (3, lambda: dinv.Pansharpen((3, SIZE, SIZE), factor=2)),
}


def flatten_measurement(y):
    return torch.cat([part.flatten(1) for part in ([y] if torch.is_tensor(y) else y)], 1)


@pytest.mark.parametrize("name", PHYSICS)
def test_tikhonov_solution_matches_dense_matrix(name):
    channel_count, create_physics = PHYSICS[name]
    physics, truth = create_physics(), draw_normal(2, channel_count, SIZE, SIZE).float()
    identity = torch.eye(truth[0].numel())
    basis = identity.view(-1, 1, *truth.shape[1:])
    matrix = torch.cat([flatten_measurement(physics.A(x)) for x in basis]).T
    y = physics.A(truth)
    expected = torch.linalg.solve(matrix.T @ matrix + identity, matrix.T @ flatten_measurement(y).T)
    actual = hb.reconstruct(y, physics, 1.0, hb.SquaredL2(), 0.5).x
    assert compute_relative_error(actual.flatten(1), expected.T) < 5e-3


@pytest.mark.parametrize("name", ["sensing", "stacked"])
def test_default_rule_accepts_any_measurement_layout(name):
    physics, truth = PHYSICS[name][1](), create_phantom(SIZE, SIZE).float()
    assert (
        compute_relative_error(hb.reconstruct(physics.A(truth), physics, tol=1e-2).x, truth) < 0.1
    )


def test_stack_of_complex_measurements_matches_normal_equations():
    physics = dinv.stack(create_sensing(dtype=torch.complex64), dinv.Denoising())
    y = physics.A(draw_normal(2, *SHAPE, dtype=torch.complex64))
    x = hb.reconstruct(y, physics, 1.0, hb.SquaredL2(), 0.5).x
    assert compute_relative_error(physics.A_adjoint(y - physics.A(x)), x) < 5e-3


def test_layer_converts_complex_sigma():
    y = create_phantom(SIZE, SIZE).float() + 10 * draw_normal(1, *SHAPE, dtype=torch.complex64)
    model = hb.Reconstructor(hb.SquaredL2(), 0.01)
    torch.testing.assert_close(model.as_layer()(y, create_identity(10.0)), y / 2)


def test_layer_weights_stacked_measurements_by_precision():
    y = [draw_normal(2, *SHAPE, seed=seed).float() for seed in (0, 1)]
    physics = dinv.stack(create_identity(1.0), create_identity(2.0))
    actual = hb.Reconstructor(hb.SquaredL2(), 0.5).as_layer()(y, physics)
    assert compute_relative_error(actual, (y[0] + y[1] / 4) / (1 + 1 / 4 + 1)) < 5e-3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (torch.ones(1, 39), r"y has shape \(1, 1, 39\)"),
        ([torch.ones(1, 40), torch.ones(2, 40)], "same batch size"),
    ],
)
def test_invalid_measurement_is_rejected(y, message):
    with pytest.raises(ValueError, match=message):
        hb.reconstruct(y, create_sensing(), 1.0)
