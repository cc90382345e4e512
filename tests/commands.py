"""Helpers for the tests of `hbmap run` and `hbmap compare`."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import camera

from torch_hbmap.cli import main

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"


def create_image(sigma=0, seed=0, size=24):
    """Return a square photograph in about [30, 220], with Gaussian noise."""
    image = 30 + 0.75 * camera()[64:, 128:][: 8 * size : 8, : 8 * size : 8]
    noise = np.random.default_rng(seed).standard_normal(image.shape)
    return (image + sigma * noise).astype(np.float32)


def save_image(path, sigma=20, seed=0, size=24):
    path, image = Path(path), create_image(sigma, seed, size)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, image)
    else:
        Image.fromarray(image.clip(0, 255).round().astype(np.uint8)).save(path)


def run_denoising(source, *arguments):
    """Run with a fixed λ and no figure, which is the cheapest reconstruction."""
    options = ["--sigma", "20", "--model.rule", "0.04", "--figure", "false"]
    return main(["run", "--input", source, *options, *arguments])


def run_comparison(config_text, *arguments):
    Path("compare.yaml").write_text(config_text, encoding="utf-8")
    return main(["compare", "compare.yaml", "--figures", "0", *arguments])


def load_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def load_score_rows(output_directory="out"):
    with Path(output_directory, "results.csv").open(encoding="utf-8", newline="") as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def read_files(directory):
    """Return the content of every file below `directory`, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
