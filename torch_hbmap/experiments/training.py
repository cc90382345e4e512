"""The training loop: optimiser steps, validation and checkpoints, for any `Objective`."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from tqdm import tqdm

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive
from torch_hbmap.experiments.crops import Batch, CropDataset, collate_examples
from torch_hbmap.experiments.distributed import DistributedContext
from torch_hbmap.experiments.objectives import Objective
from torch_hbmap.experiments.runner import report_warnings
from torch_hbmap.experiments.training_outputs import TrainingHistory, TrainingOutputs


@dataclass(frozen=True)
class TrainingSchedule:
    """The settings of the loop, named as in the config."""

    steps: int
    batch_size: int  #: summed over all processes
    learning_rate: float
    half_life: int | None
    validate_every: int
    validation_size: int

    def __post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)

    def compute_decay(self, step: int) -> float:
        """Return the factor on `learning_rate` at the zero-based `step`."""
        return 0.5 ** (step / self.half_life) if self.half_life else 1.0


@dataclass(frozen=True)
class Trainer:
    """Trains `model` in place. Every process of `context` must call `train_model`."""

    model: nn.Module
    objective: Objective
    training_data: CropDataset
    validation_data: CropDataset
    schedule: TrainingSchedule
    outputs: TrainingOutputs
    context: DistributedContext

    def train_model(self) -> TrainingHistory:
        """Resume from the checkpoint, if there is one, and train until `schedule.steps`."""
        schedule, context = self.schedule, self.context
        self._check_settings()
        model = self.model.to(context.device)
        optimizer = self.objective.create_optimizer(model, schedule.learning_rate)
        with self._share_input_errors():
            history = self.outputs.restore_state(model, optimizer)
            validation_batches = self._load_validation_batches()
        scheduler = self._create_scheduler(optimizer, first_step=len(history))
        replica = nn.parallel.DistributedDataParallel(model) if context.world_size > 1 else model

        steps = range(len(history), schedule.steps)
        batches = self._iterate_batches(steps)
        with tqdm(steps, initial=steps.start, total=steps.stop, disable=context.rank > 0) as bar:
            for step in bar:
                with self._share_input_errors():
                    batch = next(batches)
                with report_warnings(f"step {step + 1}"):
                    loss = self._run_step(replica, optimizer, batch)
                scheduler.step()
                history.append({"loss": loss, **self.objective.summarize_parameters(model)})
                if (step + 1) % schedule.validate_every == 0 or step + 1 == schedule.steps:
                    with report_warnings("validation"):
                        validation_loss = self._compute_validation_loss(validation_batches)
                    history[-1]["validation"] = validation_loss
                    bar.set_postfix_str(f"validation PSNR {-history[-1]['validation']:.2f} dB")
                    self._save_state(optimizer, history)
        if not steps:  # the previous run may have been killed between its checkpoint and reports
            self._save_state(optimizer, history)
        return history

    def _check_settings(self) -> None:
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError(
                "model has nothing to learn. Set model.rule.learn, or use a FilterBank."
            )
        if self.schedule.batch_size % self.context.world_size:
            raise InputError(
                f"batch_size={self.schedule.batch_size}; expected a multiple of the number of "
                f"processes, {self.context.world_size}."
            )

    def _create_scheduler(self, optimizer: torch.optim.Optimizer, first_step: int) -> LambdaLR:
        for group in optimizer.param_groups:  # `LambdaLR` requires this key when it resumes
            group["initial_lr"] = self.schedule.learning_rate
        return LambdaLR(optimizer, self.schedule.compute_decay, last_epoch=first_step - 1)

    def _iterate_batches(self, steps: range) -> Iterator[Batch]:
        """Return this process's part of each step's batch."""
        size, context = self.schedule.batch_size, self.context
        indices = (
            list(range(step * size + context.rank, (step + 1) * size, context.world_size))
            for step in steps
        )
        loader = DataLoader(
            self.training_data,
            batch_sampler=indices,
            collate_fn=collate_examples,
            generator=torch.Generator(),  # otherwise the loader advances the default generator
        )
        return iter(loader)

    def _load_validation_batches(self) -> list[Batch]:
        """Return this process's validation examples, one per batch as their shapes may differ."""
        indices = range(self.context.rank, self.schedule.validation_size, self.context.world_size)
        return [collate_examples([self.validation_data[index]]) for index in indices]

    def _run_step(
        self, replica: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch
    ) -> float:
        """Update the parameters, and return the mean loss over all processes."""
        with self._share_input_errors():
            losses = self._compute_losses(replica, batch)
            if not losses.requires_grad:
                raise InputError("The loss has no gradient with respect to any parameter of model.")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        return statistics.fmean(self.context.all_gather(losses.tolist()))

    @torch.no_grad()
    def _compute_validation_loss(self, batches: list[Batch]) -> float:
        with self._share_input_errors():
            losses = [self._compute_losses(self.model, batch).item() for batch in batches]
        return statistics.fmean(self.context.all_gather(losses))

    def _compute_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        batch = batch._replace(images=batch.images.to(self.context.device))
        losses = self.objective.compute_losses(model, batch)
        if not losses.isfinite().all():
            raise InputError(
                f"The loss is not finite with learning_rate={self.schedule.learning_rate:g}. Lower "
                f"it, or check the scale of the images."
            )
        return losses

    def _save_state(self, optimizer: torch.optim.Optimizer, history: TrainingHistory) -> None:
        with self._share_input_errors():
            if self.context.rank == 0:
                self.outputs.save_state(self.model, optimizer, history)

    @contextmanager
    def _share_input_errors(self) -> Iterator[None]:
        """Raise on every process if the block fails for bad input on any of them.

        Otherwise the other processes would fail in their next collective, with a torch error.
        """
        try:
            yield
        except (InputError, OSError) as error:
            self.context.all_gather([str(error)])
            raise
        messages: list[str] = self.context.all_gather([])
        if messages:
            raise InputError(messages[0])
