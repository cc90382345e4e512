import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from tests.io.helpers import SRGB_PROFILE, make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError


@pytest.mark.parametrize("name", ["x.PNG", "x.tif", "x.bmp"])
def test_palette_gives_colours(tmp_path, name):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.save(tmp_path / name)
    assert io.read(tmp_path / name).tolist() == [[[10, 40]], [[20, 50]], [[30, 60]]]


@pytest.mark.parametrize("name", ["x.png", "x.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_and_alpha_dropped(tmp_path, name, orientation):
    image = Image.fromarray(make_pixels((4, 6, 4), "u1"))
    (exif := image.getexif())[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))[..., :3]
    image.save(tmp_path / name, exif=exif, dpi=(100, 200))
    np.testing.assert_array_equal(io.load_record(tmp_path / name).array, expected)
    crop = io.load_record(f"{tmp_path / name}:[1:3, 1::2]")
    np.testing.assert_array_equal(crop.array, expected[1:3, 1::2])
    dpi = Image.open(write_result(tmp_path / name, tmp_path)).info["dpi"]
    assert tuple(map(float, dpi)) == pytest.approx(
        (100, 200) if orientation < 5 else (200, 100), abs=0.1
    )


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif"])
@pytest.mark.parametrize("keep_dtype", [True, False])
def test_resolution_and_profile_follow_a_strided_crop(tmp_path, name, keep_dtype):
    Image.fromarray(make_pixels((8, 8, 3), "u1")).save(
        tmp_path / name, dpi=(600, 300), icc_profile=SRGB_PROFILE
    )
    path = write_result(f"{tmp_path / name}:[1:, ::2]", tmp_path, keep_dtype=keep_dtype)
    if path.suffix == ".png":
        dpi, profile = (Image.open(path).info[key] for key in ("dpi", "icc_profile"))
    else:
        with tifffile.TiffFile(path) as file:
            dpi, profile = file.pages[0].get_resolution("inch"), file.pages[0].iccprofile
    assert dpi == pytest.approx((300, 300), abs=0.1)
    assert profile == SRGB_PROFILE


def test_gamma_and_text_are_kept(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", (45455).to_bytes(4))
    info.add_text("Author", "Zoë λ")
    Image.fromarray(make_pixels((4, 4))).save(tmp_path / "x.png", pnginfo=info)
    result = Image.open(write_result(tmp_path / "x.png", tmp_path))
    assert (result.info["gamma"], result.text) == (0.45455, {"Author": "Zoë λ"})


def test_one_colour_channel_drops_the_colour_profile(tmp_path):
    Image.fromarray(pixels := make_pixels((4, 4, 3), "u1")).save(
        tmp_path / "x.png", icc_profile=SRGB_PROFILE
    )
    result = Image.open(write_result(f"{tmp_path}/x.png:[:, :, 1]", tmp_path))
    np.testing.assert_array_equal(result, pixels[..., 1])
    assert "icc_profile" not in result.info


def test_animation_is_refused(tmp_path):
    first, second = map(Image.fromarray, make_pixels((2, 4, 4), "u1"))
    first.save(tmp_path / "x.png", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="2 frames"):
        io.read(tmp_path / "x.png")
