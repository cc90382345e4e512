import math

import pytest
import torch
from skimage.metrics import structural_similarity

from tests.catalogue import draw_normal
from torch_hbmap import metrics
from torch_hbmap.core.errors import InputError


def create_pair(*shape):
    truth = draw_normal(*shape)
    return truth + draw_normal(*shape, seed=1) * draw_normal(
        shape[0], *[1] * (len(shape) - 1), seed=2
    ), truth


def compute_reference_ssim(x, truth):
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 4}
    pairs = zip(x.numpy(), truth.numpy(), strict=True)
    return sum(structural_similarity(*pair, **options) for pair in pairs) / len(x)


@pytest.mark.parametrize("shape", [(1, 40), (3, 12, 13), (2, 11, 12, 13)])
def test_image_gives_a_float(shape):
    x, truth = create_pair(*shape)
    assert metrics.ssim(x, truth, 4) == pytest.approx(compute_reference_ssim(x, truth))
    assert metrics.psnr(x, truth, 4) == pytest.approx(
        10 * math.log10(16 / (x - truth).pow(2).mean())
    )


@pytest.mark.parametrize(
    ("shape", "batched"),
    [
        ((2, 1, 40), None),
        ((1, 1, 12, 13), None),
        ((12, 3, 12, 13), None),
        ((2, 1, 11, 12, 13), None),
        ((2, 11, 12, 13), True),
    ],
)
def test_batch_gives_a_value_for_each_sample(shape, batched):
    x, truth = create_pair(*shape)
    expected = list(map(compute_reference_ssim, x, truth))
    assert metrics.ssim(x, truth, 4, batched=batched).tolist() == pytest.approx(expected)
    expected_psnr = 10 * (16 / (x - truth).square().flatten(1).mean(1)).log10()
    torch.testing.assert_close(metrics.psnr(x, truth, 4, batched=True), expected_psnr)


def test_ssim_of_an_image_smaller_than_the_window_warns():
    with pytest.warns(UserWarning, match=r"\(8, 20\) is smaller than the window"):
        assert math.isnan(metrics.ssim(*create_pair(1, 8, 20), 4))


def test_psnr_of_an_ambiguous_shape_warns():
    pair = create_pair(2, 3, 12, 13)
    with pytest.warns(UserWarning, match="batched=True"):
        assert metrics.psnr(*pair, 4) == metrics.psnr(*pair, 4, batched=False)


@pytest.mark.parametrize("metric", [metrics.psnr, metrics.ssim])
def test_mismatched_shapes_are_rejected(metric):
    with pytest.raises(InputError, match=r"\(1, 1, 12, 12\) and truth.shape is \(1, 12, 12\)"):
        metric(draw_normal(1, 1, 12, 12), draw_normal(1, 12, 12), 1)
