"""A small network that corrects Stein's risk estimate for what its assumptions leave out.

The estimate is unbiased only if A and the noise model are exact. The network sees it together with
the statistics of `path_features`, in which amplified model error and removed texture are visible,
and predicts the distance to the weight with the highest expected PSNR.
"""

import torch
from torch import Tensor, nn

from torch_hbmap.core.networks import load_network
from torch_hbmap.noise.planes import PlaneLayout
from torch_hbmap.operators.gram import identity_map
from torch_hbmap.risk.noise_analysis import find_complete_measurements, find_image_measurements
from torch_hbmap.risk.path import Trial, WeightPath
from torch_hbmap.risk.path_features import FEATURE_COUNT, PathFeatures

#: The largest change of log w that the network predicts.
MAX_OFFSET = 3.0
_MEMBER_COUNT, _WIDTH = 8, 96
# Standardised features are compressed beyond this magnitude, so that no unusual one dominates.
_FEATURE_LIMIT = 4.0


class CorrectionNetwork(nn.Module):
    """An ensemble of perceptrons. Each maps `(B, FEATURE_COUNT)` to the best change of log w."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(FEATURE_COUNT))
        self.register_buffer("deviation", torch.ones(FEATURE_COUNT))
        sizes = (FEATURE_COUNT, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 1)
        self.weights = nn.ParameterList(torch.zeros(_MEMBER_COUNT, *size) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(_MEMBER_COUNT, 1, size[1]) for size in sizes)

    def forward(self, features: Tensor) -> Tensor:
        """Return `(members, B)`."""
        values = (
            _FEATURE_LIMIT * ((features - self.mean) / (_FEATURE_LIMIT * self.deviation)).tanh()
        )
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (nn.functional.silu(values) if index else values) @ weight + bias
        # The first feature is the slope of Stein's estimate, which rises about as fast as log w.
        return MAX_OFFSET * ((values[..., 0] - features[:, 0]) / MAX_OFFSET).tanh()


class WeightCorrection:
    """Applies the network to the samples of one search whose x and y both resemble images."""

    def __init__(self, path: WeightPath) -> None:
        problem = path.problem
        self.applies = torch.zeros_like(problem.sigma, dtype=torch.bool)
        # For denoising with a known noise level, Stein's estimate is exact.
        is_exact = problem.denoising and problem.sigma_known
        if not is_exact and PlaneLayout.create(problem.start):
            self.applies = find_image_measurements(problem)
        # The only gaps in y that the network was trained on are those of inpainting.
        gram = problem.factorisation.gram
        if not (problem.denoising or (gram and gram.to_basis is identity_map)):
            self.applies = self.applies & find_complete_measurements(problem)
        self.features = PathFeatures(path) if self.applies.any() else None

    def correct_slope(self, slope: Tensor, first: Trial, second: Trial) -> Tensor:
        """Replace `slope` by the predicted excess of log w halfway between two trials."""
        if self.features is None:
            return slope
        network = load_network(CorrectionNetwork, slope.device, slope.dtype)
        return slope.where(~self.applies, -network(self.features.compute(first, second)).mean(0))
