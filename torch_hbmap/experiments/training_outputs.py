"""The output directory of a training run: its checkpoint, its reports, and when it may resume."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.fingerprints import hash_values
from torch_hbmap.experiments.outputs import (
    OutputGroup,
    check_output_directory,
    compute_checksum,
    get_file_id,
    load_manifest,
)
from torch_hbmap.io.checkpoints import Checkpoint

#: One entry for each completed step.
TrainingHistory = list[dict[str, float]]

_CHECKPOINT_NAME = "checkpoint.pt"
_FIGURE_NAME, _HISTORY_NAME, _CONFIG_NAME = "training.png", "training.json", "training.config.yaml"
_MANIFEST_NAME = "training.manifest.json"
_OUTPUT_NAMES = (_CHECKPOINT_NAME, _FIGURE_NAME, _HISTORY_NAME, _CONFIG_NAME)
# Settings that may change when a run resumes.
_MUTABLE_SETTINGS = ("steps", "output", "device", "validate_every")


def is_training_output(path: Path, output_directory: Path) -> bool:
    """Return whether `path` is an output of an earlier training run in `output_directory`."""
    return (
        path.name in _OUTPUT_NAMES
        and (output_directory / _CHECKPOINT_NAME).exists()
        and path.parent.samefile(output_directory)
    )


class TrainingOutputs:
    """Saves and restores the state of one training run.

    Args:
        output_directory: Where the checkpoint and the reports are written.
        settings: Every setting, as plain values.
        config_text: The same settings as YAML.
        input_files: The files that the run reads, by the name of the setting that refers to them.
        overwrite: Whether to replace files of another run, and train from the first step.
    """

    def __init__(
        self,
        output_directory: Path,
        settings: dict[str, Any],
        config_text: str,
        input_files: Mapping[str, Sequence[Path]],
        overwrite: bool = False,
    ) -> None:
        check_output_directory(output_directory)
        self.checkpoint_path = output_directory / _CHECKPOINT_NAME
        self._directory, self._settings, self._config_text = output_directory, settings, config_text
        self._fixed_settings = {k: v for k, v in settings.items() if k not in _MUTABLE_SETTINGS}
        self._input_checksums = {
            name: hash_values(*map(compute_checksum, paths)) for name, paths in input_files.items()
        }
        self._checkpoint = self._load_checkpoint(overwrite)

        manifest_path = output_directory / _MANIFEST_NAME
        owners = {hash_values(self._fixed_settings, self._input_checksums)}
        if self._checkpoint is not None:  # a version with more settings computes another digest
            owners.update((load_manifest(manifest_path) or {}).get("owners", ()))
        self._group = OutputGroup(
            output_directory,
            manifest_path,
            sorted(owners),
            overwrite,
            {get_file_id(path) for paths in input_files.values() for path in paths},
            self._recover_output_names,
        )
        self._group.check_writable(_OUTPUT_NAMES)

    def restore_state(self, model: nn.Module, optimizer: Optimizer) -> TrainingHistory:
        """Load the checkpoint, if there is one, and return the history of its steps."""
        self._directory.mkdir(parents=True, exist_ok=True)  # raises before any step is lost
        if self._checkpoint is None:
            return []
        try:
            model.load_state_dict(self._checkpoint["model"])
            optimizer.load_state_dict(self._checkpoint["optimizer"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"{self.checkpoint_path} does not match model: {error}") from error
        return list(self._checkpoint["history"])

    def save_state(self, model: nn.Module, optimizer: Optimizer, history: TrainingHistory) -> None:
        """Write the checkpoint and the reports, unless they are already complete and current."""
        from torch_hbmap.experiments import plots

        fingerprint = hash_values(self._fixed_settings, self._input_checksums, history)
        if self._group.load_verified_manifest(fingerprint) is not None:
            return
        checkpoint = Checkpoint(
            settings=self._settings,
            input_checksums=self._input_checksums,
            model=model.state_dict(),
            optimizer=optimizer.state_dict(),
            history=history,
        )
        with self._group.write(fingerprint) as pending:
            pending.primary_file = _CHECKPOINT_NAME
            io.save_checkpoint(pending.directory / _CHECKPOINT_NAME, checkpoint)
            plots.save(plots.create_training_figure(history), pending.directory / _FIGURE_NAME)
            (pending.directory / _HISTORY_NAME).write_text(json.dumps(history), encoding="utf-8")
            (pending.directory / _CONFIG_NAME).write_text(self._config_text, encoding="utf-8")

    def _load_checkpoint(self, overwrite: bool) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None to start at the first step."""
        if not self.checkpoint_path.exists():
            return None
        try:
            checkpoint = io.load_checkpoint(self.checkpoint_path)
            self._check_resumable(checkpoint)
        except InputError as error:
            if overwrite:
                return None
            raise InputError(
                f"{error} To train from the first step, set another output or pass --overwrite."
            ) from error
        return checkpoint

    def _check_resumable(self, checkpoint: Checkpoint) -> None:
        stored = {k: v for k, v in checkpoint["settings"].items() if k not in _MUTABLE_SETTINGS}
        if changes := list(_describe_changes(stored, self._fixed_settings)):
            raise InputError(
                f"{self.checkpoint_path} was trained with other settings for {', '.join(changes)}. "
                f"Restore them to resume."
            )
        if changed_inputs := [
            name
            for name, checksum in checkpoint.get("input_checksums", {}).items()
            if checksum != self._input_checksums.get(name)
        ]:
            raise InputError(
                f"The files of {', '.join(changed_inputs)} have changed since "
                f"{self.checkpoint_path} was written. Restore them to resume."
            )

    def _recover_output_names(self) -> list[str]:
        """Return the files that belong to the resumed checkpoint, if there is no manifest."""
        if self._checkpoint is None:
            return []
        try:
            history = json.loads((self._directory / _HISTORY_NAME).read_bytes())
        except (OSError, ValueError):
            history = None
        is_prefix = (
            isinstance(history, list)
            and history == self._checkpoint["history"][: len(history) or 1]
        )
        return list(_OUTPUT_NAMES) if is_prefix else [_CHECKPOINT_NAME]


def _describe_changes(stored: Any, current: Any, key: str = "") -> Iterator[str]:
    """Yield each setting whose value differs. Settings newer than the checkpoint are ignored."""
    if isinstance(stored, dict) and isinstance(current, dict):
        same_class = stored.get("class_path") == current.get("class_path")
        for name in stored if same_class else ["class_path"]:
            yield from _describe_changes(stored.get(name), current.get(name), f"{key}.{name}")
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for index, pair in enumerate(zip(stored, current, strict=True)):
            yield from _describe_changes(pair[0], pair[1], f"{key}[{index}]")
    elif stored != current:
        yield f"{key.removeprefix('.')} ({stored!r}, now {current!r})"
