"""`hbmap run` on series of MRI scans, against each scan alone or the truth."""

from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error
from tests.commands import CONFIG_DIRECTORY, load_json
from tests.ismrmrd_files import create_readout, write_ismrmrd
from tests.mri_scans import (
    create_anatomy,
    create_birdcage_maps,
    create_line_mask,
    create_spokes,
    score_magnitude,
    simulate_cartesian,
    simulate_trajectory,
)
from torch_hbmap.cli import main

TRUTH = torch.stack([create_anatomy("coins", 24), create_anatomy("camera", 24)])
MAPS = torch.stack([create_birdcage_maps(4, 24, 24), create_birdcage_maps(4, 24, 24).mT])
MASK = create_line_mask(24, 12)
KSPACE = simulate_cartesian(MAPS * TRUTH[:, None], MASK, 0.005)
NON_CARTESIAN_CONFIG = str(CONFIG_DIRECTORY / "mri-non-cartesian.yaml")


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_scan(source, *arguments, config="--operator=MRIScan"):
    options = "--sigma 1 --model.rule 0.002 --model.tol 0.01 --figure false --output out"
    return main(["run", config, "--input", source, *options.split(), *arguments])


def solve_alone(kspace, operator=None):
    operator = operator or hb.MRI.from_kspace(kspace[None])
    return hb.reconstruct(kspace[None], operator, 1.0, rule=0.002, tol=0.01).x[0, 0]


def write_bart(name, values, dimensions):
    """Write `values`, whose axes are BART's `dimensions` in ascending order."""
    sizes = dict(zip(dimensions, values.shape, strict=True))
    text = " ".join(str(sizes.get(dimension, 1)) for dimension in range(16))
    Path(f"{name}.hdr").write_text(f"# Dimensions\n{text}\n")
    values.cfloat().numpy().T.tofile(f"{name}.cfl")


def read_bart_sizes(name):
    sizes = Path(f"{name}.hdr").read_text().splitlines()[1].split()
    return {dimension: int(size) for dimension, size in enumerate(sizes) if size != "1"}


def test_bart_echoes_and_slices_are_solved_alone():
    kspace = torch.stack([KSPACE, 0.5j * KSPACE, 0 * KSPACE])
    write_bart("a", kspace.permute(3, 4, 2, 0, 1), (0, 1, 3, 5, 13))
    assert run_scan("a.cfl") == 0
    assert read_bart_sizes("out/a") == {0: 24, 1: 24, 5: 3, 13: 2}
    x = hb.io.read("out/a.cfl").view(3, 2, 24, 24)
    assert compute_relative_error(x[1, 0], solve_alone(kspace[1, 0])) < 1e-3
    assert compute_relative_error(x[0, 1], solve_alone(kspace[0, 1])) < 1e-3
    assert not x[2].any()


def test_given_maps_are_matched_to_their_slices(capsys):
    write_bart("a", KSPACE.permute(2, 3, 1, 0), (0, 1, 3, 13))
    write_bart("maps", MAPS.permute(2, 3, 1, 0), (0, 1, 3, 13))
    np.save("maps.npy", MAPS)
    np.save("three.npy", MAPS[[0, 1, 0]])
    for maps in ("maps.cfl", "maps.npy"):
        assert run_scan("a.cfl", "--operator.maps", maps) == 0
        expected = solve_alone(KSPACE[1], hb.MRI(MASK, MAPS[1]))
        assert compute_relative_error(hb.io.read("out/a.cfl")[1], expected) < 1e-3
    assert run_scan("a.cfl", "--operator.maps", "three.npy") == 2
    assert "maps has 3 sets" in capsys.readouterr().err


@pytest.mark.parametrize("coils", [slice(None), 0])
def test_fastmri_slices_are_solved_alone(coils):
    with h5py.File("a.h5", "w") as file:
        file.update(kspace=KSPACE[:, coils], reconstruction_rss=TRUTH, ismrmrd_header="<header/>")
    assert run_scan("a.h5", "--figure", "true") == 0
    expected = solve_alone(KSPACE[1, coils].view(-1, 24, 24))
    assert compute_relative_error(hb.io.read("out/a.h5")[1], expected) < 1e-3
    assert len(load_json("out/a.json")["lam"]) == 2


def test_separate_reference_scan_gives_only_the_maps():
    reference, readouts = simulate_cartesian(3j * MAPS * TRUTH.sqrt()[:, None], MASK, 0.005), []
    for index, line in np.ndindex(2, 24):
        counters = {"slice": index, "kspace_encode_step_1": line}
        if line % 2 == 0:
            readouts.append(create_readout(KSPACE[index, :, line], **counters))
        if 6 <= line < 18:
            flag = ismrmrd.ACQ_IS_PARALLEL_CALIBRATION
            readouts.append(create_readout(reference[index, :, line], flag, **counters))
    write_ismrmrd("a.mrd", readouts, (1, 24, 24), mode="separate")
    assert run_scan("a.mrd") == run_scan("a.mrd:[1]", "--output", "one") == 0
    x = hb.io.read("out/a.h5")
    assert score_magnitude(x, TRUTH) > 30
    torch.testing.assert_close(hb.io.read("one/a.h5"), x[1])


def test_noise_scan_whitens_the_coils():
    deviations = torch.tensor([0.1, 0.002, 0.03, 0.005])[:, None, None]
    kspace = simulate_cartesian(MAPS[0] * TRUTH[0], MASK, deviations)
    noise = simulate_cartesian(torch.zeros(4, 24, 24), torch.ones(24, 24), deviations, seed=1)
    readouts = [create_readout(noise.flatten(1), ismrmrd.ACQ_IS_NOISE_MEASUREMENT)]
    readouts += [create_readout(kspace[:, line], kspace_encode_step_1=line) for line in range(24)]
    write_ismrmrd("a.h5", readouts, (1, 24, 24))
    assert run_scan("a.h5") == 0
    unwhitened = score_magnitude(solve_alone(kspace), TRUTH[0])
    assert score_magnitude(hb.io.read("out/a.h5"), TRUTH[0]) > unwhitened + 3


def test_ismrmrd_frames_have_their_own_trajectories(capsys):
    readouts = []
    for index, spokes in enumerate([create_spokes(16, 24), create_spokes(20, 24, first_spoke=16)]):
        kspace = simulate_trajectory(MAPS[index] * TRUTH[index], spokes, 0.005)
        pairs = zip(kspace.unbind(1), spokes.flip(-1) / 24, strict=True)
        readouts += [create_readout(y, trajectory=k, repetition=index) for y, k in pairs]
    write_ismrmrd("a.h5", readouts, (1, 24, 24), kind="radial")
    assert run_scan("a.h5", "--figure", "true", config=NON_CARTESIAN_CONFIG) == 0
    assert score_magnitude(hb.io.read("out/a.h5"), TRUTH) > 29
    assert run_scan("a.h5") == 2
    assert "NonCartesianMRIScan" in capsys.readouterr().err


def test_bart_trajectory_gives_the_shape_and_the_orientation(capsys):
    spokes = torch.stack([create_spokes(16, 24), create_spokes(16, 24, first_spoke=16)])
    scans = zip(MAPS * TRUTH[:, None], spokes, strict=True)
    kspace = torch.stack([simulate_trajectory(*scan, 0.005) for scan in scans])
    write_bart("a", kspace.permute(3, 2, 1, 0), (1, 2, 3, 10))
    write_bart("traj", torch.nn.functional.pad(spokes, (0, 1)).permute(3, 2, 1, 0), (0, 1, 2, 10))
    assert run_scan("a.cfl", "--operator.trajectory", "traj.cfl", config=NON_CARTESIAN_CONFIG) == 0
    assert read_bart_sizes("out/a") == {0: 24, 1: 24, 10: 2}
    assert score_magnitude(hb.io.read("out/a.cfl"), TRUTH) > 29
    assert run_scan("a.cfl", config=NON_CARTESIAN_CONFIG) == 2
    assert "operator.trajectory" in capsys.readouterr().err


def test_non_cartesian_operator_works_from_plain_arrays():
    spokes = create_spokes(16, 24)
    kspace = simulate_trajectory(MAPS[0] * TRUTH[0], spokes, 0.005)
    np.savez("a.npz", kspace=kspace, trajectory=spokes, maps=MAPS[0])
    options = "--axes CYX --shape [24,24] --operator.trajectory a.npz:trajectory"
    options += " --operator.maps a.npz:maps"
    assert run_scan("a.npz:kspace", *options.split(), config="--operator=NonCartesianMRI") == 0
    expected = solve_alone(kspace, hb.NonCartesianMRI(spokes, (24, 24), MAPS[0]))
    assert compute_relative_error(hb.io.read("out/a.npz"), expected) < 1e-3
