from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from skimage.metrics import peak_signal_noise_ratio

import torch_hbmap as hb
from tests.commands import (
    CONFIG_DIRECTORY,
    create_image,
    load_json,
    read_files,
    run_denoising,
    save_image,
)
from torch_hbmap.cli import main


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("truth.png", sigma=0, size=48)
    save_image("photo.png", sigma=20, size=48)


def compute_psnr(path):
    truth, x = (hb.io.read(name).numpy() for name in ("truth.png", path))
    return peak_signal_noise_ratio(truth, x, data_range=255)


def save_anisotropic_stack(path):
    y = (1000 + 200 * np.random.default_rng(0).standard_normal((6, 12, 12))).round()
    metadata = {"axes": "ZYX", "spacing": 2.0}
    tifffile.imwrite(path, y.astype("u2"), imagej=True, resolution=(2, 2), metadata=metadata)
    return torch.from_numpy(y)[None, None]


def test_default_settings_denoise_the_input():
    assert main(["run", "--input", "photo.png"]) == 0
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"photo.png", "photo.figure.png", "photo.json", "photo.config.yaml"}
    assert compute_psnr("out/photo.png") > compute_psnr("photo.png") + 2
    assert load_json("out/photo.json")["status"] == "converged"


def test_simulation_is_scored_and_saved_config_repeats_it(monkeypatch):
    overrides = "--input truth.png --model.rule.estimator marginal --output first --figure false"
    assert main(["run", str(CONFIG_DIRECTORY / "paper.yaml"), *overrides.split()]) == 0
    report = load_json("first/truth.json")
    assert report["psnr"] == pytest.approx(compute_psnr(f"first/{report['files'][0]}"), abs=0.2)
    assert 0.5 < report["ssim"] < 1
    monkeypatch.chdir("first")
    assert main(["run", "truth.config.yaml", "--output", "second"]) == 0
    assert load_json("second/truth.json")["lam"] == report["lam"]


def test_tensor_paths_are_relative_to_the_config():
    Path("setup").mkdir()
    generator = np.random.default_rng(0)
    matrix, y = generator.standard_normal((20, 30)), generator.standard_normal(20)
    np.save("setup/matrix.npy", matrix)
    np.save("setup/y.npy", y)
    Path("setup/c.yaml").write_text(
        "input: y.npy\nshape: [5, 6]\nsigma: 1e-1\nmodel: {rule: 2}\n"
        "operator: {class_path: Matrix, init_args: {matrix: matrix.npy}}\n"
    )
    assert main(["run", "setup/c.yaml"]) == 0
    assert main(["run", "out/y.config.yaml", "--output", "repeated", "--figure", "false"]) == 0
    operator = hb.Matrix(torch.from_numpy(matrix), (5, 6))
    expected = hb.reconstruct(torch.from_numpy(y)[None, None], operator, 0.1, rule=2.0).x
    torch.testing.assert_close(hb.io.read("repeated/y.npy"), expected[0, 0])


def test_reaching_max_iter_exits_with_1_unless_tol_is_0(capsys):
    assert run_denoising("photo.png", "--model.max_iter", "3") == 1
    assert "max_iter" in capsys.readouterr().err
    assert run_denoising("photo.png", "--model.max_iter", "3", "--model.tol", "0") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input missing.png", "missing.png"),
        ("missing.yaml", "missing.yaml"),
        ("typo.yaml", "sigmaa"),
        ("", "input"),
        ("--input skimage:camra", "camera"),
        ("--input typo.yaml", "format"),
        ("--input empty.png", "empty.png cannot be read"),
        ("--input nan.npy", "64 NaN"),
        ("--input photo.png --sigma -1", "sigma"),
        ("--input photo.png --simulate.sigma -1", "simulate.sigma"),
        ("--input photo.png --simulate.sigma 1 --simulate.seed 99999999999999999999", "seed"),
        ("--input photo.png --simulate.sigma 1 --counts.flat photo.png", "both set"),
        ("--input photo.png --counts.flat photo.png --counts.binning 99", "binning=99"),
        ("--input complex.npy --counts.flat photo.png", "complex"),
        ("--input photo.png --output ~no-such-user/out", "home directory"),
        ("--input photo.png --model.prior L3", "L3"),
        ("--input photo.png --device abacus", "device='abacus'"),
        ("--input photo.png --device meta", "device='meta'"),
        ("--input photo.png --operator CompressiveSensing", "--shape"),
        ("--input photo.png --model.rule Oracle", "only with simulate"),
        ("--input photo.png --uncertainty true --model.nonnegative true", "nonnegative"),
        ("--input photo.png --checkpoint photo.png", "checkpoint"),
        ("--input photo.png --operator torch.nn.ReLU", "subclass"),
        ("--input photo.png --output . --overwrite", "overwrite the input"),
        ("--input photo.png --output truth.png", "is a file"),
        ("--input photo.png --output truth.png/out", "is a file"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(arguments, message, capsys):
    Path("typo.yaml").write_text("input: photo.png\nsigmaa: 3\n")
    Path("empty.png").touch()
    np.save("nan.npy", np.full((8, 8), np.nan))
    np.save("complex.npy", np.ones((48, 48), complex))
    initial_paths = set(Path().iterdir())
    assert main(["run", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("error: ") == 1
    assert "Traceback" not in error
    assert set(Path().iterdir()) == initial_paths


def test_volume_is_solved_with_its_spacing():
    y = save_anisotropic_stack("v.tif")
    assert run_denoising("v.tif", "--sigma", "1", "--model.rule", "60") == 0
    expected = hb.reconstruct(y, hb.Identity(), 1.0, hb.TotalVariation((4, 1, 1)), 60).x
    record = hb.io.load_record("out/v.tif")
    assert record.spacing == (2, 0.5, 0.5)
    assert (record.values - expected[0]).abs().max() < 1


def test_checkpoint_prior_takes_the_spacing_of_the_input():
    y = save_anisotropic_stack("v.tif")
    prior = {"class_path": "torch_hbmap.TotalVariation", "init_args": {"spacing": None}}
    checkpoint = {
        "format": 1,
        "settings": {"model": {"prior": prior, "rule": 60.0}},
        "model": hb.Reconstructor(rule=60.0).state_dict(),
        "optimizer": {},
        "history": [],
    }
    torch.save(checkpoint, "checkpoint.pt")
    assert run_denoising("v.tif", "--sigma", "1", "--checkpoint", "checkpoint.pt") == 0
    expected = hb.reconstruct(y, hb.Identity(), 1.0, hb.TotalVariation((4, 1, 1)), 60).x
    assert (hb.io.read("out/v.tif") - expected[0]).abs().max() < 1


def test_multi_coil_kspace_needs_axes_and_gives_one_image(capsys):
    rows, columns = np.mgrid[:24, :24] / 24
    maps = np.stack([np.exp(1j * k * rows - (columns - k / 8) ** 2) for k in range(8)])
    coil_images = np.fft.ifftshift(maps * create_image(), (1, 2))
    np.save("k.npy", np.fft.fftshift(np.fft.fft2(coil_images, norm="ortho"), (1, 2)).astype("c8"))
    assert run_denoising("k.npy", "--operator", "MRIScan") == 2
    assert "axes" in capsys.readouterr().err
    assert run_denoising("k.npy", "--operator", "MRIScan", "--axes", "CYX", "--sigma", "1") == 0
    expected = np.linalg.norm(maps, axis=0) * create_image()
    relative_error = np.abs(np.load("out/k.npy")).squeeze() / expected - 1
    assert np.median(np.abs(relative_error)) < 0.02


def test_each_detector_row_of_counts_is_reconstructed_as_if_alone(capsys):
    angles = np.arange(0.0, 180, 10)
    slices = torch.from_numpy(np.stack([create_image(size=16), create_image(size=16).T / 2]))
    sinograms = hb.Radon(16, angles)(slices[None] / 2000)[0].numpy()
    flat = np.linspace(900, 1100, 32, dtype="f4").reshape(1, 2, 16).repeat(3, 0)
    with h5py.File("scan.h5", "w") as file:
        file.update(data=flat[0] * np.exp(-sinograms.swapaxes(0, 1)), flat=flat, theta=angles)

    def run_tomography(data_index, flat_index, output_directory):
        options = (
            f"--counts.flat scan.h5:flat{flat_index} --operator Radon --operator.size 16 "
            f"--operator.angles scan.h5:theta --sigma 0.01 --model.rule 10 "
            f"--output {output_directory}"
        )
        return run_denoising(f"scan.h5:data{data_index}", *options.split())

    assert run_tomography("", "", "all") == run_tomography("[:,1]", "[:,1]", "one") == 0
    volume, expected = hb.io.read("all/scan.h5"), hb.io.read("one/scan.h5")
    assert volume.shape == (2, 16, 16)
    torch.testing.assert_close(volume[1], expected, atol=1e-3, rtol=0)
    assert run_tomography("", "[:,1]", "mismatched") == 2
    assert "flat" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config_name", "dataset_name", "minimum_psnr"),
    [
        ("camera-shake", "Camera shake", 33.0),
        ("mri", "Brain MRI", 37.0),
        ("ct", "Tooth CT", 33.0),
        ("confocal", "Confocal", 27.0),
        ("wide-field", "Wide-field", 30.5),
    ],
)
def test_shipped_configs_reconstruct_measured_data(
    data, monkeypatch, config_name, dataset_name, minimum_psnr
):
    monkeypatch.syspath_prepend(CONFIG_DIRECTORY.parent / "scripts")
    assert main(["run", str(CONFIG_DIRECTORY / f"{config_name}.yaml"), "--output", "out"]) == 0
    report = load_json(next(Path("out").glob("*.json")))
    scale = 255 if hb.io.load_record(report["input"]).array.dtype == "u1" else 1
    x = hb.io.load_record(Path("out", report["files"][0])).image / scale
    pairs = zip(x, __import__("measured").KINDS[dataset_name](), strict=False)
    assert np.mean([case.psnr(channel[None, None]) for channel, case in pairs]) > minimum_psnr


def test_uncertainty_reconstructs_once_and_its_output_is_deleted_when_stale(monkeypatch):
    save_image("small.png", size=12)
    expected = hb.sample(hb.io.read("small.png")[None], hb.Identity(), 20.0, rule=0.04).std[0]
    calls, forward = [], hb.Reconstructor.forward

    def count_calls(*args, **kwargs):
        calls.append(args)
        return forward(*args, **kwargs)

    monkeypatch.setattr(hb.Reconstructor, "forward", count_calls)
    assert run_denoising("small.png", "--uncertainty", "true") == 0
    assert len(calls) == 1
    torch.testing.assert_close(hb.io.read("out/small.std.tif"), expected)
    assert run_denoising("small.png") == 0
    assert "small.std.tif" not in read_files("out")


def test_operator_is_rebuilt_only_for_another_shape(monkeypatch):
    shapes, initialize = [], hb.Inpainting.__init__

    def record_shape(operator, mask):
        shapes.append(mask.shape)
        initialize(operator, mask)

    monkeypatch.setattr(hb.Inpainting, "__init__", record_shape)
    for name, size in (("a", 16), ("b", 16), ("c", 20)):
        save_image(f"in/{name}.npy", size=size)
    assert run_denoising("in", "--operator", "RandomInpainting", "--simulate.sigma", "1") == 0
    assert shapes == [(16, 16), (20, 20)]


@pytest.mark.parametrize("dtype", [np.float32, np.longdouble])
def test_signals_with_many_channels_are_reconstructed(dtype):
    y = 20 * np.random.default_rng(0).standard_normal((8, 40))
    np.save("signals.npy", y.astype(dtype))
    assert run_denoising("signals.npy", "--axes", "CX") == 0
    expected = hb.reconstruct(torch.from_numpy(y)[None, :, None], hb.Identity(), 20.0, rule=0.04).x
    np.testing.assert_allclose(np.load("out/signals.npy"), expected[0, :, 0], atol=0.2)


def test_spacing_of_a_sinogram_does_not_reach_the_prior():
    angles = list(range(0, 180, 15))
    y = hb.Radon(24, angles)(hb.io.read("photo.png")[None, :, ::2, ::2])
    options = {"imagej": True, "resolution": (1, 8), "metadata": {"unit": "um"}}
    tifffile.imwrite("sinogram.tif", y[0, 0].numpy(), **options)
    operator = ["--operator", "Radon", "--operator.size", "24", "--operator.angles", str(angles)]
    assert run_denoising("sinogram.tif", *operator) == 0
    expected = hb.reconstruct(y, hb.Radon(24, angles), 20.0, rule=0.04).x
    torch.testing.assert_close(hb.io.read("out/sinogram.tif"), expected[0])
