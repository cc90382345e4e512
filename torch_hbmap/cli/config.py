"""Settings from YAML and the command line, mapped onto constructors by their type hints."""

import inspect
import itertools
import json
from argparse import ArgumentError
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc import locate
from typing import Any, Self, get_args

import yaml
from jsonargparse import ArgumentParser, Namespace, Unset, set_loader, set_parsing_settings
from jsonargparse.typing import register_type
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.cli import ct, microscope, operators  # noqa: F401 (configs use their classes)
from torch_hbmap.cli.config_validation import check_classes, check_config_file
from torch_hbmap.cli.sources import Source as Source
from torch_hbmap.cli.sources import expand_home_directory, normalize_separators
from torch_hbmap.cli.yaml_loader import load_yaml
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.kernels import AUTO_KERNEL_PATTERN, InputImage, load_kernel
from torch_hbmap.experiments.outputs import check_output_directory
from torch_hbmap.operators import Blur, Operator
from torch_hbmap.priors import Prior
from torch_hbmap.rules import Rule

AXES_HELP = "For plain arrays, a letter for each axis: C for channels; Z, Y and X for space."
#: Constructor parameters that default to a value from the input, and how errors describe them.
_INPUT_PARAMETERS = {
    "shape": "the shape of x, as in --shape '[512, 512]'",
    "truth": "the truth, so it works only with simulate",
    "kspace": "measured k-space, so it does not work with simulate",
    "image": "an input image, so it works only with hbmap run and hbmap compare",
    "acquisition": "measured projections, so it does not work with simulate",
    "spacing": "the spacing, which the input file does not state",
}
type _Instantiators = list[tuple[Callable[..., Any], type, bool]]

# With `unset_sentinel`, null is checked against a setting's type like any other value.
set_parsing_settings(docstring_parse_attribute_docstrings=True, unset_sentinel=True)
set_loader("yaml", load_yaml, (yaml.YAMLError, InputError))


class _SettingsParser(ArgumentParser):
    """Raises `ArgumentError` instead of exiting. An optional setting defaults to None."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(exit_on_error=False, parser_mode="yaml")
        super().__init__(*args, **kwargs)

    def add_argument(self, *args: Any, **kwargs: Any) -> Any:
        if type(None) in get_args(kwargs.get("type")):
            kwargs.setdefault("default", None)
        return super().add_argument(*args, **kwargs)


def create_parser(command: str, description: str) -> ArgumentParser:
    """Return a parser with the settings that every command has."""
    parser = _SettingsParser(
        prog=f"hbmap {command}",
        usage="%(prog)s [CONFIG.yaml] [--SETTING VALUE ...]",
        description=description,
    )
    parser.add_argument("--config", action="config", help="A YAML file of settings.")
    parser.add_argument("--output", type=str, default="out", help="The output directory.")
    parser.add_argument("--device", type=str, default="cpu", help="Any torch device.")
    parser.add_argument(
        "--overwrite",
        type=bool,
        nargs="?",
        const=True,
        default=False,
        help="Replace output files that no run on the same input wrote.",
    )
    return parser


def add_operator_arguments(parser: ArgumentParser) -> None:
    """Add `operator`, without the parameters that always come from the input."""
    default = {"class_path": "torch_hbmap.Identity"}
    parser.add_subclass_arguments(
        Operator, "operator", skip={"shape", "kspace", "image", "acquisition"}, default=default
    )


def add_model_arguments(parser: ArgumentParser, default: Reconstructor) -> None:
    """Add `model`, with the component classes of `default`."""
    parser.add_class_arguments(Reconstructor, "model", skip={"rule.init_args.truth"})
    # Explicit defaults can be adjusted, as in --model.prior.spacing, and appear in saved configs.
    for name in ("prior", "rule", "solver", "likelihood"):
        component = getattr(default, name)
        arguments = {
            flag: True for flag in ("learn", "adaptive") if getattr(component, flag, False)
        }
        spec = {"class_path": f"torch_hbmap.{type(component).__name__}", "init_args": arguments}
        parser.set_defaults({f"model.{name}": spec})


def add_checkpoint_argument(parser: ArgumentParser) -> None:
    """Add `checkpoint`, which names a trained model."""
    help_text = "A checkpoint of hbmap train, whose prior and rule replace those of model."
    parser.add_argument("--checkpoint", type=Source | None, help=help_text)


class Section:
    """A named entry of a mapping of settings, with its own parser. It is built on demand."""

    def __init_subclass__(cls) -> None:
        register_type(
            cls, serializer=cls.serialize, deserializer_exceptions=(ArgumentError, InputError)
        )

    def __init__(self, values: object) -> None:
        if not isinstance(values, dict | None):
            raise InputError(f"Expected a mapping of settings, not {values!r}.")
        self.parser = _SettingsParser()
        self.add_arguments(self.parser)
        self.settings = self.parser.parse_object(values or {})
        _check_settings(self.parser, self.settings)
        self.build = ComponentBuilder(self.parser, self.settings)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        """Declare the section's settings."""

    def serialize(self) -> dict[str, Any]:
        """Return the section as the lists, dicts and scalars of its YAML."""
        return serialize_settings(self.parser, self.settings)


def parse_settings(parser: ArgumentParser, argv: Sequence[str], *extra_bases: type) -> Namespace:
    """Parse and validate the settings. A first argument that is not an option is the config file.

    `extra_bases` are the base classes that the command accepts besides the package's own.
    """
    argv = ["--config", *argv] if argv and not argv[0].startswith("-") else list(argv)
    tokens = [token for argument in argv for token in argument.split("=", 1)]
    for option, value in itertools.pairwise(tokens):
        if option == "--config":
            check_config_file(value)
    settings = parser.parse_args(argv)
    _check_settings(parser, settings, *extra_bases)
    settings.output = normalize_separators(settings.output)
    return settings


def get_output_directory(settings: Namespace) -> Path:
    """Return `output` as a path, or raise `InputError` if it cannot be a directory."""
    output_directory = expand_home_directory(settings.output)
    check_output_directory(output_directory)
    return output_directory


def _check_settings(parser: ArgumentParser, settings: Namespace, *extra_bases: type) -> None:
    """Apply the checks that jsonargparse omits, some only for a `Section`."""
    for name, default in vars(parser.get_defaults()).items():
        if name != "config" and settings.get(name, Unset) is Unset:
            raise InputError(f"{name} is required.")
        if isinstance(default, Namespace) and settings.get(name) is None:
            raise InputError(f"{name} is null; expected a mapping. Omit it to use the default.")
    check_classes(settings, *extra_bases)


class ComponentBuilder:
    """Constructs the configured objects, and fills unset parameters with values from the input.

    A projector can take longer to build than to use, so the objects are reused while the values
    that they took from the input stay the same.
    """

    def __init__(self, parser: ArgumentParser, settings: Namespace) -> None:
        self.parser, self.settings = parser, settings
        self._components: Namespace | None = None
        self._used_values: dict[str, Any] = {}

    def __call__(self, **input_values: Any) -> Namespace:
        if spacing := input_values.get("spacing"):  # only the ratios matter, and λ keeps its scale
            input_values["spacing"] = [step / min(spacing) for step in spacing]
        if self._components is None or any(
            isinstance(value, Tensor) or value != input_values.get(name)
            for name, value in self._used_values.items()
        ):
            self._components, self._used_values = None, {}
            construct = partial(self._construct_component, input_values)
            instantiators: _Instantiators = [
                (construct, base, True) for base in (Operator, Prior, Rule)
            ]
            settings = self._load_blur_kernel(input_values.get("image"))
            components = self.parser.instantiate(settings, instantiators=instantiators)
            if components.get("checkpoint"):
                trained = load_trained_model(components.checkpoint, instantiators)
                components.model.prior, components.model.rule = trained.prior, trained.rule
            if "model" in components:  # the axes of a file are known, so y is never ambiguous
                components.model.checks_batch_axis = False
            self._components = components
        return self._components

    def _load_blur_kernel(self, image: InputImage | None) -> Namespace:
        """Return the settings, with the kernel for `image` if the operator is one `Blur`."""
        settings, key = self.settings.clone(), "operator.init_args.kernel"
        if image and settings.get(key) is not None and locate(settings.operator.class_path) is Blur:
            settings[key] = load_kernel(settings[key].source, settings[key], image)
            self._used_values["image"] = image
        return settings

    def _construct_component(
        self, input_values: dict[str, Any], component_class: type, /, *args: Any, **kwargs: Any
    ) -> Any:
        for name, value in kwargs.items():
            source = getattr(value, "source", "") if isinstance(value, Tensor) else ""
            if AUTO_KERNEL_PATTERN.fullmatch(source):
                raise InputError(
                    f"{name}={source} works only as the kernel of the operator Blur in hbmap run, "
                    f"not in {component_class.__name__} here. Expected a file."
                )
        parameters = inspect.signature(component_class).parameters
        for name in _INPUT_PARAMETERS.keys() & parameters.keys():
            if kwargs.get(name) is None:
                kwargs[name] = self._used_values[name] = input_values.get(name)
            if kwargs[name] is None and parameters[name].default is parameters[name].empty:
                raise InputError(f"{component_class.__name__} needs {_INPUT_PARAMETERS[name]}.")
        return component_class(*args, **kwargs)


def load_trained_model(path: str, instantiators: _Instantiators | None = None) -> Reconstructor:
    """Return a model with the prior and the rule of a checkpoint, and otherwise the defaults."""
    checkpoint = io.load_checkpoint(path)
    parser = _SettingsParser()
    parser.add_class_arguments(Reconstructor, "model")
    model_settings = {name: checkpoint["settings"]["model"][name] for name in ("prior", "rule")}
    try:
        settings = parser.parse_string(json.dumps({"model": model_settings}, ensure_ascii=False))
    except ArgumentError as error:
        raise InputError(f"The checkpoint {path} has invalid settings: {error}") from error
    check_classes(settings)
    model: Reconstructor = parser.instantiate(settings, instantiators=instantiators).model
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        raise InputError(f"The tensors in {path} do not match its settings: {error}") from error
    return model


def serialize_settings(
    parser: ArgumentParser, settings: Namespace, exclude: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the settings as lists, dicts and scalars. `overwrite` applies to one run only."""
    values = json.loads(parser.dump(settings, format="json", skip_unset=False))
    return {name: value for name, value in values.items() if name not in (*exclude, "overwrite")}


def dump_settings(parser: ArgumentParser, settings: Namespace) -> str:
    """Return a YAML config that repeats the run."""
    return str(parser.dump(_remove_overwrite(settings), format="yaml", skip_unset=False))


def _remove_overwrite(settings: Namespace) -> Namespace:
    settings = settings.clone()
    del settings["overwrite"]
    return settings
