"""Read and write images and arrays, with their units, dtype, axes and metadata."""

import glob
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.formats import FORMATS
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader, parse_index, report_decoder_errors
from torch_hbmap.io.sources import locate_source

_SUFFIX_PATTERN = "|".join(map(re.escape, FORMATS))
_SOURCE_PATTERN = re.compile(
    rf"(.*?(?:{_SUFFIX_PATTERN})|skimage:\w+):([^\[]*)(?:\[(.*)\])?", re.IGNORECASE
)


class MissingFileError(InputError, FileNotFoundError):
    """A path supplied by the user does not exist."""


def split_source(source: str | Path) -> tuple[str, str]:
    """Split `FILE:NAME[INDEX]` into the file, and the selector from the colon on."""
    is_plain_path = ":" not in str(source) or Path(source).exists()
    match = None if is_plain_path else _SOURCE_PATTERN.fullmatch(str(source))
    return (match[1], str(source)[match.end(1) :]) if match else (str(source), "")


def split_name(path: Path) -> tuple[str, str]:
    """Return a file's stem, and its suffix in lower case."""
    length = len(".nii.gz") if path.name.lower().endswith(".nii.gz") else len(path.suffix)
    return path.name[: len(path.name) - length], path.name[len(path.name) - length :].lower()


def read(path: str | Path) -> Tensor:
    """Return a file's values as a floating or complex tensor, in the file's own units.

    An image is `(C, *spatial)`, and a plain array keeps its shape. `FILE:NAME` selects one of
    several arrays, and `FILE:NAME[::2, 0]` or `FILE:[::2]` a region, by the file's own axes.
    """
    return load_record(path).values


def load_record(source: str | Path) -> Record:
    """Read `FILE`, `FILE:NAME` or `FILE:NAME[INDEX]` with its metadata."""
    file, selector = split_source(source)
    name, _, index_text = selector.removesuffix("]").partition("[")
    index = parse_index(index_text)
    with open_reader(file + name) as reader:
        return reader.read_record(index)


@contextmanager
def open_reader(source: str | Path) -> Iterator[RegionReader]:
    """Open `FILE` or `FILE:NAME` for reading regions, without decoding the whole array."""
    file, selector = split_source(source)
    path = locate_source(file)
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Check the path.")
    if (suffix := split_name(path)[1]) not in FORMATS:
        raise InputError(f"{path} has no known format. Expected one of {', '.join(FORMATS)}.")
    with ExitStack() as resources:
        with report_decoder_errors(path):
            if path.stat().st_size == 0:
                raise InputError("it is empty.")
            reader = FORMATS[suffix].open_reader(path, selector[1:] or None, resources)
            if reader.dtype.kind not in "biufc" or 0 in reader.shape:
                raise InputError(
                    f"its array has shape {reader.shape} and dtype {reader.dtype}; expected at "
                    f"least one number."
                )
        yield reader


def save_record(base_path: Path, record: Record) -> Path:
    """Write `record` to `base_path` plus the record's suffix, and return that path."""
    path = base_path.with_name(base_path.name + record.suffix)
    FORMATS[record.suffix].write_record(path, record)
    return path


def find(source: str | Path) -> list[Path]:
    """Return the sorted files of a known format in a directory or a glob, or the file itself."""
    path = locate_source(source)
    if path.is_file():
        return [path]
    candidates = path.iterdir() if path.is_dir() else _expand_glob(path)
    visible = (file for file in candidates if not file.name.startswith(".") and file.is_file())
    if files := sorted(file for file in visible if split_name(file)[1] in FORMATS):
        return files
    if path.is_dir():
        raise InputError(f"{path} holds no file ending in {', '.join(FORMATS)}.")
    raise MissingFileError(f"There is no directory or file {path}. Check the path.")


def _expand_glob(pattern: Path) -> list[Path]:
    """Return the matches of `pattern`. Directories that exist are literal, even with brackets."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path(pattern.anchor))
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in matches]
