import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from torch_hbmap.experiments.crops import CropDataset

NORMALIZED_IMAGE = np.random.default_rng(0).permutation(256).reshape(16, 16) / 255
# The dtype, and the values that correspond to 0 and 1.
ENCODINGS = [
    ("uint8", 0, 255),
    ("uint16", 0, 65535),
    ("uint16", 1000, 1255),
    ("int16", -1020, 1020),
    ("float32", 0, 1),
    ("float32", 0, 255),
    ("float64", 0, 1e-6),
]
PHOTOMETRIC_TRANSFORMS = [
    v2.ColorJitter(brightness=(0.7, 0.7), contrast=(0.8, 0.8)),
    v2.RandomInvert(p=1),
    v2.RandomSolarize(0.5, p=1),
    v2.GaussianNoise(mean=0.1, sigma=0),
    v2.RandomApply([v2.RandomInvert(p=1)], p=1),
]


def transform_array(directory, array, transforms, **options):
    np.save(directory / "image.npy", array)
    return CropDataset([str(directory / "image.npy")], transforms, 0, **options)[0].image


@pytest.mark.parametrize(("dtype", "low", "high"), ENCODINGS)
@pytest.mark.parametrize("transform", PHOTOMETRIC_TRANSFORMS, ids=lambda t: type(t).__name__)
def test_transforms_receive_the_unit_interval(transform, dtype, low, high, tmp_path):
    array = low + (high - low) * NORMALIZED_IMAGE
    array = (array.round() if "int" in dtype else array).astype(dtype)
    actual = (transform_array(tmp_path, array, [transform]).double() - low) / (high - low)
    expected = transform(torch.from_numpy(NORMALIZED_IMAGE)[None])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "scale", "peak", "white"),
    [("uint8", 255, None, 255), ("float32", 1, None, 1), ("uint16", 4095, 4095, 4095)],
)
def test_low_contrast_image_keeps_its_nominal_range(dtype, scale, peak, white, tmp_path):
    array = (scale * (0.2 + 0.3 * NORMALIZED_IMAGE)).astype(dtype)
    actual = transform_array(tmp_path, array, [v2.RandomInvert(p=1)], peak=peak)
    torch.testing.assert_close(actual[0], white - torch.from_numpy(array.astype("float32")))


def test_fill_is_in_the_units_of_the_file(tmp_path):
    array = (255 * NORMALIZED_IMAGE).astype("uint8")
    actual = transform_array(tmp_path, array, [v2.Pad(1, fill=128), v2.RandomHorizontalFlip(p=1)])
    np.testing.assert_array_equal(actual[0], np.pad(array, 1, constant_values=128)[:, ::-1])


def test_planes_of_a_volume_are_not_channels(tmp_path):
    array = (255 * np.stack([NORMALIZED_IMAGE, NORMALIZED_IMAGE.T, NORMALIZED_IMAGE])).astype("u1")
    actual = transform_array(tmp_path, array, [v2.Grayscale()], axes="ZYX")
    np.testing.assert_array_equal(actual[0], array)


def test_each_epoch_is_a_reproducible_permutation(tmp_path):
    sources = [str(tmp_path / f"{index}.npy") for index in range(6)]
    for index, source in enumerate(sources):
        np.save(source, np.full((8, 8), index, "float32"))
    dataset = CropDataset(sources, [], seed=0)
    values = [dataset[index].image.mean().item() for index in range(12)]
    assert sorted(values[:6]) == sorted(values[6:]) == list(range(6))
    assert values[:6] != values[6:]
    assert [dataset[index].image.mean().item() for index in reversed(range(12))] == values[::-1]
    assert len({dataset[index].noise_seed for index in range(12)}) == 12
