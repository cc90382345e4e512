"""`hbmap run` on raw scans in the Data Exchange and NXtomo layouts."""

import shutil

import h5py
import numpy as np
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error
from tests.commands import CONFIG_DIRECTORY, load_json
from tests.operators.ct.analytic import create_blobs
from torch_hbmap.cli import main
from torch_hbmap.io.ct_scans import load_scan

ANGLES = np.arange(0.0, 360, 10)
TRUTH = 0.2 * create_blobs((32, 32)).float() * torch.tensor([1.0, 0.5, 0.8])[:, None, None]
SOLVE = "--figure false --sigma 1 --model.rule 0.001 --model.tol 0 --model.max_iter 20"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_fields(operator, truth=TRUTH):
    """Return counts, flats and darks, with a gain for each pixel and one dead pixel."""
    integrals = operator(truth[None])[0, 0].numpy()
    gain = np.random.default_rng(0).uniform(2e4, 4e4, integrals.shape[1:])
    gain[1, 11] = 0
    frames = [gain * np.exp(-integrals), np.stack([0.9 * gain, 1.1 * gain]), 0 * gain[None]]
    return [(100 + values).round().astype("u2") for values in frames]


def write_exchange(path, fields, angles=ANGLES):
    with h5py.File(path, "w") as file:
        names = "data", "data_white", "data_dark", "theta"
        file.create_group("exchange").update(zip(names, [*fields, angles], strict=True))


def write_sinogram_order(path, fields):
    write_exchange(path, [values.swapaxes(0, 1) for values in fields], np.deg2rad(ANGLES))
    with h5py.File(path, "a") as file:
        file["exchange/data"].attrs["axes"] = "y:theta:x"


def write_nxtomo(path, fields):
    counts, flat, dark = fields
    with h5py.File(path, "w") as file:
        detector = file.create_group("entry1/instrument/detector")
        detector["data"] = np.concatenate([dark, flat[:1], counts, 0 * dark, flat[1:]])
        detector["image_key"] = [2, 1, *[0] * len(counts), 3, 1]
        file["entry1/sample/rotation_angle"] = np.deg2rad([0, 0, *ANGLES, 0, 0])
        file["entry1/sample/rotation_angle"].attrs["units"] = "rad"


def run_command(arguments):
    return main(["run", *arguments.split(), *SOLVE.split()])


@pytest.mark.parametrize(
    ("name", "write_scan"),
    [("a.h5", write_exchange), ("a.hdf", write_sinogram_order), ("a.nxs", write_nxtomo)],
)
def test_raw_scan_gives_a_volume(name, write_scan):
    write_scan(name, simulate_fields(hb.Radon(32, ANGLES, 14.3)))
    assert run_command(f"--input {name} --operator CTScan") == 0
    assert compute_relative_error(hb.io.read(f"out/{name}"), TRUTH[0]) < 0.05
    report = load_json("out/a.json")
    assert report["center"] == pytest.approx(14.3, abs=0.05)


def test_index_selects_the_same_region_of_every_field():
    counts, flat, dark = fields = simulate_fields(hb.Radon(32, ANGLES))
    write_exchange("a.h5", fields)
    write_nxtomo("a.nx", fields)
    for source in (
        "a.h5:[::2, 2, ::-1]",
        "a.h5:exchange/data[::2, 2, ::-1]",
        "a.nx:[::2, 2, ::-1]",
    ):
        scan = load_scan(source)
        np.testing.assert_array_equal(scan.record.array, counts[::2, 2, ::-1])
        np.testing.assert_array_equal(scan.flat, flat[:, 2, ::-1])
        np.testing.assert_array_equal(scan.dark, dark[:, 2, ::-1])
        np.testing.assert_allclose(scan.degrees, ANGLES[::2])
    assert load_scan("a.h5:exchange/data_white") is None


def test_cone_beam_config_bins_both_detector_axes():
    truth = 0.2 * create_blobs((16, 24, 24)).float()[0]
    operator = hb.ConeBeam((16, 24, 24), ANGLES, 400, 200, (32, 48), 0.75, 24.5, 16.5)
    write_exchange("scan.h5", simulate_fields(operator, truth))
    shutil.copy(CONFIG_DIRECTORY / "ct-cone-beam.yaml", ".")
    sizes = "--shape [16,24,24] --operator.detector_shape [16,24] --counts.binning 2"
    assert run_command(f"ct-cone-beam.yaml {sizes}") == 0
    assert compute_relative_error(hb.io.read("out/ct-cone-beam/scan.h5"), truth[0]) < 0.1


def test_fan_beam_config_reconstructs_its_simulation():
    shutil.copy(CONFIG_DIRECTORY / "ct-fan-beam.yaml", ".")
    assert main(["run", "ct-fan-beam.yaml", *SOLVE.split(), "--model.rule", "100"]) == 0
    assert load_json("out/ct-fan-beam/phantom.json")["psnr"] > 19


def test_flat_field_of_rows_applies_with_explicit_axes():
    counts, flat, dark = simulate_fields(hb.Radon(32, ANGLES))
    np.savez("a.npz", counts=counts, flat=flat.mean(0), dark=dark[0], angles=ANGLES)
    fields = "--counts.flat a.npz:flat --counts.dark a.npz:dark --operator.angles a.npz:angles"
    assert run_command(f"--input a.npz:counts --axes YCX --operator CTScan {fields}") == 0
    assert compute_relative_error(hb.io.read("out/a.npz").transpose(0, 1), TRUTH[0]) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input a.npy", "operator.angles is required"),
        ("--input a.npy --operator.angles [0,90] --counts.binning 2", "counts.flat is required"),
        ("--input a.h5:[3]", "selects one view"),
        ("--input short.h5", "one number for each of 36 frames"),
    ],
)
def test_incomplete_scan_is_rejected(arguments, message, capsys):
    fields = simulate_fields(hb.Radon(32, ANGLES))
    write_exchange("a.h5", fields)
    write_exchange("short.h5", fields, ANGLES[1:])
    np.save("a.npy", np.ones((2, 8)))
    assert run_command(f"--operator CTScan {arguments}") == 2
    assert message in capsys.readouterr().err
