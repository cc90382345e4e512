"""A given σ against data that contradict it, and data that do not."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_psnr
from tests.noise.images import create_blur, draw_mask, draw_noise, load_image

TRUTH = load_image(size=96)
OPERATORS = {
    "identity": hb.Identity(),
    "blur": create_blur(1.0),
    "inpainting": hb.Inpainting(draw_mask(TRUTH[0, 0], 0.7)),
}


@pytest.mark.parametrize(
    ("name", "sigma"),
    [
        ("identity", 25 / 255),
        ("identity", 12.0),
        ("identity", 25.0 * 255),
        ("blur", 25 / 255),
        ("inpainting", 25 / 255),
    ],
)
def test_a_contradicted_sigma_is_replaced_for_its_sample_only(name, sigma):
    operator = OPERATORS[name]
    y = (operator(TRUTH) + 25 * draw_noise(TRUTH)).repeat(2, 1, 1, 1)
    with pytest.warns(hb.NoiseWarning, match=r"sample\(s\) \[0\]"):
        result = hb.reconstruct(y, operator, torch.tensor([sigma, 25.0]))
    assert result.sigma[0].item() == pytest.approx(25, rel=0.1)
    assert result.sigma[1].item() == 25
    assert compute_psnr(result.x[:1], TRUTH) > compute_psnr(result.x[1:], TRUTH) - 0.2


@pytest.mark.filterwarnings("error::torch_hbmap.NoiseWarning")
@pytest.mark.parametrize("name", ["blur", "inpainting"])
def test_a_small_sigma_is_kept_if_the_data_allow_it(name):
    operator = OPERATORS[name]
    y = operator(TRUTH) + 0.2 * draw_noise(TRUTH)
    assert hb.reconstruct(y, operator, 0.2).sigma.item() == pytest.approx(0.2)


@pytest.mark.filterwarnings("error::torch_hbmap.NoiseWarning")
def test_a_sparse_signal_is_neither_noise_nor_outliers():
    truth = 100 * draw_noise(TRUTH, seed=4) * draw_mask(TRUTH, 0.3)
    y, prior = truth + draw_noise(truth), hb.L1(hb.Identity())
    assert hb.reconstruct(y, hb.Identity(), 1.0, prior).sigma.item() == 1
    assert hb.reconstruct(y, hb.Identity(), prior=prior).noise.outlier_count.item() == 0
