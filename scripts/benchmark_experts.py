"""The default call with FieldOfExperts and with total variation. Neither is given σ."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import benchmark_mixtures
import measured
import suite
from measured import DATA_DIRECTORY, Case
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.core.tensors import draw_white_noise

PRIOR = hb.FieldOfExperts()


def simulate_case(truth: Tensor, operator: hb.Operator, sigma: float, seed: int) -> Case:
    clean = operator(truth)
    y = clean + sigma * draw_white_noise(clean, seed)
    return Case(y, operator, truth, 255.0, lambda x: x.real.clamp(0, 255))


def load_images(directory: str, operator: hb.Operator, sigma: float) -> Iterator[Case]:
    for seed, path in enumerate(hb.io.find(DATA_DIRECTORY / directory)):
        yield simulate_case(hb.io.read(path)[None], operator, sigma, seed)


def load_mixtures(count: int = 100) -> Iterator[Case]:
    for index in range(count):
        case = benchmark_mixtures.create_case("report", index)
        yield Case(case.y, case.operator, case.truth, float(case.truth.max() - case.truth.min()))


def load_suite(size: int = 128) -> Iterator[Case]:
    truth = hb.io.read(DATA_DIRECTORY / "set11/Monarch.tif")[
        None, :, 64 : 64 + size, 64 : 64 + size
    ]
    for seed, (_, operator, sigma) in enumerate(suite.list_settings((size, size))):
        yield simulate_case(truth, operator, sigma, seed)


DATASETS: dict[str, Callable[[], Iterator[Case]]] = {
    **{
        f"BSD68 {sigma}": partial(load_images, "bsd68", hb.Identity(), sigma)
        for sigma in (15, 25, 50)
    },
    **{f"Set11 {percent}%": partial(measured.load_set11, percent) for percent in (10, 30, 40)},
    **measured.KINDS,
    "set3c 25": partial(load_images, "set3c", hb.Identity(), 25),
    "set3c mosaic": partial(load_images, "set3c", hb.Demosaic(), 0),
    "Suite": load_suite,
    "Mixtures": load_mixtures,
}


def score_case(case: Case, with_oracle: bool) -> list[float]:
    """Return the PSNR of total variation, of the learned prior, and optionally of its best λ."""
    result = hb.reconstruct(case.y, case.operator, prior=PRIOR)
    scores = [case.psnr(hb.reconstruct(case.y, case.operator).x), case.psnr(result.x)]
    if not with_oracle:
        return scores
    prior, best_psnr = hb.FieldOfExperts(result.prior_scale.item()), scores[1]
    for factor in (1.25, 0.8):
        for exponent in range(1, 10):
            weight = result.weight * factor**exponent
            psnr = case.psnr(hb.reconstruct(case.y, case.operator, 1.0, prior, weight).x)
            if psnr < best_psnr + 0.005:
                break
            best_psnr = psnr
    return [*scores, best_psnr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--oracle", action="store_true", help="also search λ against the truth")
    options = parser.parse_args()
    titles = ["Data", "Least gain", "TV", "FieldOfExperts", *["Best λ"] * options.oracle]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in options.datasets:
        rows = [score_case(case, options.oracle) for case in DATASETS[name]()]
        means = (f"{statistics.fmean(column):.2f}" for column in zip(*rows, strict=True))
        least_gain = min(row[1] - row[0] for row in rows)
        print(f"| {name} | {least_gain:.2f} |", " | ".join(means), "|", flush=True)


if __name__ == "__main__":
    main()
