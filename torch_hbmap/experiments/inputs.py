"""The input files of a command, and the names of their outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.fingerprints import find_referenced_files, hash_values
from torch_hbmap.experiments.outputs import compute_checksum, load_manifest


@dataclass(frozen=True)
class InputFile:
    """One input of a command."""

    path: Path
    selector: str  #: the array and index within the file, from the colon on
    name: str  #: the stem of its outputs, unique within the run

    @property
    def source(self) -> str:
        """The argument for `io.load_record`."""
        return f"{self.path}{self.selector}"

    @cached_property
    def checksums(self) -> list[str]:
        """The SHA-256 of the file, and of its header file if it has one."""
        try:
            return [compute_checksum(path) for path in find_referenced_files(self.source)]
        except OSError:  # the job that reads the file reports the error
            return []

    @property
    def owners(self) -> list[str]:
        """Identifiers of this input: the path survives an edit, and the content survives a move."""
        content_id = hash_values(self.path.name, self.selector, self.checksums)
        return [f"{self.path.resolve()}{self.selector}", content_id]


def list_candidate_names(path: Path, selector: str) -> list[str]:
    """Return the possible output stems of an input, from the shortest to the most specific."""
    stem, full_name = io.split_name(path)[0], path.name.replace(".", "_")
    unique_name = f"{stem}_{hash_values(str(path), selector)[:8]}"
    return [stem, full_name, f"{path.parent.name}_{full_name}", unique_name]


def list_input_files(
    sources: Sequence[str], output_directory: Path, excluded_directories: Sequence[Path] = ()
) -> list[InputFile]:
    """Expand files, directories and globs, and give each file the shortest unique name.

    Directories and globs skip the results in `output_directory`, the results of their own other
    matches, and all files below `excluded_directories`.
    """
    entries: list[tuple[Path, str]] = []
    for pattern, selector in map(io.split_source, sources):
        paths = [path.absolute() for path in io.find(pattern)]
        if not io.locate_source(pattern).is_file():
            paths = _exclude_results(paths, output_directory.resolve(), excluded_directories)
        if not paths:
            raise InputError(
                f"{pattern} matches only results in output={output_directory}. Set another output."
            )
        entries += [(path, selector) for path in paths]
    entries = list(dict.fromkeys(entries))

    candidates = [list_candidate_names(*entry) for entry in entries]
    names, *longer_name_lists = zip(*candidates, strict=True)
    for longer_names in longer_name_lists:
        # Some file systems ignore case, and NAME.figure.png is an output of NAME.
        keys = [name.casefold().removesuffix(".figure").removesuffix(".std") for name in names]
        counts = Counter(keys)
        names = tuple(
            longer_name if counts[key] > 1 else name
            for name, longer_name, key in zip(names, longer_names, keys, strict=True)
        )
    return [InputFile(*entry, name) for entry, name in zip(entries, names, strict=True)]


def _exclude_results(
    paths: list[Path], output_directory: Path, excluded_directories: Sequence[Path]
) -> list[Path]:
    matches = {path.resolve() for path in paths}
    excluded = {directory.resolve() for directory in excluded_directories}

    def is_result(path: Path) -> bool:
        if not excluded.isdisjoint(path.parents):
            return True
        # The manifest of a.figure.png is a.json or a.figure.json.
        parts = path.name.split(".")
        for count in range(1, len(parts)):
            manifest = load_manifest(path.with_name(".".join([*parts[:count], "json"])))
            if manifest is not None and path.name in manifest["files"]:
                origin = Path(io.split_source(str(manifest.get("input")))[0]).resolve()
                return path.parent == output_directory or origin in matches
        return False

    return [path for path in paths if not is_result(path.parent.resolve() / path.name)]
