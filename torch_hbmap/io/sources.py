"""Resolve a source to a path: a local file, a scikit-image sample or standard data."""

import csv
import os
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from torch_hbmap.core.errors import InputError

SKIMAGE, STANDARD = "skimage:", "data:"
_HOST = "https://raw.githubusercontent.com"


def locate_source(source: str | Path) -> Path:
    """Return the file or directory behind a path, `skimage:NAME` or `data:NAME`."""
    name = str(source)
    if name.startswith(SKIMAGE):
        return _locate_skimage_sample(name.removeprefix(SKIMAGE))
    if name.startswith(STANDARD):
        return _locate_standard_data(name.removeprefix(STANDARD).rstrip("/"))
    return Path(source).expanduser()


def _locate_skimage_sample(name: str) -> Path:
    data_directory = Path(str(files("skimage") / "data"))
    samples = {
        path.stem: path for path in data_directory.iterdir() if path.suffix in (".png", ".jpg")
    }
    if name not in samples:
        raise InputError(
            f"skimage:{name} does not exist. Expected one of {', '.join(sorted(samples))}."
        )
    return samples[name]


def _locate_standard_data(name: str) -> Path:
    """Return `name` under HBMAP_DATA, or else download it once from a pinned commit."""
    if "HBMAP_DATA" in os.environ:
        path = Path(os.environ["HBMAP_DATA"]).expanduser() / name
        if path.exists():
            return path
    catalogue = _read_catalogue()
    rows = [row for row in catalogue if f"{row['name']}/".startswith(f"{name}/")]
    rows += [row for row in catalogue if row["name"] == f"{name.removesuffix('.cfl')}.hdr"]
    if not rows:
        directories = sorted({row["name"].split("/")[0] for row in catalogue})
        raise InputError(
            f"data:{name} does not exist. Expected one of the directories "
            f"{', '.join(directories)}, or a file in one, as in data:classic/boat.png."
        )
    import pooch

    cache_directory = Path(pooch.os_cache("torch_hbmap"))
    for row in rows:
        url = f"{_HOST}/{row['repository']}/{row['commit']}/{quote(row['path'])}"
        target = cache_directory / row["name"]
        try:
            pooch.retrieve(url, row["sha256"], target.name, target.parent)
        except OSError as error:
            raise OSError(
                f"{row['name']} could not be downloaded from {url}. Save it under that name in a "
                f"directory, and set HBMAP_DATA to that directory."
            ) from error
        except ValueError as error:  # a checksum mismatch
            raise InputError(f"{url} differs from the pinned file: {error}") from error
    return cache_directory / name


def _read_catalogue() -> list[dict[str, str]]:
    table = (files(__package__) / "standard.tsv").read_text(encoding="utf-8")
    return list(csv.DictReader(table.splitlines(), delimiter="\t"))
