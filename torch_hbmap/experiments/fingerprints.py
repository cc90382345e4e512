"""Fingerprints that change whenever a job's result could."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from torch_hbmap import __version__, io
from torch_hbmap.experiments.outputs import compute_checksum


def hash_values(*values: object) -> str:
    """Return the SHA-256 of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def find_referenced_files(settings: object) -> Iterator[Path]:
    """Yield each file that serialised settings name."""
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from find_referenced_files(value)
    elif isinstance(settings, str):
        path = io.locate_source(io.split_source(settings)[0])
        if path.is_file():
            yield path
            if path.suffix == ".cfl" and path.with_suffix(".hdr").is_file():
                yield path.with_suffix(".hdr")


def compute_fingerprint(settings: object) -> str:
    """Hash serialised settings, the content of the files that they name, and the version."""
    checksums = [compute_checksum(path) for path in find_referenced_files(settings)]
    return hash_values(__version__, settings, checksums)
