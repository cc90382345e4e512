import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from torch_hbmap import io
from torch_hbmap.core.errors import InputError

MATRIX = np.array([[0, 1.5, 0], [2, 0, 0]])


def write_version_7_3(path, variables):
    """Write logical, double and sparse variables in the HDF5 layout of MATLAB."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            is_logical = value.dtype == bool
            value = value.astype("u1") if is_logical else value
            if scipy.sparse.issparse(value):
                item = file.create_group(name)
                item.update(
                    data=value.data, ir=value.indices.astype("u8"), jc=value.indptr.astype("u8")
                )
                item.attrs["MATLAB_sparse"] = value.shape[0]
            else:
                item = file.create_dataset(name, data=value.T)
            item.attrs["MATLAB_class"] = np.bytes_("logical" if is_logical else "double")


@pytest.fixture(params=[scipy.io.savemat, write_version_7_3], ids=["5", "7.3"])
def write_variables(request):
    return request.param


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csc_array])
def test_logical_input_gives_a_floating_result(tmp_path, write_variables, convert):
    write_variables(tmp_path / "x.mat", {"mask": convert(MATRIX > 0)})
    record = io.load_record(tmp_path / "x.mat")
    assert record.values.tolist() == [[0, 1, 0], [1, 0, 0]]
    result, _ = record.encode_result(torch.full((1, 2, 3), 0.4), sigma=100.0, in_input_units=True)
    np.testing.assert_allclose(
        scipy.io.loadmat(io.save_record(tmp_path / "result", result))["mask"], 0.4
    )


def test_sparse_matrix_is_read_by_name_beside_a_dense_default(tmp_path, write_variables):
    write_variables(tmp_path / "x.mat", {"A": scipy.sparse.csc_array(MATRIX), "y": np.ones((1, 2))})
    assert io.read(f"{tmp_path}/x.mat:A").tolist() == MATRIX.tolist()
    assert io.read(f"{tmp_path}/x.mat:A[:, 1]").tolist() == [1.5, 0]
    assert io.read(tmp_path / "x.mat").tolist() == [[1, 1]]


def test_size_limit_applies_to_the_dense_region_of_a_sparse_matrix(tmp_path, write_variables):
    write_variables(tmp_path / "x.mat", {"A": scipy.sparse.eye_array(40_000, format="csc")})
    assert io.read(f"{tmp_path}/x.mat:A[:2, :2]").tolist() == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="exceeds the limit"):
        io.read(tmp_path / "x.mat")


def test_struct_fields_are_listed_and_keep_their_class(tmp_path):
    fields = {"y": 1j * MATRIX, "setup": {"mask": MATRIX > 0, "note": "text"}, "empty": {}}
    scipy.io.savemat(tmp_path / "x.mat", {"scan": fields})
    with pytest.raises(InputError, match=r"Choose from scan\.y, scan\.setup\.mask, as"):
        io.read(tmp_path / "x.mat")
    for name in ("scan.y", "scan/y"):
        assert io.read(f"{tmp_path}/x.mat:{name}").tolist() == (1j * MATRIX).tolist()
    assert io.load_record(f"{tmp_path}/x.mat:scan.setup.mask").array.dtype == bool
