"""Train the network that corrects the default rule's risk estimate, on simulated problems.

python scripts/train_weight_correction.py --config configs/noise/correction.yaml

Its features depend on the noise network, so retrain it, with an empty cache, after that one.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from degradations import Sampler
from inverse_problems import TASKS, draw_batch
from jsonargparse import auto_cli
from scenes import SceneLibrary
from torch import Tensor
from tqdm import tqdm
from weight_paths import OFFSETS, Example, trace_batch

from torch_hbmap.risk.correction import MAX_OFFSET, CorrectionNetwork

PROBLEM_BATCH_SIZE = 8
#: The cost of a loss grows logarithmically above this many dB, where it is mostly unavoidable.
LOSS_SCALE = 1.0
#: The weight of the distance to the best λ, which guides the search where the loss is flat.
DISTANCE_WEIGHT = 0.05
FEATURE_NOISE, WEIGHT_DECAY = 0.05, 0.15


@cache
def load_scenes(images: tuple[str, ...]) -> SceneLibrary:
    return SceneLibrary.load(list(images), Sampler(0))


def simulate_batch(images: tuple[str, ...], path: Path) -> None:
    """Solve the batch that `path` names as TASK/INDEX.pt, and save its examples there."""
    task = path.parent.name
    sampler = Sampler(10**5 * ["mixed", *TASKS].index(task) + int(path.stem) + 1)
    examples = trace_batch(
        draw_batch(sampler, load_scenes(images), task, PROBLEM_BATCH_SIZE), sampler
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save([tuple(example) for example in examples], path)


def interpolate_losses(losses: Tensor, offsets: Tensor) -> Tensor:
    """Evaluate `(N, len(OFFSETS))` curves at `(members, N)` offsets."""
    position = (offsets.T - OFFSETS[0]) / (OFFSETS[1] - OFFSETS[0])
    index = position.detach().floor().clamp(0, len(OFFSETS) - 2).long()
    return losses.gather(1, index).lerp(losses.gather(1, index + 1), position - index).T


def fit_network(
    examples: list[Example], steps: int, batch_size: int, learning_rate: float
) -> CorrectionNetwork:
    """Minimise the PSNR that is lost by moving to the predicted weight."""
    # Problems that follow the model count twice, since they allow the most precise choice.
    examples = examples + [example for example in examples if len(example.labels) == 1]
    features, losses, midpoints = (torch.cat([e[index] for e in examples]) for index in range(3))
    losses = losses - losses.amin(1, keepdim=True)
    costs = (losses / LOSS_SCALE).log1p()
    targets = (-midpoints).clamp(-0.9 * MAX_OFFSET, 0.9 * MAX_OFFSET)
    network = CorrectionNetwork()
    network.deviation, network.mean = torch.std_mean(features, 0)
    network.deviation.clamp_(min=0.05)
    for weight in network.weights:
        torch.nn.init.normal_(weight, std=0.7 / weight.shape[1] ** 0.5)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    for step in range(steps):
        indices = torch.randint(len(features), (batch_size,))
        noise = FEATURE_NOISE * network.deviation * torch.randn(batch_size, features.shape[1])
        noise[:, 0] = 0
        offsets = network(features[indices] + noise)
        distances = torch.nn.functional.smooth_l1_loss(offsets, targets[indices].expand_as(offsets))
        optimizer.zero_grad()
        (
            interpolate_losses(costs[indices], offsets).mean() + DISTANCE_WEIGHT * distances
        ).backward()
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 100, 1 - step / steps)
        optimizer.step()
    return network


def train_correction(
    images: list[str],
    cache_directory: Path,
    output: Path,
    problem_batches: dict[str, int],
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int = 0,
) -> None:
    """Simulate and solve problems, train on their paths and save the weights.

    Args:
        images: Directories of 8-bit photographs of at least 144×144 pixels. Every tenth is omitted.
        cache_directory: Holds the solved problems. An interrupted run continues from it.
        output: The file for the weights.
        problem_batches: For each task, the number of batches of eight problems, or four in colour.
        steps: The number of optimiser steps.
        batch_size: Pairs of trials per step.
        learning_rate: The peak learning rate, which decays linearly to 0.
        seed: Seeds the initial weights and the order of the examples.
    """
    paths = [
        cache_directory / task / f"{index}.pt"
        for task, count in problem_batches.items()
        for index in range(count)
    ]
    missing = [path for path in paths if not path.exists()]
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(tqdm(pool.map(partial(simulate_batch, tuple(images)), missing), total=len(missing)))
    examples = [Example(*fields) for path in paths for fields in torch.load(path)]
    torch.manual_seed(seed)
    network = fit_network(examples, steps, batch_size, learning_rate)
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.half().state_dict(), output)


if __name__ == "__main__":
    auto_cli(train_correction, as_positional=False)
