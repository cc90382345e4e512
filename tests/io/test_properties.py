import os

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.io.helpers import SRGB_PROFILE, make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError

SETTINGS = settings(derandomize=True, deadline=None, max_examples=15, database=None)


def write_png(path, array, steps):
    if array.dtype == "u2":  # Pillow cannot write 16-bit colour
        path.write_bytes(imagecodecs.png_encode(array, iccprofile=SRGB_PROFILE))
    else:
        write_with_pillow(path, array, steps)


def write_with_pillow(path, array, steps):
    Image.fromarray(array).save(
        path, dpi=(300 / steps[1], 300 / steps[0]), icc_profile=SRGB_PROFILE
    )


def write_plain_tiff(path, array, steps):
    options = {"photometric": "minisblack", "compression": "zlib", "rowsperstrip": 2}
    tifffile.imwrite(path, array, metadata={"axes": "ZYX", "sample": "a"}, **options)


def write_imagej(path, array, steps):
    metadata = {"axes": "ZYX", "spacing": steps[0], "unit": "um", "Info": "note"}
    tifffile.imwrite(
        path, array, imagej=True, resolution=(1 / steps[2], 1 / steps[1]), metadata=metadata
    )


def write_ome(path, array, steps):
    sizes = {f"PhysicalSize{letter}": step for letter, step in zip("ZYX", steps, strict=True)}
    tifffile.imwrite(path, array, photometric="minisblack", metadata={"axes": "ZYX", **sizes})


def write_nifti(path, array, steps):
    nibabel.Nifti1Image(array, np.diag([*steps, 1])).to_filename(path)


def write_hdf5(path, array, steps):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/y", data=array).attrs.update(element_size_um=steps, note="a")


def write_bart(path, array, steps):
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
    array.T.tofile(path)


#: For each file name: an independent writer, the dtypes, and whether the file stores the steps.
FORMATS = {
    "x.png": (write_png, ["u1", "u2"], False),
    "x.jpg": (write_with_pillow, ["u1"], False),
    "x.bmp": (write_with_pillow, ["u1"], False),
    "pillow.tif": (write_with_pillow, ["u1"], False),
    "plain.tif": (write_plain_tiff, ["u1", "i4", "f8"], False),
    "imagej.tif": (write_imagej, ["u1", "u2", "f4"], True),
    "x.ome.tif": (write_ome, ["i2", "f8"], True),
    "x.nii": (write_nifti, ["i2", "f4", "c8"], True),
    "x.nii.gz": (write_nifti, ["u1", "f8"], True),
    "x.h5": (write_hdf5, ["u2", "f4", "c16"], True),
    "x.cfl": (write_bart, ["c8"], False),
    "x.npy": (lambda path, array, _: np.save(path, array), ["i2", "f8", "c8"], False),
    "x.npz": (lambda path, array, _: np.savez(path, y=array), ["i2", "f8", "c8"], False),
    "x.pt": (lambda path, array, _: torch.save(torch.tensor(array), path), ["i2", "c8"], False),
    "x.mat": (
        lambda path, array, _: scipy.io.savemat(path, {"y": array}),
        ["i2", "f8", "c8"],
        False,
    ),
}


@pytest.fixture(scope="module", params=FORMATS)
def path(request, tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / request.param


def draw_file(data, path):
    """Write a random file, and return its array, its axes and its steps if it stores them."""
    write, dtypes, has_steps = FORMATS[path.name]
    is_picture = write in (write_png, write_with_pillow)
    shape = data.draw(st.tuples(*[st.integers(2, 7)] * 3))
    shape = (*shape[:2], 3) if is_picture else shape
    dtype, seed = data.draw(st.sampled_from(dtypes)), data.draw(st.integers(0, 9))
    if np.dtype(dtype).kind in "iu":
        array = (make_pixels(shape, dtype, seed) % np.int64(2**16)).astype(dtype)
    else:
        real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
        array = (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)
    steps = data.draw(st.tuples(*[st.sampled_from([0.25, 0.5, 2.0])] * 3))
    write(path, array, steps)
    array = np.asarray(Image.open(path)) if path.suffix == ".jpg" else array
    return array, "YXS" if is_picture else "ZYX", steps if has_steps else None


def get_invariant_metadata(record):
    """Return the metadata that neither cropping nor writing may change."""
    metadata = record.metadata
    attributes = {k: v for k, v in metadata.attributes.items() if k != "element_size_um"}
    return record.suffix, metadata.name, metadata.icc_profile, attributes


def get_steps(record):
    return [axis.step or 1 for axis in record.array_axes]


@SETTINGS
@given(data=st.data())
def test_write_then_read_keeps_values_and_metadata(path, data):
    array, axes, steps = draw_file(data, path)
    record = io.load_record(path).with_axes(axes)
    result = io.load_record(write_result(path, path.parent, axes=axes)).with_axes(axes)
    np.testing.assert_array_equal(result.array, array, strict=True)
    assert result.spacing == record.spacing == steps
    assert get_steps(result) == pytest.approx(get_steps(record), rel=1e-3)
    assert get_invariant_metadata(result) == get_invariant_metadata(record)


@SETTINGS
@given(data=st.data())
def test_crop_has_the_metadata_of_the_whole(path, data):
    array, axes, steps = draw_file(data, path)
    index = [slice(None, None, 1)] * 3
    for axis, size in enumerate(array.shape[: len(axes.removesuffix("S"))]):
        stride = data.draw(st.integers(1, size - 1))
        start = data.draw(st.integers(0, size - 1 - stride))
        is_reversed = data.draw(st.booleans())
        index[axis] = (
            slice(-1 - start, None, -stride) if is_reversed else slice(start, None, stride)
        )
    source = f"{path}:[{','.join(f'{entry.start or 0}::{entry.step}' for entry in index)}]"
    whole, crop = io.load_record(path), io.load_record(source)
    assert crop.axes == whole.axes
    expected = steps and tuple(step * abs(k.step) for step, k in zip(steps, index, strict=True))
    for record in (crop, io.load_record(write_result(source, path.parent, axes=axes))):
        np.testing.assert_array_equal(record.array, array[tuple(index)], strict=True)
        assert record.with_axes(axes).spacing == pytest.approx(expected)
        assert get_invariant_metadata(record) == get_invariant_metadata(whole)


@settings(SETTINGS, max_examples=40)
@given(data=st.data())
def test_truncated_file_is_refused_or_read_whole(path, data):
    draw_file(data, path)
    whole, size = io.load_record(path), path.stat().st_size
    lost_count = data.draw(st.integers(1, size) | st.integers(1, min(size, 40)))
    os.truncate(path, size - lost_count)
    try:
        record = io.load_record(path)
    except InputError:
        return
    np.testing.assert_array_equal(record.array, whole.array, strict=True)
    assert (record.axes, get_steps(record)) == (whole.axes, get_steps(whole))
    assert get_invariant_metadata(record) == get_invariant_metadata(whole)
