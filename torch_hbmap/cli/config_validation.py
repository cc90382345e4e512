"""Validation of a config file's text, and of the classes that settings name."""

from pathlib import Path
from pydoc import locate

import yaml
from jsonargparse import Namespace
from torch import nn

from torch_hbmap.cli.sources import expand_home_directory
from torch_hbmap.core.errors import InputError
from torch_hbmap.likelihoods import Likelihood
from torch_hbmap.operators import Operator
from torch_hbmap.priors import Denoiser, Prior
from torch_hbmap.rules import Rule
from torch_hbmap.solvers import Solver

MAX_CONFIG_BYTES, MAX_NESTING_DEPTH = 2**18, 32
_TYPOGRAPHIC_QUOTES = tuple("“”„‘’«")


def check_config_file(name: str) -> None:
    """Raise `InputError` for a config that is missing, empty, malformed or over the limits."""
    path = expand_home_directory(name)
    if not path.is_file():
        raise InputError(f"The config {path} does not exist.")
    if (size := path.stat().st_size) > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path} has {size} bytes, past the limit of {MAX_CONFIG_BYTES}. Put arrays in files."
        )
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not encoded in UTF-8. Save it as UTF-8. ({error})") from error
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes, as UTF-16 does. Save it as UTF-8.")
    try:
        _check_events(text, path)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {_describe_error(error, text)}") from error


def check_classes(settings: object, *extra_bases: type) -> None:
    """Raise `InputError` for a function or an unrelated class, which would run when built."""
    allowed_classes = (Likelihood, Operator, Prior, Rule, Solver, *extra_bases)
    if isinstance(settings, Namespace):
        settings = vars(settings)
    if isinstance(settings, dict) and "class_path" in settings:
        class_path = settings["class_path"]
        located = locate(class_path)
        if not (isinstance(located, type) and issubclass(located, allowed_classes)):
            names = ", ".join(base.__name__ for base in allowed_classes)
            raise InputError(f"class_path={class_path!r} must name a subclass of {names}.")
        if issubclass(located, Denoiser):  # its `module` is a network of any class
            extra_bases = (*extra_bases, nn.Module)
    if isinstance(settings, dict | list | tuple):
        for value in settings.values() if isinstance(settings, dict) else settings:
            check_classes(value, *extra_bases)
    elif callable(settings):
        raise InputError(f"A config may not name a function, such as {settings!r}. Use Python.")


def _check_events(text: str, path: Path) -> None:
    """Check the parser's events, which unlike a node tree need no recursion."""
    depth = max_depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if (max_depth := max(max_depth, depth)) > MAX_NESTING_DEPTH:
            raise InputError(f"{path} is nested past the limit of {MAX_NESTING_DEPTH} levels.")
        if isinstance(event, yaml.ScalarEvent) and not event.style and event.start_mark:
            location = f"{path}, line {event.start_mark.line + 1}: {event.value!r}"
            if event.value.startswith(_TYPOGRAPHIC_QUOTES):
                raise InputError(f'{location} has typographic quotes. Use straight quotes (").')
            if event.value.startswith("\xa0") or ":\xa0" in event.value:
                raise InputError(f"{location} has a no-break space. Use ordinary spaces.")
    if max_depth == 0:
        raise InputError(f"{path} is empty of settings. Write one `name: value` on each line.")


def _describe_error(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return str(error)
    line_index = error.problem_mark.line
    line = [*text.split("\n"), ""][min(line_index, text.count("\n") + 1)]
    advice = ""
    if "\t" in line:
        advice = " Indent with spaces, not tabs."
    elif "\\" in line:
        advice = " In double quotes, a backslash starts an escape. Use / or single quotes."
    elif "\xa0" in line:
        advice = " Replace the no-break spaces with ordinary spaces."
    elif any(quote in line for quote in _TYPOGRAPHIC_QUOTES):
        advice = ' Replace the typographic quotes with straight quotes (").'
    return f"{error.problem}, in line {line_index + 1}: {line[:100]!r}.{advice}"
