import os
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from tests.io.helpers import make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tif"


def write_imagej(path, array, axes, resolution=(1, 1), **metadata):
    tifffile.imwrite(
        path, array, imagej=True, resolution=resolution, metadata={"axes": axes, **metadata}
    )


def read_imagej_metadata(path):
    with tifffile.TiffFile(path) as file:
        return file.imagej_metadata


def read_coordinates(path):
    with tifffile.TiffFile(path) as file:
        coordinates = dict(file.series[0].coords)
        if file.is_ome:  # tifffile's coordinates ignore the position of the planes
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            plane = pixels.get("Plane", [{}])[0]
            for letter in "ZYX":
                factor = {"nm": 1e-3, "µm": 1}[plane.get(f"Position{letter}Unit", "µm")]
                coordinates[letter] += factor * plane.get(f"Position{letter}", 0)
        return coordinates


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"unit": "um", "spacing": 1.5}, (1.5, 0.25, 0.5)),
        ({"unit": "um"}, (1, 0.25, 0.5)),
        ({"unit": "micron", "spacing": 300, "zunit": "nm"}, (0.3, 0.25, 0.5)),
        ({"unit": "µm", "yunit": "mm"}, (1, 250, 0.5)),
    ],
)
def test_imagej_spacing_and_units(path, metadata, expected):
    write_imagej(path, array := make_pixels((6, 2, 5, 7)), "ZCYX", (2, 4), **metadata)
    assert io.read(path).tolist() == array.swapaxes(0, 1).tolist()
    result_path = write_result(path, path.parent)
    assert (
        io.load_record(path).spacing
        == io.load_record(result_path).spacing
        == pytest.approx(expected)
    )
    assert read_imagej_metadata(result_path).items() >= read_imagej_metadata(path).items()


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
def test_crop_keeps_the_coordinates_of_its_voxels(path, dialect):
    array = make_pixels((8, 9, 10))
    if dialect == "imagej":
        write_imagej(path, array, "ZYX", (10, 10), spacing=0.5, unit="um", xorigin=2)
    else:
        sizes = {
            "PhysicalSizeZ": 500,
            "PhysicalSizeZUnit": "nm",
            "PhysicalSizeY": 0.1,
            "PhysicalSizeX": 0.1,
        }
        tifffile.imwrite(path, array, ome=True, metadata={"axes": "ZYX", **sizes})
    source = f"{path}:[1::2, 3:, 4::3]"
    assert io.load_record(source).spacing == pytest.approx((1, 0.1, 0.3))
    whole, crop = read_coordinates(path), read_coordinates(write_result(source, path.parent))
    for letter, index in zip("ZYX", np.s_[1::2, 3:, 4::3], strict=True):
        np.testing.assert_allclose(crop[letter], whole[letter][index], atol=1e-6)


def test_section_through_a_stack_keeps_its_spacing(path):
    write_imagej(path, array := make_pixels((6, 5, 7)), "ZYX", (10, 10), spacing=0.5, unit="um")
    result = io.load_record(write_result(f"{path}:[:, 2]", path.parent))
    assert result.spacing == pytest.approx((0.5, 0.1))
    np.testing.assert_array_equal(result.array, array[:, 2])


@pytest.mark.parametrize("keep_dtype", [True, False])
def test_imagej_value_calibration_is_applied_and_written(path, keep_dtype):
    write_imagej(path, array := make_pixels((5, 7)), "YX", cf=0, c0=-1000.0, c1=0.5, vunit="HU")
    np.testing.assert_array_equal(io.read(path)[0], 0.5 * array - 1000)
    result_path = write_result(path, path.parent, keep_dtype=keep_dtype)
    assert torch.equal(io.read(result_path), io.read(path))
    if keep_dtype:
        np.testing.assert_array_equal(tifffile.imread(result_path), array, strict=True)
        assert read_imagej_metadata(result_path) == read_imagej_metadata(path)


def test_imagej_frame_interval_and_channel_display_follow_a_crop(path):
    tables = list(make_pixels((3, 3, 256), "u1"))
    write_imagej(
        path,
        make_pixels((4, 3, 5, 7)),
        "TCYX",
        finterval=2.0,
        LUTs=tables,
        Ranges=(0, 1, 0, 2, 0, 3),
        Info="note",
    )
    metadata = read_imagej_metadata(write_result(f"{path}:[::2, 1:]", path.parent))
    assert (metadata["finterval"], metadata["Ranges"], metadata["Info"]) == (
        4,
        (0, 2, 0, 3),
        "note",
    )
    np.testing.assert_array_equal(metadata["LUTs"], tables[1:])


def test_floating_imagej_colour_keeps_its_spacing_as_ome(path):
    write_imagej(path, make_pixels((5, 6, 7, 3), "u1"), "ZYXS", (2, 2), unit="micron", spacing=3)
    result = io.load_record(write_result(path, path.parent, keep_dtype=False))
    assert (result.axes, result.array.dtype, result.spacing) == ("ZYXS", "f4", (3, 0.5, 0.5))


def test_ome_channel_names_follow_a_crop(path):
    metadata = {"axes": "CYX", "Name": "well <1> & µ", "Channel": {"Name": ["DAPI", "A&B", "488"]}}
    tifffile.imwrite(
        path, make_pixels((3, 5, 7)), ome=True, photometric="minisblack", metadata=metadata
    )
    with tifffile.TiffFile(write_result(f"{path}:[1:]", path.parent)) as file:
        assert file.series[0].name == "well <1> & µ"
        assert list(file.series[0].coords["C"]) == ["A&B", "488"]


def test_ome_images_are_refused_together_and_selected_by_name_or_index(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        for index, plane in enumerate(planes := make_pixels((2, 5, 7))):
            sizes = {"PhysicalSizeX": index + 1, "PhysicalSizeY": 1}
            file.write(plane, metadata={"axes": "YX", "Name": f"well {index}", **sizes})
    with pytest.raises(InputError, match=r"several images.*1 is 'well 1'"):
        io.read(path)
    for name in ("1", "well 1"):
        record = io.load_record(f"{path}:{name}")
        assert (record.array.tolist(), record.spacing) == (planes[1].tolist(), (1, 2))


@pytest.mark.parametrize(("shape", "axes"), [((5, 7), "ZYX"), ((5, 6, 7), "TZYX")])
def test_stack_written_in_parts(path, shape, axes):
    for part in (array := make_pixels((3, *shape))):
        tifffile.imwrite(path, part, append=True)
    record = io.load_record(path)
    assert (record.axes, record.array.tolist()) == (axes, array.tolist())
    assert io.load_record(f"{path}:[1:, 2]").array.tolist() == array[1:, 2].tolist()


def test_thumbnail_is_skipped_and_other_sizes_are_refused(path):
    array = make_pixels((8, 8))
    for subfiletype in (1, 0):
        with tifffile.TiffWriter(path.with_stem(str(subfiletype))) as file:
            file.write(array[::4, ::4], subfiletype=subfiletype, metadata=None)
            file.write(array, metadata=None)
    assert io.read(path.with_stem("1")).tolist() == [array.tolist()]
    with pytest.raises(InputError, match="several images"):
        io.read(path.with_stem("0"))


@pytest.mark.parametrize("planarconfig", ["separate", "contig"])
def test_four_planes_that_tifffile_marked_as_rgba_are_all_kept(path, planarconfig):
    array = make_pixels((4, 6, 7) if planarconfig == "separate" else (6, 7, 4))
    tifffile.imwrite(path, array, photometric="rgb", planarconfig=planarconfig)
    assert io.read(path).shape == (4, 6, 7)
    np.testing.assert_array_equal(tifffile.imread(write_result(path, path.parent)), array)


def test_min_is_white_is_displayed_like_the_input(path):
    tifffile.imwrite(path, make_pixels((5, 7), "u1"), photometric="miniswhite")
    np.testing.assert_array_equal(Image.open(write_result(path, path.parent)), Image.open(path))


def test_descriptive_tags_are_kept(path):
    Image.fromarray(make_pixels((5, 7), "u1")).save(path, description="slide 3", artist="A. B.")
    tags = tifffile.TiffFile(write_result(path, path.parent)).pages[0].tags
    assert (tags["ImageDescription"].value, tags["Artist"].value) == ("slide 3", "A. B.")


@pytest.mark.parametrize("mode", ["YCbCr", "CMYK", "LAB"])
def test_colour_spaces_are_read_as_rgb(path, mode):
    rgb = Image.fromarray(make_pixels((6, 8, 3), "u1") // 2 + 64)
    if mode == "LAB":
        profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
        ImageCms.profileToProfile(rgb, *profiles, outputMode="LAB").save(path)
    else:
        rgb.convert(mode).save(path)
    result = Image.open(write_result(path, path.parent))
    assert result.mode == "RGB"
    np.testing.assert_allclose(np.asarray(result, float), rgb, atol=4)


def test_subsampled_ycbcr_is_upsampled_if_compressed_and_otherwise_refused(path):
    def write_blocks(data, compression):
        options = {"shape": (2, 2, 3), "dtype": "u1", "photometric": "ycbcr", "metadata": None}
        tifffile.imwrite(path, iter([data]), compression=compression, **options)
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))

    block = bytes([100, 110, 120, 130, 90, 200])  # four luma samples, then Cb and Cr
    write_blocks(zlib.compress(block), "zlib")
    expected = Image.new("YCbCr", (1, 1), (130, 90, 200)).convert("RGB").getpixel((0, 0))
    assert io.read(path)[:, 1, 1].tolist() == pytest.approx(expected, abs=1)
    write_blocks(2 * block, None)
    with pytest.raises(InputError, match="subsampling"):
        io.read(path)


def test_16_bit_cmyk_keeps_its_depth(path):
    cmyk = np.array([[[1, 2, 3, 0], [0, 65535, 13107, 13107]]], "u2")
    tifffile.imwrite(path, cmyk, photometric="separated")
    assert io.load_record(path).array.tolist() == [[[65534, 65533, 65532], [52428, 0, 41942]]]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg", "tile": (16, 16)},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "zlib", "planarconfig": "separate", "tile": (16, 32)},
        {"byteorder": ">", "bigtiff": True},
    ],
)
def test_region_of_a_colour_stack_matches_tifffile(path, options):
    is_planar = "planarconfig" in options
    array = make_pixels((2, 3, 40, 50) if is_planar else (2, 40, 50, 3), "u1")
    tifffile.imwrite(path, array, photometric="rgb", **options)
    expected = np.moveaxis(tifffile.imread(path), 1 if is_planar else 3, 3)
    region = io.load_record(f"{path}:[1, 5::3, 13:, 1:]").array
    np.testing.assert_array_equal(region, expected[1, 5::3, 13:, 1:])


def test_truncated_imagej_stack_is_refused(path):
    write_imagej(path, make_pixels((12, 8, 8)), "ZYX")
    os.truncate(path, path.stat().st_size // 3)
    with pytest.raises(InputError, match="truncated"):
        io.read(path)
