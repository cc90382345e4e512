"""Checkpoints of `hbmap train`. They hold tensors and plain values, so loading runs no code."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.atomic import stage_files

FORMAT_VERSION = 1
_FIELD_TYPES = {"settings": dict, "model": dict, "optimizer": dict, "history": list}


class Checkpoint(TypedDict):
    """The state needed to use a model or to resume its training."""

    settings: dict[str, Any]  #: as in the YAML file
    model: dict[str, Any]  #: the model's `state_dict`
    optimizer: dict[str, Any]  #: the optimizer's `state_dict`
    history: list[dict[str, float]]  #: one entry for each completed step
    #: By setting, a digest of the files that it refers to. Version 0.1.0 does not write it.
    input_checksums: NotRequired[dict[str, str]]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `path` atomically, so that an interrupt leaves the previous checkpoint intact."""
    with stage_files(path.parent, path.name) as staging_directory:
        torch.save({"format": FORMAT_VERSION, **checkpoint}, staging_directory / path.name)


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Load a checkpoint onto the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no checkpoint {path}. Check the path.")
    message = f"{path} is damaged, or is not a checkpoint of hbmap train."
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a different type for each kind of corruption
        raise InputError(message) from error
    if not (isinstance(content, dict) and isinstance(content.get("format"), int)):
        raise InputError(message)
    if content["format"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format={content['format']}; expected {FORMAT_VERSION}. "
            f"Upgrade torch_hbmap."
        )
    if not all(isinstance(content.get(name), kind) for name, kind in _FIELD_TYPES.items()):
        raise InputError(message)
    return cast(Checkpoint, content)
