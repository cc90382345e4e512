import math

import numpy as np
import pytest
import torch
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

from torch_hbmap.experiments.scoring import Scoring


def test_luma_crop_and_clip_match_scikit_image():
    generator = np.random.default_rng(0)
    truth = generator.normal(128, 40, (3, 20, 20)).clip(0, 255)
    x = generator.normal(truth, 60)
    lumas = (rgb2ycbcr(v.clip(0, 255) / 255, channel_axis=0)[0, 2:-2, 2:-2] for v in (truth, x))
    scoring = Scoring(crop=2, clip=True, colour="luma")
    scores = scoring.compute_scores(torch.from_numpy(x), torch.from_numpy(truth), np.dtype("u1"))
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(*lumas, data_range=255))


@pytest.mark.parametrize("peak", [None, 255])
@pytest.mark.parametrize("offset", [1000, 30, 0, -1000])
def test_clip_uses_a_range_that_contains_the_truth(offset, peak):
    truth = offset + torch.arange(256.0).view(1, 16, 16)
    scores = Scoring(peak, clip=True).compute_scores(truth + 1, truth, np.dtype("f4"))
    # Clipping removes the error of the brightest pixel only.
    assert scores["psnr"] == pytest.approx(10 * math.log10(255**2 / (255 / 256)))
