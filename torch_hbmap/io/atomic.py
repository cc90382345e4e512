"""Atomic file writes that are safe beside concurrent processes."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import SoftFileLock, Timeout


@contextmanager
def create_staging_directory(output_directory: Path, name: str) -> Iterator[Path]:
    """Yield an empty hidden directory in `output_directory`, and delete it on exit.

    Concurrent callers with the same `name` get different directories. A directory left by a
    killed process is cleared and reused.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    for slot in itertools.count():
        directory = output_directory / f".partial-{name}{slot or ''}"
        # Unlike a native lock, a soft lock deletes its file on release.
        lock = SoftFileLock(f"{directory}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        break
    try:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()


@contextmanager
def stage_files(output_directory: Path, name: str) -> Iterator[Path]:
    """Yield a staging directory whose files move to `output_directory` if the block succeeds."""
    with create_staging_directory(output_directory, name) as directory:
        yield directory
        for path in list(directory.iterdir()):
            path.replace(output_directory / path.name)
