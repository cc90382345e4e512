"""BlockSensing against `unfold`."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


def test_blocks_are_in_row_major_order():
    matrix, x = draw_normal(5, 9), draw_normal(1, 1, 5, 7, seed=1)
    columns = torch.nn.functional.unfold(torch.nn.functional.pad(x, (0, 2, 0, 1)), 3, stride=3)
    torch.testing.assert_close(hb.BlockSensing(matrix, (5, 7))(x)[0], (matrix @ columns).mT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.BlockSensing(draw_normal(16, 5), (8, 8)), "transposed"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
