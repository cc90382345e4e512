import numpy as np
import pytest
import tifffile
import torch

from tests.io.helpers import make_pixels
from torch_hbmap import io
from torch_hbmap.core.errors import InputError

NAMES = ("camera", "coins", "moon", "brick", "text", "gravel")


def add_noise(array, sigma=15):
    return (array + np.random.default_rng(0).normal(0, sigma, array.shape)).astype("f4")


@pytest.fixture(scope="module")
def photographs():
    images = (io.read(f"skimage:{name}")[None, :1] for name in NAMES)
    return torch.cat([torch.nn.functional.adaptive_avg_pool2d(x, 64)[0] for x in images]).numpy()


def test_possible_colour_axis_is_refused_with_the_choices():
    record = io.Record(make_pixels((8, 9, 3)), ".npy")
    with pytest.raises(InputError, match="CYX, YXC or ZYX"):
        record.with_axes(None)
    assert record.with_axes("yxc").image.shape == (3, 8, 9)


@pytest.mark.parametrize("axes", ["YX", "CCC", "YXQ"])
def test_invalid_axes_are_refused(axes):
    with pytest.raises(InputError, match=f"axes='{axes}'"):
        io.Record(make_pixels((8, 9, 3)), ".npy").with_axes(axes)


@pytest.mark.parametrize(("axis", "axes"), [(0, "CYX"), (2, "YXC")])
def test_unrelated_planes_are_refused_until_axes_are_given(photographs, axis, axes):
    record = io.Record(np.moveaxis(add_noise(photographs), 0, axis), ".npy")
    with pytest.raises(InputError, match=f"unrelated.*set axes to {axes}"):
        record.with_axes(None)
    assert record.with_axes(axes).image.shape == (6, 64, 64)
    assert record.with_axes("ZYX").image.shape == (1, *record.array.shape)


def test_unrelated_tiff_pages_are_refused_unless_the_file_names_their_axis(photographs, tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", add_noise(photographs))
    with pytest.raises(InputError, match="unrelated"):
        io.load_record(tmp_path / "x.tif").with_axes(None)
    tifffile.imwrite(tmp_path / "x.tif", add_noise(photographs), metadata={"axes": "ZYX"})
    assert io.load_record(tmp_path / "x.tif").image.shape == (1, 6, 64, 64)


@pytest.mark.parametrize("sigma", [0, 15, 1000])
def test_volume_is_accepted_at_any_noise_level(photographs, sigma):
    volume = np.stack([np.roll(photographs[0], shift, 1) for shift in range(8)])
    assert io.Record(add_noise(volume, sigma), ".npy").with_axes(None).axes == "ZYX"


def test_multi_coil_kspace_needs_axes():
    record = io.Record(make_pixels((8, 16, 16)).astype("c8"), ".npy")
    with pytest.raises(InputError, match="coils or slices"):
        record.with_axes(None)
    assert record.with_axes("CYX").image.shape == (8, 16, 16)
