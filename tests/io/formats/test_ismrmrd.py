"""The ISMRMRD reader, on files from the reference library."""

import ismrmrd
import numpy as np
import pytest
import sigpy
import torch

from tests.catalogue import draw_normal
from tests.ismrmrd_files import create_readout, write_ismrmrd
from tests.mri_scans import create_spokes
from torch_hbmap import io

KSPACE = draw_normal(2, 3, 2, 6, 8, dtype=torch.complex64).numpy()


def test_readouts_are_sorted_by_their_counters(tmp_path):
    readouts = [create_readout(np.ones((2, 8)), ismrmrd.ACQ_IS_NAVIGATION_DATA)]
    for slice_index, line, echo, average in np.ndindex(3, 6, 2, 2):
        samples = KSPACE[echo, slice_index, :, line] + (-1) ** average
        flags = [ismrmrd.ACQ_IS_REVERSE] * echo
        counters = {"slice": slice_index, "contrast": echo, "average": average}
        samples = samples[:, ::-1] if echo else samples
        readouts.append(create_readout(samples, *flags, kspace_encode_step_1=line, **counters))
    write_ismrmrd(tmp_path / "a.mrd", readouts[::-1], (1, 6, 8))
    record = io.load_record(tmp_path / "a.mrd").with_axes(None)
    assert record.axes == "TTCYX"
    np.testing.assert_allclose(record.array, KSPACE, atol=1e-6)
    np.testing.assert_allclose(io.read(f"{tmp_path}/a.mrd:dataset[1, 2]"), KSPACE[1, 2], atol=1e-6)


def test_partial_fourier_volume_is_centred(tmp_path):
    expected = KSPACE[:, :, 0].copy()
    expected[:, :, :2] = expected[..., :3] = 0
    readouts = [
        create_readout(
            expected[:, plane, line + 2, 3:],
            center_sample=1,
            kspace_encode_step_1=line,
            kspace_encode_step_2=plane,
        )
        for plane, line in np.ndindex(3, 4)
    ]
    write_ismrmrd(tmp_path / "a.h5", readouts, (3, 6, 8), centre=1)
    record = io.load_record(tmp_path / "a.h5").with_axes(None)
    np.testing.assert_array_equal(record.array, expected)
    assert record.spacing == (5000, 2000, 2000)


def test_readout_oversampling_is_removed(tmp_path):
    images = KSPACE[0, 0]
    oversampled = sigpy.fft(sigpy.resize(images, (2, 6, 16)), axes=(1, 2))
    readouts = [create_readout(oversampled[:, k], kspace_encode_step_1=k) for k in range(6)]
    write_ismrmrd(tmp_path / "a.h5", readouts, (1, 6, 8), oversampling=2)
    np.testing.assert_allclose(
        io.read(tmp_path / "a.h5"), sigpy.fft(images, axes=(1, 2)), atol=1e-5
    )


@pytest.mark.parametrize("scale", [1, 1 / 16, np.pi / 8, 1 / 0.032])
def test_trajectory_is_converted_to_cycles_per_field_of_view(tmp_path, scale):
    spokes = create_spokes(5, 16).numpy()
    readouts = [create_readout(np.ones((2, 32)), trajectory=scale * k[:, ::-1]) for k in spokes]
    write_ismrmrd(tmp_path / "a.h5", readouts, (1, 16, 16), kind="radial")
    header = io.load_record(tmp_path / "a.h5").metadata.header
    np.testing.assert_allclose(header.trajectory[0], spokes, atol=1e-5)


@pytest.mark.parametrize(
    ("readout", "kind", "message"),
    [
        (create_readout(np.ones((2, 8))), "epi", "store no coordinates"),
        (create_readout(np.ones((2, 8)), kspace_encode_step_1=9), "cartesian", "has 8 lines"),
        (create_readout(np.ones((2, 12))), "cartesian", "does not fit"),
        (create_readout(np.ones((2, 8)), ismrmrd.ACQ_IS_NOISE_MEASUREMENT), "cartesian", "no imag"),
        (create_readout(np.ones((2, 8)), trajectory=np.full((8, 2), 20)), "spiral", "known unit"),
    ],
)
def test_unusable_scan_is_rejected(tmp_path, readout, kind, message):
    write_ismrmrd(tmp_path / "a.h5", [readout], (1, 8, 8), kind=kind)
    with pytest.raises(ValueError, match=message):
        io.read(tmp_path / "a.h5")
