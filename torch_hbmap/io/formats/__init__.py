"""The reader and the writer of each file suffix. No reader unpickles objects."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from torch_hbmap.io.formats.bart import open_bart, write_bart
from torch_hbmap.io.formats.hdf5 import open_hdf5, write_hdf5
from torch_hbmap.io.formats.matlab import open_matlab, write_matlab
from torch_hbmap.io.formats.mri_hdf5 import open_mri_or_hdf5
from torch_hbmap.io.formats.nifti import open_nifti, write_nifti
from torch_hbmap.io.formats.numpy_arrays import open_npy, open_npz, write_npy, write_npz
from torch_hbmap.io.formats.pictures import open_picture, write_png
from torch_hbmap.io.formats.tiff import open_tiff
from torch_hbmap.io.formats.tiff_writer import write_tiff
from torch_hbmap.io.formats.torch_tensors import open_torch, write_torch
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader


class Format(NamedTuple):
    """The functions of one format family."""

    #: Takes the path, the array's name or None, and the stack that closes what it opens.
    open_reader: Callable[[Path, str | None, ExitStack], RegionReader]
    write_record: Callable[[Path, Record], None]


FORMATS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), Format(open_picture, write_png)),
    **dict.fromkeys((".tif", ".tiff"), Format(open_tiff, write_tiff)),
    ".npy": Format(open_npy, write_npy),
    ".npz": Format(open_npz, write_npz),
    ".pt": Format(open_torch, write_torch),
    ".mat": Format(open_matlab, write_matlab),
    **dict.fromkeys((".h5", ".hdf5", ".mrd"), Format(open_mri_or_hdf5, write_hdf5)),
    **dict.fromkeys((".hdf", ".nxs", ".nx"), Format(open_hdf5, write_hdf5)),
    **dict.fromkeys((".nii", ".nii.gz"), Format(open_nifti, write_nifti)),
    ".cfl": Format(open_bart, write_bart),
}
