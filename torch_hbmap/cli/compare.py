"""The settings of `hbmap compare`."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentParser
from jsonargparse.typing import NonNegativeInt

from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.cli import config
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive
from torch_hbmap.experiments.comparison import run_comparison
from torch_hbmap.experiments.comparison_case import ComparisonSettings, MethodSpec, ProblemSpec
from torch_hbmap.experiments.fingerprints import compute_fingerprint, find_referenced_files
from torch_hbmap.experiments.inputs import list_input_files
from torch_hbmap.experiments.outputs import get_file_id
from torch_hbmap.experiments.runner import Outcome
from torch_hbmap.experiments.scoring import Scoring
from torch_hbmap.operators import Operator


class ProblemSection(config.Section):
    """An operator and one or more noise levels."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        config.add_operator_arguments(parser)
        parser.add_argument("--sigma", type=float | list[float], required=True)

    def build_operator(self, **input_values: Any) -> Operator:
        operator: Operator = self.build(**input_values).operator
        return operator


class MethodSection(config.Section):
    """A model, a checkpoint, or a directory of reconstructions."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        config.add_model_arguments(parser, Reconstructor())
        config.add_checkpoint_argument(parser)
        parser.add_argument("--folder", type=config.Source | None)
        parser.add_argument("--knows_sigma", type=bool, default=True)

    def create_spec(self) -> MethodSpec:
        return MethodSpec(
            lambda **input_values: self.build(**input_values).model,
            self.settings.knows_sigma,
            self.settings.folder,
            compute_fingerprint(self.serialize()),
        )


def create_command_parser() -> ArgumentParser:
    """Return the parser of this command."""
    description = "Score methods on simulated measurements of true images."
    parser = config.create_parser("compare", description)
    add_argument = parser.add_argument
    add_argument(
        "--images",
        type=config.Source | list[config.Source],
        required=True,
        help="The true images: files, directories or globs.",
    )
    add_argument("--axes", type=str | None, help=config.AXES_HELP)
    add_argument(
        "--from_kspace", type=bool, default=False, help="The files are fully sampled MRI scans."
    )
    add_argument(
        "--problems",
        type=dict[str, ProblemSection],
        required=True,
        help="By name: an operator, and sigma, which is a noise level or a list of them.",
    )
    add_argument(
        "--methods",
        type=dict[str, MethodSection],
        required=True,
        help="By name: a model as for hbmap run, a checkpoint, or a folder with PROBLEM/IMAGE.* "
        "for each case. With knows_sigma: false, a model estimates the noise level.",
    )
    add_argument("--seed", type=int, default=0, help="With a case's names, seeds its noise.")
    add_argument("--export", type=bool, default=False, help="Write y to measurements/PROBLEM/.")
    add_argument(
        "--figures", type=NonNegativeInt, default=1, help="Images to draw for each problem."
    )
    parser.add_class_arguments(Scoring, "score")
    return parser


def main(argv: Sequence[str]) -> Outcome:
    """Run the comparison, and return the worst outcome of its cases."""
    parser = create_command_parser()
    settings = config.parse_settings(parser, argv)
    for name in ("images", "problems", "methods"):
        if not settings[name]:
            raise InputError(f"{name} is empty; expected at least one entry.")
    directory = config.get_output_directory(settings)
    sources = settings.images if isinstance(settings.images, list) else [settings.images]
    images = list_input_files(sources, directory, [directory / "cases", directory / "measurements"])
    serialized = config.serialize_settings(parser, settings, exclude=("output",))
    read_paths = find_referenced_files([serialized, [image.source for image in images]])
    comparison_settings = ComparisonSettings(
        output_directory=directory,
        overwrite=settings.overwrite,
        input_file_ids={get_file_id(path) for path in read_paths},
        images=images,
        problems=_expand_problems(settings.problems),
        methods={name: section.create_spec() for name, section in settings.methods.items()},
        scoring=Scoring(**settings.score.as_dict()),
        axes=settings.axes,
        from_kspace=settings.from_kspace,
        seed=settings.seed,
        export=settings.export,
        figure_count=settings.figures,
        config_text=config.dump_settings(parser, settings),
    )
    return run_comparison(comparison_settings, settings.device)


def _expand_problems(sections: Mapping[str, ProblemSection]) -> list[ProblemSpec]:
    """Return one problem for each noise level, and check that their directory names are unique."""
    problems: dict[str, ProblemSpec] = {}
    for section_name, section in sections.items():
        if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*", section_name):
            raise InputError(
                f"The problem name {section_name!r} must be a directory name: not empty, with no "
                f"leading dot, and no slash, backslash, colon or control character."
            )
        sigmas = section.settings.sigma
        if sigmas == []:
            raise InputError(f"problems.{section_name}.sigma is empty; expected a noise level.")
        fingerprint = compute_fingerprint(section.serialize()["operator"])
        for sigma in sigmas if isinstance(sigmas, list) else [sigmas]:
            check_positive(f"problems.{section_name}.sigma", sigma, zero=True)
            name = f"{section_name}-{sigma:g}" if isinstance(sigmas, list) else section_name
            # Some file systems ignore case and Unicode normalisation.
            key = unicodedata.normalize("NFC", name).casefold()
            if key in problems:
                raise InputError(
                    f"Two problems have the same name: {problems[key].name!r} and {name!r}. A list "
                    f"of sigmas gives the names NAME-SIGMA. Rename one, or remove the duplicate."
                )
            problems[key] = ProblemSpec(name, sigma, section.build_operator, fingerprint)
    return list(problems.values())
