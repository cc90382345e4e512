"""Ownership of output files, shared by all commands.

The files that one job writes form a group. A JSON manifest records the group's owners (identifiers
of the job's input), the checksum of each file, and a fingerprint of the job. A later job replaces
or deletes the files only if it has an owner in common with the manifest.
"""

import hashlib
import itertools
import json
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import SoftFileLock

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.atomic import create_staging_directory

Manifest = dict[str, Any]
#: The SHA-256 of each file by name, or None where it was not recorded.
Checksums = dict[str, str | None]

_LOCK_TIMEOUT_SECONDS = 300


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_manifest(path: Path) -> Manifest | None:
    """Return the manifest at `path`, or None if the file is missing, corrupt or not a manifest."""
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not (isinstance(manifest, dict) and "fingerprint" in manifest):
        return None
    names = manifest.get("files")
    # A manifest must not be able to name a file outside its group's directory.
    if isinstance(names, list) and all(isinstance(n, str) and Path(n).name == n for n in names):
        return manifest
    return None


def check_output_directory(output_directory: Path) -> None:
    """Raise `InputError` if `output_directory` or one of its parents is a file."""
    for path in (output_directory, *output_directory.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"output={output_directory}: {path} is a file; expected a directory.")


def get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode numbers, which are equal for all links to one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


@dataclass
class PendingOutputs:
    """The files of a group before they are committed."""

    directory: Path  #: the staging directory, where the caller writes the files
    #: Further fields for the manifest. After the commit, it is the whole manifest.
    report: Manifest = field(default_factory=dict)
    primary_file: str | None = None  #: listed first in the manifest


@dataclass(frozen=True)
class OutputGroup:
    """The output files of one job.

    Args:
        directory: Where the files are written.
        manifest_path: The JSON file that describes them.
        owners: Identifiers of the job's input, such as its path and its checksum.
        overwrite: Whether to replace files of other owners.
        input_file_ids: `get_file_id` of the files that the command reads. They are never replaced
            or deleted, even with `overwrite`.
        recover_files: Returns the names of the job's files if no manifest records owners, as in a
            directory written by version 0.1.0.
    """

    directory: Path
    manifest_path: Path
    owners: Collection[str]
    overwrite: bool = False
    input_file_ids: Collection[tuple[int, int]] = ()
    recover_files: Callable[[], Iterable[str]] = tuple

    def load_verified_manifest(self, fingerprint: str) -> Manifest | None:
        """Return the manifest if it has this fingerprint and every file matches its checksum."""
        manifest = load_manifest(self.manifest_path)
        if manifest is None or manifest["fingerprint"] != fingerprint:
            return None
        checksums = manifest.get("checksums", {})
        is_intact = all(self._has_content(name, checksums.get(name)) for name in manifest["files"])
        return manifest if is_intact else None

    def check_writable(self, names: Iterable[str] = ()) -> None:
        """Raise `InputError` if the manifest or a file with one of `names` may not be replaced."""
        owned = self._find_owned_files()
        for path in (*(self.directory / name for name in names), self.manifest_path):
            if not path.exists():
                continue
            if get_file_id(path) in self.input_file_ids:
                raise InputError(f"The run would overwrite the input {path}. Set another output.")
            if path.is_dir():
                raise InputError(f"The output file {path} is a directory. Set another output.")
            if not self.overwrite and (
                owned is None or (path != self.manifest_path and path.name not in owned)
            ):
                raise InputError(self._describe_conflict(path))

    @contextmanager
    def write(self, fingerprint: str | None = None) -> Iterator[PendingOutputs]:
        """Stage files, and replace the group's previous files with them if the block succeeds."""
        with create_staging_directory(self.directory, self.manifest_path.stem) as directory:
            pending = PendingOutputs(directory)
            yield pending
            paths = sorted(directory.iterdir(), key=lambda p: (p.name != pending.primary_file, p))
            checksums: Checksums = {path.name: compute_checksum(path) for path in paths}
            with self._create_lock():
                # A file that already has the new content loses nothing by being replaced.
                self.check_writable(n for n, c in checksums.items() if not self._has_content(n, c))
                previous = self._release_previous_files(checksums)
                # After a crash, this manifest still owns every file but verifies none.
                self._write_manifest(directory, {}, dict.fromkeys(previous | checksums), None)
                for path in paths:
                    path.replace(self.directory / path.name)
                report = _replace_non_finite(pending.report)
                pending.report = self._write_manifest(directory, report, checksums, fingerprint)

    def delete(self) -> None:
        """Delete the group's files and manifest, unless they have another owner."""
        if self._find_owned_files() is not None:
            with self._create_lock():
                if self._find_owned_files() is not None:
                    self._release_previous_files({})
                    self.manifest_path.unlink(missing_ok=True)

    def _has_content(self, name: str, checksum: str | None) -> bool:
        path = self.directory / name
        return path.is_file() and compute_checksum(path) == checksum

    def _create_lock(self) -> SoftFileLock:
        self.manifest_path.parent.mkdir(parents=True, exist_ok=True)
        return SoftFileLock(self.manifest_path.parent / ".hbmap.lock", _LOCK_TIMEOUT_SECONDS)

    def _find_owned_files(self) -> Checksums | None:
        """Return the files that an earlier job on the same input wrote, or None without one."""
        manifest = load_manifest(self.manifest_path)
        if manifest is None or "owners" not in manifest:
            return dict.fromkeys(self.recover_files()) or None
        return None if set(self.owners).isdisjoint(manifest["owners"]) else _get_checksums(manifest)

    def _release_previous_files(self, replacements: Checksums) -> Checksums:
        """Delete stale files, back up modified ones, and return those that are to be replaced."""
        previous = self._find_owned_files()
        if previous is None:  # with `overwrite`, the other owner's files become stale too
            manifest = load_manifest(self.manifest_path)
            previous = {} if manifest is None else _get_checksums(manifest)
        for name, checksum in previous.items():
            path = self.directory / name
            if not path.is_file() or get_file_id(path) in self.input_file_ids:
                continue
            if checksum and path.stat().st_size and compute_checksum(path) != checksum:
                _back_up_file(path)
            elif name not in replacements:
                path.unlink()
        return {name: checksum for name, checksum in previous.items() if name in replacements}

    def _write_manifest(
        self, staging: Path, report: dict[str, Any], checksums: Checksums, fingerprint: str | None
    ) -> Manifest:
        manifest = report | {
            "files": list(checksums),
            "fingerprint": fingerprint,
            "checksums": checksums,
            "owners": list(self.owners),
        }
        path = staging / self.manifest_path.name
        path.write_text(json.dumps(manifest, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        path.replace(self.manifest_path)
        return manifest

    def _describe_conflict(self, path: Path) -> str:
        other_input = (load_manifest(self.manifest_path) or {}).get("input")
        if other_input and self._find_owned_files() is None:
            cause = f"is a result of another input, {other_input}"
        else:
            cause = "was not written by a run on this input"
        return f"{path} already exists and {cause}. Set another output, or pass --overwrite."


def _get_checksums(manifest: Manifest) -> Checksums:
    return {name: manifest.get("checksums", {}).get(name) for name in manifest["files"]}


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _back_up_file(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.{index}.bak") for index in itertools.count(1))
    backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    warnings.warn(f"{path} was modified after it was written. Moved it to {backup}.", stacklevel=1)
