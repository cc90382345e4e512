"""The settings of `hbmap run`."""

import re
from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentParser

from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.cli import config
from torch_hbmap.cli.ct import get_ct_settings
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.counts import Counts
from torch_hbmap.experiments.distributed import join_process_group
from torch_hbmap.experiments.fingerprints import compute_fingerprint, find_referenced_files
from torch_hbmap.experiments.inputs import list_input_files
from torch_hbmap.experiments.outputs import get_file_id
from torch_hbmap.experiments.reconstruction import Components, ReconstructionJob, RunSettings
from torch_hbmap.experiments.runner import Outcome, get_worst_outcome, run_jobs
from torch_hbmap.experiments.simulation import Simulation


def create_command_parser() -> ArgumentParser:
    """Return the parser of this command."""
    description = (
        "Reconstruct measurements. With no operator, denoise them. --prior is short for "
        "--model.prior, as in --prior FieldOfExperts."
    )
    parser = config.create_parser("run", description)
    add_argument = parser.add_argument
    add_argument(
        "--input",
        type=config.Source,
        required=True,
        help="The measurement, or with simulate the truth: a file, a directory, a glob, "
        "skimage:NAME or data:NAME. FILE:ARRAY[INDEX] selects from a file.",
    )
    add_argument("--axes", type=str | None, help=config.AXES_HELP)
    add_argument(
        "--sigma",
        type=float | None,
        help="The noise level, in the input's units. By default it is simulate's, or estimated.",
    )
    add_argument(
        "--shape",
        type=list[int] | None,
        help="The spatial shape of x, for operators that need it. With simulate, the truth's.",
    )
    for name, default, help_text in (
        ("--separate_channels", False, "Give each channel its own λ."),
        ("--uncertainty", False, "Also sample the posterior, and write NAME.std.*"),
        ("--figure", True, "Draw a figure for each file."),
    ):
        add_argument(name, type=bool, default=default, help=help_text)
    add_argument("--counts", type=Counts | None, help=Counts.__doc__)
    add_argument("--simulate", type=Simulation | None, help=Simulation.__doc__)
    config.add_checkpoint_argument(parser)
    config.add_operator_arguments(parser)
    config.add_model_arguments(parser, Reconstructor())
    return parser


def main(argv: Sequence[str]) -> Outcome:
    """Reconstruct every input file, and return the worst outcome."""
    parser = create_command_parser()
    argv = [re.sub(r"^--prior(?=$|[.=])", "--model.prior", argument) for argument in argv]
    settings = config.parse_settings(parser, argv)
    if settings.counts is not None and settings.simulate is not None:
        raise InputError("counts and simulate are both set, but the input is counts or the truth.")
    output_directory = config.get_output_directory(settings)
    input_files = list_input_files([settings.input], output_directory)
    shared = config.serialize_settings(parser, settings, exclude=("input", "output", "device"))
    read_paths = find_referenced_files([shared, [file.source for file in input_files]])
    builder = config.ComponentBuilder(parser, settings)

    def build_components(**input_values: Any) -> Components:
        built = builder(**input_values)
        return Components(built.operator, built.model, built.simulate, built.counts)

    def dump_config(source: str) -> str:
        single_input_settings = settings.clone()
        single_input_settings.input = config.Source(source)
        return config.dump_settings(parser, single_input_settings)

    run_settings = RunSettings(
        output_directory=output_directory,
        overwrite=settings.overwrite,
        input_file_ids={get_file_id(path) for path in read_paths},
        fingerprint=compute_fingerprint(shared),
        build_components=build_components,
        dump_config=dump_config,
        axes=settings.axes,
        sigma=settings.sigma,
        shape=settings.shape,
        separate_channels=settings.separate_channels,
        uncertainty=settings.uncertainty,
        figure=settings.figure,
        is_simulated=settings.simulate is not None,
        ct=get_ct_settings(settings),
        has_stopping_test=settings.model.tol > 0,
    )
    with join_process_group(settings.device) as context:
        results = run_jobs(
            input_files,
            lambda input_file: ReconstructionJob(input_file, run_settings, context.device),
            context,
            "file",
        )
    return get_worst_outcome(results)
