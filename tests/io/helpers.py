"""Functions that the tests of `torch_hbmap.io` share."""

import numpy as np
from PIL import ImageCms

from torch_hbmap import io

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_pixels(shape, dtype="u2", seed=0):
    """Return random integers over the whole range of `dtype`."""
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape).astype(dtype)


def write_result(source, output_directory, *, keep_dtype=True, axes=None):
    """Write the values of `source` as its own result, and return the path."""
    record = io.load_record(source).with_axes(axes)
    result, clipped_count = record.encode_result(record.image, sigma=1e3, in_input_units=keep_dtype)
    assert clipped_count == 0
    return io.save_record(output_directory / "result", result)
