import h5py
import pytest

from tests.io.helpers import make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError


def test_attributes_and_voxel_size_follow_a_crop(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.attrs["instrument"] = "confocal"
        dataset = file.create_dataset("scan/image", data=make_pixels((3, 8, 8)))
        dataset.attrs.update(units="counts", element_size_um=[0.5, 0.1, 0.1], link=file["scan"].ref)
        dataset.dims[2].label = "x"
    assert io.load_record(tmp_path / "x.h5").with_axes(None).spacing == (0.5, 0.1, 0.1)
    with h5py.File(write_result(f"{tmp_path}/x.h5:[1, ::2]", tmp_path)) as file:
        dataset = file["scan/image"]
        assert (file.attrs["instrument"], dataset.attrs["units"]) == ("confocal", "counts")
        assert dataset.attrs["element_size_um"].tolist() == [0.2, 0.1]
        assert [dimension.label for dimension in dataset.dims] == ["", "x"]
        assert "link" not in dataset.attrs


def test_dimension_labels_name_the_axes(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=make_pixels((8, 9, 3)))
        for dimension, label in zip(dataset.dims, "yxc", strict=True):
            dimension.label = label
    record = io.load_record(tmp_path / "x.h5")
    assert (record.values.shape, record.image.shape) == ((8, 9, 3), (3, 8, 9))


@pytest.mark.parametrize("name", ["", "a/data", "z/hard", "/z/soft", "z/relative", "group/data"])
def test_links_within_the_file_are_followed(tmp_path, name):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["a/data"] = [1, 2]
        file["z/hard"] = file["a/data"]
        file["z/soft"] = h5py.SoftLink("/a/data")
        file["z/relative"] = h5py.SoftLink("soft")
        file["group"] = h5py.SoftLink("/a")
    assert io.read(f"{tmp_path}/x.h5:{name}").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("external/x", "link to the file"),
        ("indirect", "link to the file"),
        ("cycle", "no numeric"),
        ("raw", "no numeric"),
    ],
)
def test_links_out_of_the_file_and_cycles_are_refused(tmp_path, name, message):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [1, 2]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["external"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
        file["indirect"] = h5py.SoftLink("/external/x")
        file["cycle"] = h5py.SoftLink("/cycle")
        file.create_dataset("raw", (4,), "u1", external=[(str(tmp_path / "other.h5"), 0, 4)])
    with pytest.raises(InputError, match=message):
        io.read(f"{tmp_path}/x.h5:{name}")
