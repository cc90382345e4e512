"""Measurements simulated from a true image."""

from dataclasses import dataclass

from torch import Tensor

from torch_hbmap.core.tensors import draw_white_noise
from torch_hbmap.core.validation import check_positive, check_seed
from torch_hbmap.operators import Operator


@dataclass(frozen=True)
class Simulation:
    """Treat the input as the truth: apply the operator, add noise, and score the result."""

    sigma: float
    """The standard deviation of the noise, in the units of the measurement."""
    seed: int = 0
    """The seed of the noise."""
    peak: float | None = None
    """The peak of PSNR and SSIM. By default 255 for 8-bit images, or else the truth's range."""

    def __post_init__(self) -> None:
        check_positive("simulate.sigma", self.sigma, zero=True)
        check_seed("simulate.seed", self.seed)
        if self.peak is not None:
            check_positive("simulate.peak", self.peak)

    def simulate_measurement(
        self, truth: Tensor, operator: Operator, seed_offset: int = 0
    ) -> Tensor:
        """Return the noisy measurement of a batch. Each `seed_offset` gives different noise."""
        noiseless = operator(truth)
        noise = draw_white_noise(noiseless[None], self.seed + seed_offset)[0]
        return noiseless + self.sigma * noise
