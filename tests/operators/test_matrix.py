"""Matrix against matrix multiplication."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


def test_complex_matrix_stays_complex_when_cast():
    matrix, x = draw_normal(4, 6, dtype=torch.complex64), draw_normal(1, 1, 2, 3)
    operator = hb.Matrix(matrix, (2, 3)).to(torch.float64)
    torch.testing.assert_close(operator(x)[0, 0], matrix.cdouble() @ x.flatten().cdouble())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Matrix(draw_normal(3, 5), (2, 2)), r"needs \(rows, 4\)"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
