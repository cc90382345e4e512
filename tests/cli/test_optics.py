"""`hbmap run` with a computed, a measured and an estimated kernel."""

import numpy as np
import pytest
import tifffile
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal
from tests.commands import CONFIG_DIRECTORY, create_image
from torch_hbmap.cli import main
from torch_hbmap.optics import choose_psf_shape

SPACING = (0.3, 0.1, 0.1)
SOLVE_ARGUMENTS = "--sigma 1 --model.rule 0.1 --model.tol 0 --model.max_iter 5 --figure false"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_stack(name, values, axes, spacing=SPACING, unit="um"):
    metadata = {"axes": axes, "spacing": spacing[0], "unit": unit}
    resolution = (1 / spacing[2], 1 / spacing[1])
    tifffile.imwrite(name, values.numpy(), imagej=True, resolution=resolution, metadata=metadata)


def run_command(arguments, *config_paths):
    return main(["run", *map(str, config_paths), *f"{arguments} {SOLVE_ARGUMENTS}".split()])


def deconvolve(y, kernel, spacing=(3, 1, 1), **settings):
    blur, prior = hb.Blur(kernel), hb.TotalVariation(spacing)
    return blur.crop(hb.reconstruct(y, blur, 1.0, prior, 0.1, tol=0, max_iter=5, **settings).x)


@pytest.mark.parametrize("separate_channels", [False, True])
def test_microscope_takes_the_voxel_size_and_one_wavelength_per_channel(separate_channels):
    stack = draw_normal(2, 4, 2, 12, 13).float().abs()
    save_stack("a.tif", stack, "TZCYX", (300, 100, 100), "nm")
    options = f"--operator.wavelength [0.45,0.65] --separate_channels {separate_channels}"
    assert run_command(f"--input a.tif {options}", CONFIG_DIRECTORY / "deconvolution.yaml") == 0
    shape = choose_psf_shape((4, 12, 13), SPACING, 0.65, 1.4)
    psfs = hb.compute_psf(shape, SPACING, [0.45, 0.65] * 2, 1.4)
    y = stack.transpose(1, 2).flatten(0, 1)[None]
    if separate_channels:
        y, psfs = y.transpose(0, 1), psfs.transpose(0, 1)
    expected = deconvolve(y, psfs, nonnegative=True).flatten(0, 1)
    assert compute_relative_error(hb.io.read("out/deconvolution/a.tif"), expected) < 1e-4
    assert main(["run", "out/deconvolution/a.config.yaml", "--output", "repeated"]) == 0
    assert compute_relative_error(hb.io.read("repeated/a.tif"), expected) < 1e-4


def test_measured_psf_is_fitted_to_the_stack():
    stack = draw_normal(4, 2, 12, 13).float()
    psfs = hb.compute_psf((61, 21, 21), 0.1, [0.45, 0.65], 1.4, pinhole=1)
    save_stack("a.tif", stack, "ZCYX")
    measured = 100 + 1e4 * psfs[0].transpose(0, 1).roll((4, -2), (0, 2))
    save_stack("psf.tif", measured, "ZCYX", (100, 100, 100), "nm")
    assert run_command("--input a.tif --operator Blur --operator.kernel psf.tif") == 0
    expected = deconvolve(stack.transpose(0, 1)[None], psfs[:, :, 21:40:3, 5:16, 4:17])
    assert compute_relative_error(hb.io.read("out/a.tif"), expected[0]) < 0.01


def test_auto_kernel_is_estimated_for_each_input(tmp_path):
    (tmp_path / "photos").mkdir()
    images = {name: create_image(seed=ord(name), sigma=3, size=40) for name in "ab"}
    for name, image in images.items():
        np.save(f"photos/{name}.npy", image)
    config_path = CONFIG_DIRECTORY / "blind-deblurring.yaml"
    assert run_command("--input photos --output out", config_path) == 0
    assert (
        main(["run", "out/a.config.yaml", "--output", "sized", "--operator.kernel", "auto:3"]) == 0
    )
    for directory, name, size in (("out", "a", None), ("out", "b", None), ("sized", "a", 3)):
        y = torch.from_numpy(images[name])[None, None]
        expected = deconvolve(y, hb.estimate_kernel(y, size), None)
        torch.testing.assert_close(hb.io.read(f"{directory}/{name}.npy"), expected[0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Microscope --operator.wavelength 0.5", "needs voxel_size"),
        ("Microscope --operator.wavelength 500 --operator.voxel_size [0.1,0.1]", "same unit"),
        (
            "Microscope --operator.wavelength [0.5,0.6] --operator.voxel_size [0.1,0.1]",
            "2 channels",
        ),
        ("Inpainting --operator.mask auto", "only as the kernel"),
        ("Blur --operator.kernel auto --simulate.sigma 1", "needs a blurred input"),
    ],
)
def test_invalid_settings_are_rejected(arguments, message, capsys):
    np.save("a.npy", create_image())
    aperture = "--operator.numerical_aperture 1" if arguments.startswith("Microscope") else ""
    assert run_command(f"--input a.npy --operator {arguments} {aperture}") == 2
    assert message in capsys.readouterr().err
