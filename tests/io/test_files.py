import os
import pickle

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from PIL import Image, ImageOps

from tests.io.helpers import make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt", ".mat", ".h5"])
def test_suffix_is_case_insensitive(tmp_path, suffix):
    array = make_pixels((5, 1, 7), "i2")
    path = io.save_record(tmp_path / "x", io.Record(array, suffix))
    record = io.load_record(path.rename(path.with_suffix(suffix.upper())))
    np.testing.assert_array_equal(record.array, array, strict=True)
    assert record.image.shape == (1, 5, 7)


def test_several_arrays_are_listed_and_selected_by_name(tmp_path):
    arrays = {"first": np.arange(6.0).reshape(2, 3), "second": np.ones((2, 2))}
    np.savez(tmp_path / "x.npz", **arrays)
    scipy.io.savemat(tmp_path / "x.mat", arrays | {"note": "text"})
    torch.save({key: torch.tensor(value) for key, value in arrays.items()}, tmp_path / "x.pt")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update(arrays)
    paths = io.find(tmp_path)
    assert len(paths) == 4
    for path in paths:
        with pytest.raises(InputError, match=r"several arrays\. Choose from first, second, as"):
            io.read(path)
        assert io.read(f"{path}:first[::-1, 1]").tolist() == [4, 1]


@pytest.mark.parametrize("suffix", io.formats.FORMATS)
@pytest.mark.parametrize("content", [b"", b"text, not an image" * 40])
def test_file_of_another_content_raises_input_error(tmp_path, suffix, content):
    (path := tmp_path / f"x{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=f"x{suffix} cannot be read"):
        io.read(path)


def test_missing_file_raises_input_error_and_file_not_found(tmp_path):
    for function in (io.read, io.find):
        with pytest.raises(InputError, match=r"missing\.png") as error:
            function(tmp_path / "missing.png")
        assert isinstance(error.value, FileNotFoundError)


def test_glob_treats_existing_directory_as_literal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d [2]", "d 2"):
        (tmp_path / name).mkdir()
        np.save(f"{name}/x.npy", np.ones(2))
    assert io.find(tmp_path / "d [2]/*.npy") == [tmp_path / "d [2]/x.npy"]
    assert list(map(str, io.find("d [0-9]/*.npy"))) == ["d 2/x.npy"]


def test_no_reader_unpickles(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    np.save(tmp_path / "x.npy", np.array([Payload()]))
    np.savez(tmp_path / "x.npz", np.array([Payload()]))
    torch.save(Payload(), tmp_path / "x.pt")
    (tmp_path / "y.npy").write_bytes(pickle.dumps(Payload()))
    for path in io.find(tmp_path):
        with pytest.raises(InputError, match="cannot be read"):
            io.read(path)
    assert not (tmp_path / "executed").exists()


def test_public_files_match_their_libraries_and_round_trip(data, tmp_path):
    directory = data / "formats"
    for path in io.find(directory / "*/*"):
        if path.name.startswith(("array_", "partial_")):
            continue
        record = io.load_record(path)
        assert torch.equal(io.read(write_result(path, tmp_path)), record.values)
        if path.suffix == ".jpg":
            expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
            np.testing.assert_array_equal(record.array, expected)
        if ".nii" in path.suffixes:
            np.testing.assert_allclose(record.array, nibabel.load(path).get_fdata(), rtol=1e-6)
    for version in ("6", "7", "7.3"):
        values = io.read(directory / f"mat/complex_v{version}.mat").tolist()
        assert values == [[1, -1, 1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j, 1j]]
        cube = io.read(f"{directory}/mat/array_v{version}.mat:a2x2x2")
        assert cube.tolist() == scipy.io.loadmat(directory / "mat/array_v7.mat")["a2x2x2"].tolist()
    assert io.read(directory / "png/basn2c16.png").max() == 65535
    assert io.read(directory / "imagej/32x32x6x12-IJ-LUT.tif").shape == (72, 32, 32)
    assert io.read(data / "mri_brain/full.cfl").shape == (8, 230, 180)
