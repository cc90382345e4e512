"""FiniteDifference against NumPy."""

import numpy as np
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


def test_finite_difference_matches_numpy():
    x = draw_normal(5, 6, 7).numpy()
    expected = [np.diff(x, axis=axis, append=x.take([-1], axis)) for axis in range(3)]
    np.testing.assert_array_equal(
        hb.FiniteDifference()(torch.tensor(x)[None, None])[0, 0], expected
    )
