"""Train the noise network on simulated degradations.

python scripts/train_noise_network.py --config configs/noise/train.yaml
"""

import math
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from degradations import Sampler, blur_image, degrade_measurement, select_training_kinds
from jsonargparse import auto_cli
from scenes import SceneLibrary
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb
from torch_hbmap.core.results import GROUP_COUNT
from torch_hbmap.noise.features import compute_features
from torch_hbmap.noise.network import NoiseNetwork
from torch_hbmap.noise.planes import (
    PlaneLayout,
    compute_band_energies,
    compute_channel_basis,
    get_cell_shape,
    mix_channels,
)

#: Each shape of an example, with its fraction of the examples and of the steps.
SHAPES = {
    (96, 96): 0.56,
    (64, 64): 0.14,
    (32, 32): 0.1,
    (16, 16): 0.04,
    (4096,): 0.08,
    (512,): 0.08,
}
# The lowest target, relative to the reference energy. Noiseless data has it.
MIN_LOG_VARIANCE = -8.0
MIN_ERROR_SCALE = 0.02
SIMULATION_BATCH_SIZE = 32
WEIGHT_DECAY = 0.05


class Examples(NamedTuple):
    cells: Tensor
    summary: Tensor
    log_spectrum: Tensor
    energy_fractions: Tensor
    has_impulse: Tensor


@cache
def create_projector(size: int) -> hb.Radon:
    return hb.Radon(size, torch.arange(size) * 180 / size)


def simulate_example(
    sampler: Sampler, scenes: SceneLibrary, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clean measurement, and y before and after impulses."""
    x = scenes.draw_image(sampler, shape, colour=sampler.draw_flag(0.12))
    sigma, denoising = sampler.draw_log_uniform(0.004, 0.3), True
    if sampler.draw_flag(0.33):
        x, denoising = blur_image(x, sampler.draw_log_uniform(0.5, 3)), sampler.draw_flag(0.4)
        sigma = sampler.draw_log_uniform(0.001, 0.2)
    elif len(shape) == 2 and sampler.draw_flag(0.06):
        x, denoising = create_projector(shape[0])(x) / shape[0], False
        x = x.roll(sampler.randrange(shape[0]), 2) if sampler.draw_flag(0.3) else x
        sigma = sampler.draw_log_uniform(0.0005, 0.05)
    sigma *= 1e-3 if sampler.draw_flag(0.025 if denoising else 0.05) else 1
    kinds = select_training_kinds(sampler, x, denoising) if sampler.draw_flag(0.85) else set()
    clean, noisy, y = degrade_measurement(sampler, x, kinds, sigma)
    if sampler.draw_flag(0.15):  # stored as integers
        noisy, y = (255 * noisy).round() / 255, (255 * y).round() / 255
    return clean, noisy, y


def create_examples(simulations: list[tuple[Tensor, Tensor, Tensor]]) -> Examples:
    """Return one example for each decorrelated channel of each simulation."""
    components = []
    for clean, noisy, y in simulations:
        layout = PlaneLayout.create(y)
        basis = compute_channel_basis(layout.split(y)).mT
        parts = (y, noisy - clean, y - noisy)
        components.append(torch.stack([mix_channels(basis, layout.split(p))[0] for p in parts]))
    y, noise, impulses = torch.cat(components, 1)
    deviation, mean = torch.std_mean(y, (1, 2, 3), keepdim=True)
    varies = deviation.flatten() > 1e-4
    y, noise, impulses = ((part / deviation)[varies] for part in (y - mean, noise, impulses))
    cells, summary, log_reference = compute_features(y)

    # An error that removes detail, as compression does, counts only up to the energy that y has.
    energies = compute_band_energies(noise[:, 0])[:, :GROUP_COUNT].mean((2, 3))
    limits = compute_band_energies((y - impulses)[:, 0])[:, :GROUP_COUNT].mean((2, 3))
    log_spectrum = energies.minimum(limits).log() - log_reference[:, None]
    cell = get_cell_shape(y.shape[2])
    noise_map = functional.avg_pool2d(noise.square(), cell).flatten(1) + 1e-14
    impulse_map = functional.max_pool2d(impulses.square(), cell).flatten(1)
    return Examples(
        cells.half(),
        summary,
        log_spectrum.clamp_min(MIN_LOG_VARIANCE),
        noise_map / noise_map.sum(1, keepdim=True),
        impulse_map > 9 * noise_map,
    )


def simulate_dataset(images: list[str], count: int, seed: int) -> dict[tuple[int, ...], Examples]:
    sampler, dataset = Sampler(seed), {}
    scenes = SceneLibrary.load(images, sampler)
    for shape, fraction in SHAPES.items():
        batches = [
            create_examples(
                [simulate_example(sampler, scenes, shape) for _ in range(SIMULATION_BATCH_SIZE)]
            )
            for _ in range(math.ceil(fraction * count / SIMULATION_BATCH_SIZE))
        ]
        dataset[shape] = Examples(*map(torch.cat, zip(*batches, strict=True)))
    return dataset


def compute_losses(network: NoiseNetwork, batch: Examples) -> Tensor:
    """Return the losses of the spectrum, of the variance map and of the impulse detection."""
    log_spectrum, log_error, log_map, impulse_logits = network(batch.cells.float(), batch.summary)
    # A Laplace likelihood, in which the factor √scale keeps the uncertain examples relevant.
    errors = functional.smooth_l1_loss(
        log_spectrum, batch.log_spectrum, reduction="none", beta=0.05
    )
    scale = log_error.exp() + MIN_ERROR_SCALE
    spectrum_loss = (scale.detach().sqrt() * (errors / scale + scale.log())).mean() / 3
    fractions = batch.energy_fractions
    map_loss = (fractions * (fractions.log() - log_map)).sum(1).mean()
    impulse_loss = functional.binary_cross_entropy_with_logits(
        impulse_logits, batch.has_impulse.float()
    )
    return torch.stack([spectrum_loss, map_loss, impulse_loss])


@torch.no_grad()
def apply_muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Step along the orthogonalised momentum (Jordan et al. 2024).

    `torch.optim.Muon` computes this in bfloat16, which is 30 times slower on many CPUs.
    """
    update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
    is_tall = update.shape[0] > update.shape[1]
    update = (update.T if is_tall else update) / (update.norm() + 1e-12)
    for _ in range(5):
        gram = update @ update.T
        update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
    weight.mul_(1 - WEIGHT_DECAY * rate)
    weight.sub_(update.T if is_tall else update, alpha=0.2 * rate * max(weight.shape) ** 0.5)


def fit_network(
    dataset: dict[tuple[int, ...], Examples],
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> NoiseNetwork:
    torch.manual_seed(seed)
    network, sampler, history = NoiseNetwork(), Sampler(seed), defaultdict(list)
    for module in network.modules():
        if isinstance(module, torch.nn.Linear):
            torch.nn.Linear.reset_parameters(module)
    momenta = {
        p: torch.zeros_like(p) for p in network.parameters() if min(p.shape) > 8 and p.ndim > 1
    }
    optimizer = torch.optim.Adam([p for p in network.parameters() if p not in momenta], fused=True)
    for step in range(steps):
        # Every step has examples of two shapes, so that no shape is favoured by the last steps.
        network.zero_grad()
        for shape in sampler.choices(list(SHAPES), list(SHAPES.values()), k=2):
            indices = torch.randint(len(dataset[shape].cells), (batch_size // 2,))
            losses = compute_losses(
                network, Examples(*(field[indices] for field in dataset[shape]))
            )
            losses.sum().backward()
            history[shape].append(losses.tolist())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        rate = learning_rate * min((step + 1) / 100, 1 - step / steps)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        for weight, momentum in momenta.items():
            apply_muon_step(weight, momentum, rate)
        if (step + 1) % max(steps // 10, 1) == 0:
            means = [round(statistics.fmean(v), 4) for v in zip(*history[96, 96], strict=True)]
            print(f"Step {step + 1}: losses of spectrum, map and impulses {means}", flush=True)
            history.clear()
    return network


def train_network(
    images: list[str],
    output: Path,
    simulations: int,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int = 0,
) -> None:
    """Simulate a dataset, train on it and save the weights.

    Args:
        images: Directories of 8-bit photographs of at least 144×144 pixels. Every tenth is omitted.
        output: The file for the weights.
        simulations: The number of simulated measurements.
        steps: The number of optimiser steps.
        batch_size: Examples per step.
        learning_rate: The peak learning rate, which decays linearly to 0.
        seed: Seeds the simulation, the initial weights and the order of the examples.
    """
    dataset = simulate_dataset(images, simulations, seed)
    network = fit_network(dataset, steps, batch_size, learning_rate, seed)
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.half().state_dict(), output)


if __name__ == "__main__":
    auto_cli(train_network, as_positional=False)
