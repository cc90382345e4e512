"""The training step of the field of experts: its loss and its optimiser."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.core.batching import select_batch
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive
from torch_hbmap.experiments.crops import Batch
from torch_hbmap.experiments.expert_problems import MAX_SIGMA, TrainingProblems, draw_problems
from torch_hbmap.priors import FieldOfExperts
from torch_hbmap.priors.experts.energy import ExpertEnergy

# The step is 1/_MAX_CURVATURE, so the loss keeps the curvature of the energy near this value.
_MAX_CURVATURE, _MOMENTUM = 20.0, 0.8
_ITERATION_COUNT, _DIFFERENTIATED_COUNT = 40, 10
# The weight of the last step's length in the loss. It penalises slow convergence and oscillation.
_RESIDUAL_WEIGHT = 30.0
_MAX_GRADIENT_NORM = 0.4


def compute_expert_losses(energy: ExpertEnergy, problems: TrainingProblems) -> Tensor:
    """Return the negative PSNR in dB of each problem's minimiser, with a floor on the error.

    It minimises ‖Ax − y‖²/(2σ²) + H(x/s) by accelerated proximal gradient steps, and
    differentiates the last of them. Shapes and control flow do not depend on the data.
    """
    channel_count, scale = problems.truth.shape[1], problems.scale
    prepared = energy.prepare(problems.truth, colour=channel_count == 3)
    step = (scale / problems.sigma).square() / _MAX_CURVATURE
    apply_resolvent = problems.create_resolvent(step)
    offset = step * problems.back_projection / scale
    x = previous = problems.start / scale
    for remaining_count in range(_ITERATION_COUNT, 0, -1):
        is_recorded = torch.is_grad_enabled() and remaining_count <= _DIFFERENTIATED_COUNT
        with torch.set_grad_enabled(is_recorded):
            point = previous.lerp(x, 1 + _MOMENTUM)
            _, gradient = prepared.compute_value_and_gradient(point)
            previous, x = x, apply_resolvent(point + offset - gradient / _MAX_CURVATURE)
    error = (scale * x - problems.truth).square()
    error = error + _RESIDUAL_WEIGHT * (scale * (x - previous)).square()
    error = error * torch.where(problems.is_grey, float(channel_count), 1.0)
    # The floor stops flat crops, which add little to the error of a whole image, from dominating.
    floor = 3e-4 + 6e-3 * problems.sigma.flatten()
    return 10 * torch.log10(error.mean((1, 2, 3)) + floor)


class ExpertTrainingModel(nn.Module):
    """Maps problems to their losses. Its `state_dict` is that of `model`."""

    def __init__(self, model: Reconstructor) -> None:
        super().__init__()
        prior = model.prior
        if not isinstance(prior, FieldOfExperts):
            raise InputError(
                f"model.prior is {type(prior).__name__}; objective=experts expects FieldOfExperts."
            )
        if list(model.rule.parameters()):
            raise InputError(
                f"model.rule is {type(model.rule).__name__} with parameters, which "
                f"objective=experts does not train. Set model.rule to AutoLambda."
            )
        self.prior = prior.requires_grad_()

    def forward(self, problems: TrainingProblems) -> Tensor:
        # Grey problems are solved on their luma alone, which has the same loss at half the cost.
        is_grey, energy = problems.is_grey.flatten(), self.prior.energy
        losses = torch.zeros_like(problems.sigma.flatten())
        if len(indices := is_grey.nonzero().flatten()):
            grey = select_batch(problems, indices).extract_luma()
            losses = losses.index_copy(0, indices, compute_expert_losses(energy, grey))
        if len(indices := (~is_grey).nonzero().flatten()):
            colour = select_batch(problems, indices)
            losses = losses.index_copy(0, indices, compute_expert_losses(energy, colour))
        return losses


@dataclass(frozen=True)
class ExpertObjective:
    """Trains an `ExpertTrainingModel` on a random operator and noise level for each image."""

    max_sigma: float  #: in the units of the images; every other level is proportional to it

    def __post_init__(self) -> None:
        check_positive("simulate.sigma", self.max_sigma)

    def compute_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        images = batch.images
        if images.ndim != 4 or images.shape[1] not in (1, 3) or images.is_complex():
            raise InputError(
                f"The images have shape {tuple(images.shape[1:])} and dtype {images.dtype}; "
                f"objective=experts expects real 2-D images with 1 or 3 channels."
            )
        peak = 255 * self.max_sigma / MAX_SIGMA
        losses: Tensor = model(draw_problems(images.float() / peak, batch.noise_seeds))
        return losses

    def create_optimizer(self, model: nn.Module, learning_rate: float) -> Optimizer:
        assert isinstance(model, ExpertTrainingModel)
        return ExpertOptimizer(model.prior.energy, learning_rate)

    def summarize_parameters(self, model: nn.Module) -> dict[str, float]:
        return {}


class ExpertOptimizer(Optimizer):
    """Muon for the linear maps of the energy and Adam for the rest, with gradient clipping."""

    def __init__(self, energy: ExpertEnergy, learning_rate: float) -> None:
        matrices = energy.get_linear_maps()
        others = [p for p in energy.parameters() if all(p is not matrix for matrix in matrices)]
        self._optimizers = (
            torch.optim.Muon(
                matrices,
                learning_rate,
                weight_decay=0,
                momentum=0.9,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.Adam(others, learning_rate, betas=(0.9, 0.99)),
        )
        super().__init__([optimizer.param_groups[0] for optimizer in self._optimizers], {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters from their gradients."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        for optimizer, group in zip(self._optimizers, self.param_groups, strict=True):
            # `load_state_dict` replaces the groups and the state.
            optimizer.param_groups, optimizer.state = [group], self.state
            optimizer.step()
