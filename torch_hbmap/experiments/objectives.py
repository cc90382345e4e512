"""Training objectives: the loss of a model on one batch."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Result, Status
from torch_hbmap.experiments.crops import Batch
from torch_hbmap.experiments.simulation import Simulation
from torch_hbmap.operators import Operator
from torch_hbmap.priors import SmoothPrior
from torch_hbmap.rules import AutoLambda, HierarchicalLambda

# Caps the PSNR at 60 dB, so that an exactly reconstructed flat crop does not dominate its batch.
_RELATIVE_ERROR_FLOOR = 1e-6


class Objective(Protocol):
    """The part of training that depends on the kind of model."""

    def compute_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the negative PSNR in dB of each example, as `(B,)`.

        `model` may be wrapped in `DistributedDataParallel`, so use it only by calling it.
        """

    def create_optimizer(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return the optimiser of the unwrapped `model`."""

    def summarize_parameters(self, model: nn.Module) -> dict[str, float]:
        """Return scalar parameters of the unwrapped `model`, for the history."""


def check_differentiable(model: Reconstructor) -> None:
    """Raise `InputError` if the rule of `model` passes no gradient to its parameters."""
    is_smooth = isinstance(model.prior, SmoothPrior) and isinstance(model.rule, AutoLambda)
    if not (model.rule.differentiable or is_smooth):
        raise InputError(
            f"model.rule={type(model.rule).__name__} has no gradient for training; expected "
            f"HierarchicalLambda or a number."
        )


@dataclass(frozen=True)
class ReconstructionObjective:
    """The negative PSNR of a `Reconstructor` on simulated measurements."""

    operator: Operator
    simulation: Simulation
    peak: float

    def compute_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        operator = self.operator.to(batch.images.device)
        measurements = [
            self.simulation.simulate_measurement(image[None], operator, seed)
            for image, seed in zip(batch.images, batch.noise_seeds, strict=True)
        ]
        result: Result = model(torch.cat(measurements), operator, self.simulation.sigma)
        if Status.DIVERGED in result.status:
            raise InputError("A solve diverged. Check operator, or lower learning_rate.")
        if result.x.shape != batch.images.shape:
            raise InputError(
                f"operator reconstructs the shape {tuple(result.x.shape[1:])}; expected that of "
                f"the images, {tuple(batch.images.shape[1:])}. Add RandomCrop to transforms."
            )
        relative_error = (result.x - batch.images).abs().square().flatten(1).mean(1) / self.peak**2
        return 10 * torch.log10(relative_error + _RELATIVE_ERROR_FLOOR)

    def create_optimizer(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), learning_rate)

    def summarize_parameters(self, model: nn.Module) -> dict[str, float]:
        rule = model.rule
        if isinstance(rule, HierarchicalLambda) and rule.learn:
            return {"alpha": rule.relative_alpha.item(), "beta": rule.relative_beta.item()}
        return {}
