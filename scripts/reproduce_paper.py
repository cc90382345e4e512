"""Tables 1 and 2 and Figure 1 of Pereyra, Bioucas-Dias and Figueiredo (2015), and SUGAR's table."""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import avg_pool2d

import torch_hbmap as hb
from torch_hbmap.core.tensors import draw_white_noise

SIGMA = 10**0.5
# λ, PSNR, SSIM and seconds, as published.
PUBLISHED = {
    "boat": {
        "Joint MAP": "0.56, 33.4, 0.96, 299",
        "Marginal MAP": "0.56, 33.4, 0.96, 299",
        "SUGAR": "0.01, 18.4, 0.55, 1137",
        "Oracle": "0.38, 33.5, 0.96, –",
        "Least squares": "–, 17.7, 0.52, 0.04",
    },
    "mandrill": {
        "Joint MAP": "0.20, 25.3, 0.87, 229",
        "Marginal MAP": "0.20, 25.3, 0.87, 229",
        "SUGAR": "0.10, 22.9, 0.80, 984",
        "Oracle": "0.50, 26.1, 0.90, –",
        "Least squares": "–, 18.6, 0.22, 0.04",
    },
}
# PSNR with 1, 2 and 3 levels, from data/table51.txt of github.com/deledalle/sugar.
SUGAR_PUBLISHED = {
    "mandrill": (24.90, 24.88, 24.10),
    "house": (31.15, 31.40, 30.31),
    "cameraman": (28.73, 28.83, 28.06),
}


def simulate_measurement(truth: Tensor, sigma: float) -> tuple[Tensor, hb.Operator]:
    operator = hb.CompressiveSensing(truth.shape[2:], ratio=0.5)
    clean = operator(truth)
    return clean + sigma * draw_white_noise(clean), operator


def print_paper_table(name: str, figure_path: Path | None) -> None:
    truth = hb.io.read(f"data:classic/{name}.png")[None]
    (y, operator), prior = simulate_measurement(truth, SIGMA), hb.L1(hb.DirectionalWavelet())
    rules = {
        "Joint MAP": hb.HierarchicalLambda(1.0, 1.0, "joint", "nested"),
        "Marginal MAP": hb.HierarchicalLambda(1.0, 1.0, "marginal", "nested"),
        "SUGAR": hb.SUGAR(),
        "Oracle": hb.Oracle(truth),
        "Least squares": hb.LeastSquares(),
    }
    print(f"\n| {name.title()} | λ | PSNR | SSIM | SSIM at half size | Seconds | Published |")
    print("|---" * 7 + "|")
    results = {}
    for label, rule in rules.items():
        start_time = time.perf_counter()
        results[label] = result = hb.reconstruct(y, operator, SIGMA, prior, rule)
        seconds, pair = time.perf_counter() - start_time, (result.x[0], truth[0])
        half_size_ssim = hb.metrics.ssim(*(avg_pool2d(image, 2) for image in pair), 255)
        print(
            f"| {label} | {result.lam.item():.2f} | {hb.metrics.psnr(*pair, 255):.2f} | "
            f"{hb.metrics.ssim(*pair, 255):.2f} | {half_size_ssim:.2f} | {seconds:.2f} | "
            f"{PUBLISHED[name][label]} |"
        )
    if figure_path:
        lams = torch.logspace(-2, 1, 16).tolist()
        images = (hb.reconstruct(y, operator, SIGMA, prior, lam).x for lam in lams)
        curve = {
            lam: hb.metrics.psnr(x[0], truth[0], 255) for lam, x in zip(lams, images, strict=True)
        }
        draw_figure(truth, results, curve).savefig(figure_path)


def draw_figure(truth: Tensor, results: dict[str, hb.Result], curve: dict[float, float]) -> Figure:
    figure = Figure((13, 4), layout="constrained")
    image_axes, psnr_axes, iterate_axes = figure.subplots(1, 3)
    hb.plots.draw_image(image_axes, "(a) Joint MAP", results["Joint MAP"].x[0], 0, 255)
    psnr_axes.semilogx(list(curve), list(curve.values()), color="grey")
    for label, style in {
        "Joint MAP": "o-",
        "Marginal MAP": "x--",
        "SUGAR": "s-",
        "Oracle": "*",
    }.items():
        result = results[label]
        psnr = hb.metrics.psnr(result.x[0], truth[0], 255)
        psnr_axes.plot(result.lam.item(), psnr, style[0], label=label)
        if label != "Oracle":
            iterate_axes.plot(result.history.lam[:, 0].unique_consecutive(), style, label=label)
    psnr_axes.set(title="(b) PSNR against λ", xlabel="λ", ylabel="PSNR (dB)")
    iterate_axes.set(title="(c) Iterates", xlabel="update", ylabel="λ")
    psnr_axes.legend()
    iterate_axes.legend()
    return figure


def print_sugar_table() -> None:
    print("\n| SUGAR's PSNR (published) | 1 level | 2 levels | 3 levels |\n|---|---|---|---|")
    for name, published in SUGAR_PUBLISHED.items():
        truth = hb.io.read(f"data:classic/{name}.png")[None]
        truth = truth[..., 50:306, 50:306] if name == "mandrill" else truth
        cells = []
        for level_count, published_psnr in enumerate(published, 1):
            prior = hb.L1(hb.DirectionalWavelet(level_count))
            x = hb.reconstruct(*simulate_measurement(truth, 10.0), 10.0, prior, hb.SUGAR()).x
            cells.append(f"{hb.metrics.psnr(x[0], truth[0], 255):.2f} ({published_psnr:.2f})")
        print(f"| {name.title()} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out"))
    output_directory = parser.parse_args().output
    output_directory.mkdir(parents=True, exist_ok=True)
    print_paper_table("boat", output_directory / "figure1.png")
    print_paper_table("mandrill", None)
    print_sugar_table()
    print(f"\nWrote {output_directory / 'figure1.png'}")


if __name__ == "__main__":
    main()
