"""`hbmap run` with the operators and priors for photographs."""

from pathlib import Path

import pytest
import tifffile
import torch
from PIL import Image

import torch_hbmap as hb
from tests.catalogue import compute_relative_error
from tests.commands import load_json, run_denoising
from torch_hbmap.cli import main

SETTINGS = """
input: photo.png
sigma: 2
figure: false
operator: {class_path: %s, init_args: %s}
model:
  rule: 0.2
  prior: {class_path: TotalVariation, init_args: {chroma_weight: 3}}
"""


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = hb.io.read("skimage:astronaut")[:, 80:144:4, 180:260:4]
    Image.fromarray(image.byte().permute(1, 2, 0).numpy()).save("photo.png")
    return image[None]


def read_result(output_directory, name="photo"):
    file_name = load_json(Path(output_directory, f"{name}.json"))["files"][0]
    return hb.io.read(Path(output_directory, file_name))[None]


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (hb.Demosaic("GBRG"), "{pattern: GBRG}"),
        (hb.Downsample((1.5, 2), "bicubic"), "{factor: [1.5, 2], kernel: bicubic}"),
        (hb.Downsample(1.3), "{factor: 1.3}"),
    ],
)
def test_config_matches_python(photo, operator, arguments):
    Path("a.yaml").write_text(SETTINGS % (type(operator).__name__, arguments), encoding="utf-8")
    expected = hb.reconstruct(photo, operator, 2.0, hb.TotalVariation(chroma_weight=3), 0.2).x
    assert main(["run", "a.yaml"]) == 0
    assert main(["run", "out/photo.config.yaml", "--output", "repeated"]) == 0
    assert compute_relative_error(read_result("repeated"), expected) < 5e-3


def test_raw_mosaic_gives_a_colour_image(photo):
    y = hb.Demosaic()(photo)
    Image.fromarray(y.sum(1)[0].byte().numpy()).save("mosaic.png")
    assert run_denoising("mosaic.png", "--operator", "Demosaic") == 0
    expected = hb.reconstruct(y, hb.Demosaic(), 20.0, rule=0.04).x
    assert compute_relative_error(read_result("out", "mosaic"), expected) < 5e-3


def test_fractional_factors_divide_the_pixel_size(photo):
    values, options = photo[0, 0, :, :15].numpy(), {"imagej": True, "metadata": {"unit": "um"}}
    tifffile.imwrite("cell.tif", values, resolution=(1 / 3, 1 / 3), **options)
    arguments = ["--operator", "Downsample", "--operator.factor", "[1.25, 1.5]"]
    assert run_denoising("cell.tif", *arguments) == 0
    assert hb.io.load_record("out/cell.tif").spacing == pytest.approx((2.4, 2.0))


def test_prior_option_selects_the_learned_prior(photo):
    assert run_denoising("photo.png", "--prior", "FieldOfExperts", "--prior.scale=20") == 0
    expected = hb.reconstruct(photo, hb.Identity(), 20.0, hb.FieldOfExperts(20.0), 0.04).x
    assert compute_relative_error(read_result("out"), expected) < 5e-3


class MeanDenoiser(torch.nn.Module):
    def __init__(self, fraction: float):
        super().__init__()
        self.fraction = fraction

    def forward(self, x, sigma):
        return x.lerp(x.mean(), self.fraction)


def test_config_names_the_module_of_a_denoiser(photo):
    module = f"{{class_path: {__name__}.MeanDenoiser, init_args: {{fraction: 0.25}}}}"
    assert run_denoising("photo.png", "--prior", "Denoiser", "--prior.module", module) == 0
    assert main(["run", "out/photo.config.yaml", "--output", "repeated"]) == 0
    assert compute_relative_error(read_result("repeated"), photo.lerp(photo.mean(), 0.25)) < 5e-3
