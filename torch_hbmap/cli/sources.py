"""Settings that name files: sources, and tensors that are read from them."""

import os
import re
from pathlib import Path

import torch
from jsonargparse.typing import Path as ConfigPath
from jsonargparse.typing import register_type
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.kernels import AUTO_KERNEL_PATTERN
from torch_hbmap.io.sources import SKIMAGE, STANDARD


class Source(str):
    """A path, a glob, or the name of standard data. A path in a config is relative to it."""

    __slots__ = ()


def normalize_separators(path: str) -> str:
    """Return `path` with slashes, so that a config written on Windows works on any system."""
    if re.search(r"[\x00-\x1f\x85\u2028\u2029]", path):
        raise InputError(
            f"The path {path!r} has a control character. In double quotes, a backslash starts an "
            f"escape. Use / or single quotes."
        )
    return path.replace("\\", "/")


def expand_home_directory(path: str) -> Path:
    """Return `path` with a leading `~` expanded, or raise `InputError` for an unknown user."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise InputError(f"The path {path!r} names an unknown home directory.") from error


def resolve_source(source: object) -> Source:
    """Return a source that is independent of the working directory and the config's location."""
    if not isinstance(source, str) or not source:
        raise InputError(f"Expected a path, not {source!r}. Put a numeric name in quotes.")
    path, selector = io.split_source(source)
    if path.startswith((SKIMAGE, STANDARD)):
        return Source(normalize_separators(source))
    # jsonargparse's path type knows which config is being parsed.
    absolute_path = ConfigPath(path, mode="").absolute
    if not os.path.exists(absolute_path):  # noqa: PTH110 (False for every invalid name)
        absolute_path = ConfigPath(normalize_separators(path), mode="").absolute
    return Source(absolute_path + selector)


def _read_tensor(source: object) -> Tensor:
    if isinstance(source, str) and AUTO_KERNEL_PATTERN.fullmatch(source):
        placeholder = torch.empty(0)  # `ComponentBuilder` replaces it for each input
        placeholder.source = source  # type: ignore[attr-defined]
        return placeholder
    resolved_source = resolve_source(source)
    record = io.load_record(resolved_source)
    values = record.values
    # A kernel or a mask in an image format has one channel, or three equal ones.
    if record.axes and (values == values[:1]).all():
        values = values[0]
    values.source = str(resolved_source)  # type: ignore[attr-defined]
    return values


register_type(Source, deserializer=resolve_source)
register_type(
    Tensor,
    serializer=lambda values: values.source,
    deserializer=_read_tensor,
    deserializer_exceptions=(InputError, OSError),
)
