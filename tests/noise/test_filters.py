import torch

from tests.catalogue import draw_normal
from torch_hbmap.noise.filters import compute_quantiles


def test_quantiles_match_torch():
    values, fractions = draw_normal(3, 50).log(), [0.0, 0.07, 0.5, 1.0]
    values[2] = torch.nan
    expected = values.nanquantile(values.new_tensor(fractions), 1).T
    torch.testing.assert_close(compute_quantiles(values, fractions), expected, equal_nan=True)
