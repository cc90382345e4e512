import tracemalloc

import h5py
import nibabel
import numpy as np
import pytest
import tifffile

from tests.io.helpers import make_pixels
from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.io import regions

SHAPE = (12, 256, 256)


def write_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=array, chunks=(1, 32, 32), compression="gzip")


def write_nifti(path, array):
    nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)


def write_bart(path, array):
    path.with_suffix(".hdr").write_text("# Dimensions\n12 256 256\n")
    array.astype("c8").T.tofile(path)


WRITERS = {
    "x.npy": np.save,
    "x.h5": write_hdf5,
    "x.nii": write_nifti,
    "x.nii.gz": write_nifti,
    "x.cfl": write_bart,
    "contiguous.tif": tifffile.imwrite,
    "strips.tif": lambda path, array: tifffile.imwrite(
        path, array, compression="zlib", rowsperstrip=8
    ),
    "tiles.tif": lambda path, array: tifffile.imwrite(
        path, array, compression="zlib", tile=(32, 32)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_only_the_region_is_decoded_and_counts_against_the_limit(tmp_path, monkeypatch, name):
    array = make_pixels(SHAPE, "u1").astype("f8")
    WRITERS[name](tmp_path / name, array)
    monkeypatch.setattr(regions, "MAX_VALUE_COUNT", 4096)
    with pytest.raises(InputError, match=r"shape \(12, 256, 256\) exceeds the limit of 4096"):
        io.read(tmp_path / name)
    with io.open_reader(tmp_path / name) as reader:
        assert reader.shape == SHAPE
        tracemalloc.start()
        region = reader[7, 20:50, 70:40:-3]
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert region.dtype == reader.dtype
    np.testing.assert_array_equal(region, array[7, 20:50, 70:40:-3])
    assert peak_bytes < array.nbytes / 5


def test_region_of_a_dataset_beyond_the_limit(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (10**6, 10**6), "f4", chunks=(8, 8))[5, :2] = 3, 4
    assert io.read(f"{tmp_path}/x.h5:x[5, :3]").tolist() == [3, 4, 0]
    with pytest.raises(InputError, match="exceeds the limit"):
        io.read(tmp_path / "x.h5")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("a", "entry 'a'"),
        ("1:2:3:4", "entry '1:2:3:4'"),
        ("0, 0, 0", "3 entries"),
        ("2", "selects nothing along axis 0"),
        (":, 5:", "selects nothing along axis 1"),
        ("::0", "selects nothing"),
    ],
)
def test_invalid_index_names_its_cause(tmp_path, index, message):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    with pytest.raises(InputError, match=message):
        io.read(f"{tmp_path}/x.npy:[{index}]")


def test_ellipsis_and_negative_index(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6).reshape(2, 3))
    assert io.read(f"{tmp_path}/x.npy:[..., -1]").tolist() == [2, 5]


def test_exception_of_the_caller_is_not_reported_as_a_damaged_file(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2))
    with pytest.raises(ZeroDivisionError), io.open_reader(tmp_path / "x.npy"):
        raise ZeroDivisionError
