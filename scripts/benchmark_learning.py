"""Score checkpoints of `hbmap train` on whole images, against total variation at its best λ.

The oracle takes the best λ of a grid for each image, and the fixed λ the best for all of them.
"""

import argparse

import torch

import torch_hbmap as hb
from torch_hbmap.cli import config
from torch_hbmap.core.tensors import draw_white_noise

WEIGHTS = [0.3 * 1.12**k for k in range(12)]  # λσ²/σ


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory of 8-bit test images")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--sigma", type=float, default=25.0)
    options = parser.parse_args()
    sigma = options.sigma
    models = [hb.Reconstructor(rule=weight / sigma) for weight in WEIGHTS]
    models += [hb.Reconstructor(rule=hb.HierarchicalLambda())]
    models += [config.load_trained_model(path) for path in options.checkpoints]

    image_scores = []
    for seed, path in enumerate(hb.io.find(options.images)):
        truth = hb.io.read(path)[None]
        y = truth + sigma * draw_white_noise(truth, seed)
        image_scores.append(
            [
                hb.metrics.psnr(model(y, hb.Identity(), sigma).x[0], truth[0], 255)
                for model in models
            ]
        )
    grid_scores, model_scores = torch.tensor(image_scores).tensor_split([len(WEIGHTS)], 1)
    names = ["TV, per-image oracle", "TV, best fixed λ", "TV, untrained", *options.checkpoints]
    scores = [grid_scores.amax(1).mean(), grid_scores.mean(0).max(), *model_scores.mean(0)]
    print("| Method | Mean PSNR |\n|---|---|")
    for name, score in zip(names, scores, strict=True):
        print(f"| {name} | {score:.2f} |")


if __name__ == "__main__":
    main()
