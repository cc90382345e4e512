"""Reading and writing images, arrays and checkpoints."""

from torch_hbmap.io.atomic import stage_files
from torch_hbmap.io.checkpoints import load_checkpoint, save_checkpoint
from torch_hbmap.io.files import (
    find,
    load_record,
    open_reader,
    read,
    save_record,
    split_name,
    split_source,
)
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader
from torch_hbmap.io.sources import locate_source

__all__ = [
    "Record",
    "RegionReader",
    "find",
    "load_checkpoint",
    "load_record",
    "locate_source",
    "open_reader",
    "read",
    "save_checkpoint",
    "save_record",
    "split_name",
    "split_source",
    "stage_files",
]
