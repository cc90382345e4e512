"""`hbmap train`: learn the parameters of a reconstructor from ground-truth images."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn
from torchvision.transforms.v2 import Transform

from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.cli import config
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.crops import CropDataset, split_images
from torch_hbmap.experiments.distributed import join_process_group
from torch_hbmap.experiments.expert_training import ExpertObjective, ExpertTrainingModel
from torch_hbmap.experiments.fingerprints import find_referenced_files
from torch_hbmap.experiments.objectives import (
    Objective,
    ReconstructionObjective,
    check_differentiable,
)
from torch_hbmap.experiments.scoring import Scoring
from torch_hbmap.experiments.simulation import Simulation
from torch_hbmap.experiments.training import Trainer, TrainingSchedule
from torch_hbmap.experiments.training_outputs import TrainingOutputs
from torch_hbmap.rules import HierarchicalLambda


def create_command_parser() -> ArgumentParser:
    """Return the parser for the settings of this command."""
    parser = config.create_parser("train", "Learn a model's parameters. Run it again to resume.")
    add = parser.add_argument
    add("--images", type=config.Source, required=True, help="A directory of ground-truth images.")
    add(
        "--validation",
        type=config.Source | None,
        help="A directory of validation images. By default, every tenth of images is held out.",
    )
    add("--axes", type=str | None, help=config.AXES_HELP)
    add(
        "--transforms",
        type=list[Transform],
        default=[],
        help="torchvision's v2 transforms. They receive values in [0, 1]; fill is in the files' "
        "units.",
    )
    add(
        "--objective",
        type=Literal["reconstruction", "experts"],
        default="reconstruction",
        help="reconstruction scores model on operator and simulate. experts trains a "
        "FieldOfExperts on random operators, with noise levels up to simulate.sigma.",
    )
    add("--steps", type=PositiveInt, default=200, help="The number of optimiser steps.")
    add("--batch_size", type=PositiveInt, default=16, help="Examples per step, over all processes.")
    add("--learning_rate", type=PositiveFloat, default=0.05, help="The initial learning rate.")
    add("--half_life", type=PositiveInt | None, help="Steps in which the learning rate halves.")
    add("--validate_every", type=PositiveInt, default=50, help="Steps between checkpoints.")
    add("--validation_size", type=PositiveInt, default=32, help="Examples per validation.")
    add("--seed", type=NonNegativeInt, default=0, help="Seeds the order, the crops and the noise.")
    parser.add_class_arguments(Simulation, "simulate", skip={"seed"})
    config.add_operator_arguments(parser)
    config.add_model_arguments(parser, Reconstructor(rule=HierarchicalLambda(learn=True)))
    return parser


def main(argv: Sequence[str]) -> int:
    """Maximise the mean PSNR, and write a checkpoint and reports at each validation."""
    parser = create_command_parser()
    settings = config.parse_settings(parser, argv, Transform)
    # A checkpoint holds only built-in types, and the parser's numbers are subclasses of them.
    values = config.serialize_settings(parser, settings)
    schedule = TrainingSchedule(**{f.name: values[f.name] for f in fields(TrainingSchedule)})
    training_data, validation_data = _create_datasets(parser, settings)
    model, objective = _create_model_and_objective(parser, settings, training_data)
    outputs = _create_outputs(parser, settings, training_data, validation_data)
    with join_process_group(settings.device) as context:
        history = Trainer(
            model, objective, training_data, validation_data, schedule, outputs, context
        ).train_model()
    if context.rank == 0:
        print(
            f"Validation PSNR {-history[-1]['validation']:.2f} dB after {len(history)} steps. "
            f"Wrote {outputs.checkpoint_path}"
        )
    return 0


def _create_datasets(parser: ArgumentParser, settings: Namespace) -> list[CropDataset]:
    """Return the training dataset and the validation dataset."""
    try:
        transforms = parser.instantiate(Namespace(transforms=settings.transforms), False).transforms
    except Exception as error:  # torchvision has no common type for an invalid argument
        raise InputError(f"transforms has an invalid argument: {error}") from error
    splits = split_images(settings.images, settings.validation, Path(settings.output).expanduser())
    return [
        CropDataset(
            sources, transforms, 2 * settings.seed + index, settings.axes, settings.simulate.peak
        )
        for index, sources in enumerate(splits)
    ]


def _create_model_and_objective(
    parser: ArgumentParser, settings: Namespace, training_data: CropDataset
) -> tuple[nn.Module, Objective]:
    record = training_data.load_record(training_data.sources[0])
    components = config.ComponentBuilder(parser, settings)(
        shape=training_data[0].image.shape[1:], spacing=record.spacing
    )
    check_differentiable(components.model)
    if settings.objective == "experts":
        model = ExpertTrainingModel(components.model)
        return model, ExpertObjective(components.simulate.sigma)
    peak = Scoring(components.simulate.peak).get_peak(record.image, record.array.dtype)
    return components.model, ReconstructionObjective(components.operator, components.simulate, peak)


def _create_outputs(
    parser: ArgumentParser,
    settings: Namespace,
    training_data: CropDataset,
    validation_data: CropDataset,
) -> TrainingOutputs:
    values = config.serialize_settings(parser, settings)
    images, held_out = list(training_data.sources), list(validation_data.sources)
    sources = {"operator": values["operator"], "model": values["model"]}
    if settings.validation is None:
        sources["images"] = images + held_out
    else:
        sources |= {"images": images, "validation": held_out}
    return TrainingOutputs(
        Path(settings.output).expanduser(),
        values,
        config.dump_settings(parser, settings),
        {name: list(find_referenced_files(value)) for name, value in sources.items()},
        settings.overwrite,
    )
