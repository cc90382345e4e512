import gzip

import nibabel
import numpy as np
import pytest

from tests.io.helpers import make_pixels, write_result
from torch_hbmap import io
from torch_hbmap.core.errors import InputError

AFFINE = np.array([[0, -2, 0, 10], [1, 0, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1.0]])


def write_volume(path, array, slope=None, intercept=None):
    volume = nibabel.Nifti1Image(array, AFFINE)
    volume.set_qform(AFFINE, "scanner")
    volume.header.set_xyzt_units("mm")
    volume.header.set_slope_inter(slope, intercept)
    volume.to_filename(path)
    return path


def test_crop_has_the_affine_of_nibabels_slicer(tmp_path):
    path = write_volume(tmp_path / "x.nii.gz", make_pixels((8, 9, 10), "i2"))
    assert io.load_record(f"{path}:[2:7, 1::2, 3:]").spacing == (1, 4, 3)
    result = nibabel.load(write_result(f"{path}:[2:7, 1::2, 3]", tmp_path))
    expected = nibabel.load(path).slicer[2:7, 1::2, 3:4]
    np.testing.assert_array_equal(result.dataobj, expected.dataobj, strict=True)
    for affine in (result.get_sform(), result.get_qform()):
        np.testing.assert_allclose(affine, expected.affine, atol=1e-6)
    assert (result.header["qform_code"], result.header.get_xyzt_units()[0]) == (1, "mm")


@pytest.mark.parametrize(("keep_dtype", "dtype"), [(True, "i2"), (False, "f4")])
@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (0.25, -100)])
def test_storage_type_and_scaling(tmp_path, keep_dtype, dtype, slope, intercept):
    array = make_pixels((4, 5, 6), "i2")
    path = write_volume(tmp_path / "x.nii", array, slope, intercept)
    result = nibabel.load(write_result(path, tmp_path, keep_dtype=keep_dtype))
    assert result.get_data_dtype() == dtype
    np.testing.assert_array_equal(result.get_fdata(), slope * array + intercept)


def test_wrong_gzip_checksum_is_refused(tmp_path):
    content = write_volume(tmp_path / "x.nii", make_pixels((40, 40, 40), "i2")).read_bytes()
    compressed = bytearray(gzip.compress(content, compresslevel=0))
    compressed[5000] ^= 1
    (tmp_path / "x.nii.gz").write_bytes(compressed)
    with pytest.raises(InputError, match="CRC"):
        io.read(tmp_path / "x.nii.gz")
