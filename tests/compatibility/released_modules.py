"""A constructor for each module class of release 0.1.0, written against that release's API.

Each takes a seed. Different seeds give different `state_dict` values of the same shapes, so a
module reproduces another seed's output only if `load_state_dict` has restored them.
"""

import torch

import torch_hbmap as hb

SHAPE = (12, 12)


def draw_tensor(seed, *shape, dtype=torch.float32):
    return torch.rand(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def draw_mask(seed, *shape):
    return draw_tensor(seed, *shape) > 0.4


def perturb_parameters(module, seed):
    for parameter in module.requires_grad_(False).parameters():
        parameter += 0.1 * draw_tensor(seed, parameter.numel()).view(parameter.shape)
    return module


OPERATORS = {
    "Identity": lambda seed: hb.Identity(),
    "Matrix": lambda seed: hb.Matrix(draw_tensor(seed, 5, 144), SHAPE),
    "Matrix-complex": lambda seed: hb.Matrix(draw_tensor(seed, 3, 144, dtype=torch.cfloat), SHAPE),
    "FunctionOperator": lambda seed: hb.FunctionOperator(lambda x: x + x.roll(1, -1), SHAPE),
    "CompressiveSensing": lambda seed: hb.CompressiveSensing(SHAPE, seed=seed),
    "BlockSensing": lambda seed: hb.BlockSensing(draw_tensor(seed, 9, 16), SHAPE),
    "Blur": lambda seed: hb.Blur(draw_tensor(seed, 3, 4)),
    "Blur-circular": lambda seed: hb.Blur(draw_tensor(seed, 3, 4), "circular"),
    "Blur-reflect": lambda seed: hb.Blur(draw_tensor(seed, 3, 4), "reflect", normalize=False),
    "Inpainting": lambda seed: hb.Inpainting(draw_mask(seed, *SHAPE)),
    "Downsample": lambda seed: hb.Downsample(2, shape=SHAPE),
    "Downsample-kernel": lambda seed: hb.Downsample(2, draw_tensor(seed, 3, 3), shape=SHAPE),
    "MRI": lambda seed: hb.MRI(draw_mask(seed, *SHAPE)),
    "MRI-maps": lambda seed: hb.MRI(
        draw_mask(seed, *SHAPE), draw_tensor(seed, 3, *SHAPE, dtype=torch.cfloat)
    ),
    "Radon": lambda seed: hb.Radon(12, 180 * draw_tensor(0, 5), 5.3),
    "Inpainting@Blur": lambda seed: (
        hb.Inpainting(draw_mask(seed, *SHAPE)) @ hb.Blur(draw_tensor(seed, 3, 3), "circular")
    ),
    "FiniteDifference": lambda seed: hb.FiniteDifference((2.0, 1.0)),
    "Wavelet": lambda seed: hb.Wavelet("db2", 2),
    "DirectionalWavelet": lambda seed: hb.DirectionalWavelet(),
    "UndecimatedWavelet": lambda seed: hb.UndecimatedWavelet(),
    "LocalDCT": lambda seed: hb.LocalDCT(2),
    "FilterBank": lambda seed: perturb_parameters(hb.FilterBank(4, 3), seed),
}

MODELS = {
    "hyperprior": lambda seed: perturb_parameters(
        hb.Reconstructor(rule=hb.HierarchicalLambda(learn=True)), seed
    ),
    "hyperprior-tensors": lambda seed: hb.Reconstructor(
        rule=hb.HierarchicalLambda(1 + draw_tensor(0, 1), 20 + draw_tensor(0, 1))
    ),
    "sum": lambda seed: perturb_parameters(
        hb.Reconstructor(hb.TGV() + 0.5 * hb.L1(hb.FilterBank(4, 3)), 5 + draw_tensor(0, 1)),
        seed,
    ),
    "weighted": lambda seed: hb.Reconstructor(
        rule=5.0, likelihood=hb.Gaussian(1 + draw_tensor(seed, *SHAPE))
    ),
    "poisson": lambda seed: hb.Reconstructor(
        rule=1.0, likelihood=hb.Poisson(0.1, 0.1 * draw_tensor(seed, *SHAPE))
    ),
}


def draw_operator_input(name):
    is_complex = name.startswith("MRI") or name.endswith("complex")
    return draw_tensor(7, 1, 1, *SHAPE, dtype=torch.cfloat if is_complex else torch.float32)


def denoise_test_image(model):
    sigma = None if isinstance(model.likelihood, hb.Poisson) else 0.1
    return model(0.5 + draw_tensor(7, 1, 1, *SHAPE), hb.Identity(), sigma).x
