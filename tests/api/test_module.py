"""A reconstructor behaves like any other PyTorch layer, also inside deepinv."""

import copy
import pickle

import deepinv
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_psnr, compute_relative_error, simulate_measurement


def make_layer():
    prior, rule = hb.GroupL2(hb.FilterBank(4, 3)), hb.HierarchicalLambda(learn=True)
    model = hb.Reconstructor(prior, rule, tol=0, max_iter=30)
    return model.as_layer(hb.CompressiveSensing((16, 16)), 5.0)


@pytest.fixture
def y(photo):
    return simulate_measurement(photo[..., ::4, ::4], hb.CompressiveSensing((16, 16)), 5)


def test_copy_pickle_and_cast_preserve_output(y):
    layer, restored = make_layer(), make_layer()
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    before = layer(y)
    before.square().sum().backward()
    optimizer.step()
    expected = layer(y)
    assert compute_relative_error(expected, before) > 1e-3
    restored.load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), restored):
        assert torch.equal(other(y), expected)
    assert compute_relative_error(layer.to(torch.float64)(y.double()), expected) < 1e-4


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_grad_records_no_graph(y, context):
    with context():
        x = make_layer()(y)
    assert not x.requires_grad
    assert compute_relative_error(x, make_layer()(y)) < 1e-5


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_autocast_does_not_change_output(y, gradient):
    layer, outputs = make_layer(), []
    layer.model.gradient = gradient
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            x = layer(y)
        outputs.append((x, *torch.autograd.grad(x.square().sum(), list(layer.parameters()))))
    torch.testing.assert_close(*outputs)
    with torch.autocast("cpu"):
        assert compute_relative_error(layer(y.bfloat16()), x) < 0.02


def test_learned_hyperprior_transfers_to_other_sizes_and_units(photo):
    rule = hb.HierarchicalLambda(learn=True).requires_grad_(False)
    rule.log_alpha += 2
    rule.log_beta -= 0.5
    y = simulate_measurement(photo, hb.Identity(), 20)
    tiled = torch.cat([y, y.flip(-1)], -1) / 255
    small, large = (
        hb.reconstruct(data, hb.Identity(), sigma, rule=rule)
        for data, sigma in ((y, 20.0), (tiled, 20 / 255))
    )
    assert compute_relative_error(255 * large.x[..., :64], small.x) < 3e-3


@pytest.mark.parametrize("name", ["Inpainting", "BlurFFT", "Blur"])
def test_a_deepinv_physics_is_an_operator(photo, name):
    truth, kernel = photo[..., ::2, ::2], torch.rand(1, 1, 3, 3, generator=torch.Generator())
    arguments = {
        "Inpainting": {"img_size": (1, 32, 32), "mask": 0.6, "rng": torch.Generator()},
        "BlurFFT": {"img_size": (1, 32, 32), "filter": kernel},
        "Blur": {"filter": kernel, "padding": "circular"},
    }
    physics = getattr(deepinv.physics, name)(**arguments[name])
    y, model = physics.A(truth), hb.Reconstructor(rule=0.1)
    reference = hb.FunctionOperator(physics.A, (32, 32))
    assert compute_relative_error(model(y, physics, 5.0).x, model(y, reference, 5.0).x) < 3e-3


def test_deepinv_trains_and_tests_a_layer(photo):
    crops = (photo[0, 0] / 255).unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
    loader = torch.utils.data.DataLoader(deepinv.datasets.TensorDataset(x=crops), batch_size=2)
    physics = deepinv.physics.Denoising(deepinv.physics.GaussianNoise(0.1))
    rule = hb.HierarchicalLambda(learn=True)
    layer = hb.Reconstructor(rule=rule, tol=0.02).as_layer()
    settings = {"physics": physics, "online_measurements": True, "device": "cpu", "verbose": False}
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    deepinv.Trainer(
        layer, optimizer=optimizer, train_dataloader=loader, epochs=2, save_path=None, **settings
    ).train()
    assert rule.log_beta != 0
    assert (
        deepinv.test(layer, loader, **settings)["PSNR"] > compute_psnr(physics(crops), crops, 1) + 2
    )
