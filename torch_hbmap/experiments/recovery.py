"""Ownership of outputs whose manifest is missing, or was written by version 0.1.0 without owners.

The config that a command saves beside its outputs names their input.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.fingerprints import find_referenced_files, hash_values
from torch_hbmap.experiments.inputs import InputFile, list_input_files
from torch_hbmap.experiments.outputs import compute_checksum, load_manifest

TABLE_FILES = ("results.csv", "summary.md", "summary.tex", "compare.config.yaml")


def recover_run_files(directory: Path, name: str, input_file: InputFile) -> list[str]:
    """Return the files that `hbmap run` wrote as `name`, if it ran on `input_file`."""
    settings = _load_saved_config(directory / f"{name}.config.yaml")
    manifest = load_manifest(directory / f"{name}.json")
    source = (manifest or settings).get("input")
    if not isinstance(source, str):
        return []
    path, selector = io.split_source(source)
    has_same_path = f"{Path(path).resolve()}{selector}" in input_file.owners
    if manifest is not None:
        has_same_content = selector == input_file.selector and manifest["fingerprint"] == (
            _compute_original_fingerprint(settings, source, input_file)
        )
        return manifest["files"] if has_same_path or has_same_content else []
    if not has_same_path:
        return []
    names = [f"{name}.config.yaml", *([f"{name}.figure.png"] if settings.get("figure") else [])]
    for stem in (name, f"{name}.std") if settings.get("uncertainty") else (name,):
        # A run writes each image in the first of these formats that can hold it.
        for suffix in (io.split_name(input_file.path)[1], ".png", ".tif", ".npy"):
            if (directory / f"{stem}{suffix}").is_file():
                names += [stem + suffix, *([f"{stem}.hdr"] if suffix == ".cfl" else [])]
                break
    return names


def recover_table_files(directory: Path, images: Sequence[InputFile]) -> Sequence[str]:
    """Return the tables of `hbmap compare` in `directory`, if they are of any of `images`."""
    sources = _load_saved_config(directory / "compare.config.yaml").get("images")
    if not sources:
        return []
    try:
        previous = list_input_files([sources] if isinstance(sources, str) else sources, directory)
    except (InputError, OSError):  # the images have moved, so only their names can be compared
        names = {path.stem for path in directory.glob("cases/*/*.json")}
        is_owned = any(image.name in names for image in images)
    else:
        owners = {owner for image in previous for owner in image.owners}
        is_owned = any(not owners.isdisjoint(image.owners) for image in images)
    return TABLE_FILES if is_owned else []


def recover_case_files(manifest_path: Path) -> list[str]:
    """Return the files of a case of `hbmap compare`, including its manifest."""
    if (manifest := load_manifest(manifest_path)) is None:
        return []
    return [*manifest["files"], manifest_path.name]


def is_ownerless(manifest_path: Path) -> bool:
    """Return whether `manifest_path` is a manifest of version 0.1.0."""
    manifest = load_manifest(manifest_path)
    return manifest is not None and "owners" not in manifest


def _load_saved_config(path: Path) -> dict[str, Any]:
    with suppress(OSError, yaml.YAMLError):
        if isinstance(settings := yaml.safe_load(path.read_bytes()), dict):
            return settings
    return {}


def _compute_original_fingerprint(
    settings: dict[str, Any], source: str, input_file: InputFile
) -> str:
    """Return the fingerprint of version 0.1.0, had `source` held the content of `input_file`."""
    shared = {k: v for k, v in settings.items() if k not in ("input", "output", "device")}
    checksums = [compute_checksum(path) for path in find_referenced_files(shared)]
    return hash_values(
        hash_values("0.1.0", shared, checksums), hash_values("0.1.0", source, input_file.checksums)
    )
