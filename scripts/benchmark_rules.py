"""PSNR lost against the per-image oracle over the suite, and the cost in fixed-λ solves.

The default images are not those on which the rules were developed.
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from functools import partial

import suite
from timing import describe_machine, time_job

import torch_hbmap as hb
from torch_hbmap.core.tensors import draw_white_noise

IMAGES = [f"data:set11/{name}.tif" for name in ("Monarch", "lena256", "peppers256")] + [
    f"data:bsd68/test0{number}.png" for number in (11, 33)
]
PRIORS = {
    "tv": hb.TotalVariation(),
    "wavelet": hb.L1(hb.Wavelet()),
    "directional": hb.L1(hb.DirectionalWavelet()),
}
# Each rule, and the ratio of the σ passed to it to the true σ.
METHODS = {
    "auto": (hb.AutoLambda(), 1.0),
    "auto-no-sigma": (hb.AutoLambda(), None),
    "auto-low-sigma": (hb.AutoLambda(), 0.75),
    "auto-high-sigma": (hb.AutoLambda(), 1.25),
    "hierarchical": (hb.HierarchicalLambda(), 1.0),
    "hierarchical-no-sigma": (hb.HierarchicalLambda(), None),
    "sugar": (hb.SUGAR(), 1.0),
    "empirical-bayes": (hb.EmpiricalBayes(), 1.0),
    "gcv": (hb.GCV(), None),
    "discrepancy": (hb.Discrepancy(), 1.0),
}


def time_reconstruction(*arguments: object) -> tuple[hb.Result, float]:
    return time_job(partial(hb.reconstruct, *arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="+", default=IMAGES)
    parser.add_argument("--size", type=int, nargs=2, default=(192, 192), help="of a centre crop")
    parser.add_argument("--prior", choices=PRIORS, default="tv")
    parser.add_argument("--boundary", default="circular")
    parser.add_argument("--noise", type=float, default=1.0, help="multiplies each σ of the suite")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    prior, (height, width), records = PRIORS[options.prior], options.size, defaultdict(list)
    warnings.simplefilter("ignore", hb.ConvergenceWarning)  # unconverged results are scored too

    for seed, name in enumerate(options.images):
        image = hb.io.read(name)[None]
        top, left = (image.shape[2] - height) // 2, (image.shape[3] - width) // 2
        truth = image[..., top : top + height, left : left + width].contiguous()
        for index, (setting, A, base_sigma) in enumerate(
            suite.list_settings((height, width), options.boundary, seed)
        ):
            sigma, clean = options.noise * base_sigma, A(truth)
            y = clean + sigma * draw_white_noise(clean, 100 * seed + index)
            oracle_error = (hb.reconstruct(y, A, sigma, prior, hb.Oracle(truth)).x - truth).norm()
            for method in options.methods:
                rule, sigma_factor = METHODS[method]
                result, seconds = time_reconstruction(
                    y, A, sigma_factor and sigma_factor * sigma, prior, rule
                )
                loss = 20 * ((result.x - truth).norm() / oracle_error).log10().item()
                cost = seconds / time_reconstruction(y, A, 1.0, prior, result.weight)[1]
                records[method].append((loss, cost, seconds, f"{name}, {setting}, σ {sigma:g}"))

    print(describe_machine())
    print(
        "| Rule | Mean loss | Worst | Median cost | Total seconds | Worst case |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    for method, entries in records.items():
        losses, costs, seconds, _ = zip(*entries, strict=True)
        print(
            f"| {method} | {statistics.fmean(losses):.2f} | {max(losses):.2f} | "
            f"{statistics.median(costs):.1f} | {sum(seconds):.0f} | {max(entries)[3]} |"
        )


if __name__ == "__main__":
    main()
