"""Workloads that read files or run a command."""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import nibabel
import numpy as np
import scipy.io
import skimage.io
import torch
from timing import Job, parse_peak_megabytes
from torch import Tensor

import torch_hbmap as hb
from workloads.base import Row, Workload
from workloads.inputs import BATCH, COLOUR, LARGE, ODD, VOLUME, load_input, simulate_measurement

# Unlike its rusage, a child's VmHWM does not start from the peak memory of this process.
_PROGRAM = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("torch_hbmap", run_name="__main__")
"""
#: The directory that contains the imported package.
IMPORT_ROOT = Path(hb.__file__).parents[1]
_CONFIG_DIRECTORY = Path(__file__).resolve().parents[2] / "configs"


def _write_hdf5(path: Path, array: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["x"] = array


def _read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["x"][()]


def _write_bart(path: Path, array: np.ndarray) -> None:
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
    array.astype(np.complex64).T.tofile(path)


def _read_bart(path: Path) -> np.ndarray:
    shape = [int(size) for size in path.with_suffix(".hdr").read_text().splitlines()[1].split()]
    return np.fromfile(path, np.complex64).reshape(shape, order="F")


_IMAGE_FORMAT = (
    "scikit-image",
    lambda path, array: skimage.io.imsave(path, array.astype(np.uint8)),
    skimage.io.imread,
    (COLOUR, LARGE),
)
#: For each suffix: the usual library's name, writer and reader, and the names of the inputs.
FORMATS = {
    **dict.fromkeys(("png", "jpg", "bmp", "tif"), _IMAGE_FORMAT),
    "npy": ("NumPy", np.save, np.load, (VOLUME, LARGE)),
    "npz": ("NumPy", np.savez, lambda path: np.load(path)["arr_0"], (LARGE,)),
    "pt": (
        "torch",
        lambda path, array: torch.save(torch.tensor(array), path),
        lambda path: torch.load(path).numpy(),
        (LARGE,),
    ),
    "mat": (
        "SciPy",
        lambda path, array: scipy.io.savemat(path, {"x": array}),
        lambda path: scipy.io.loadmat(path)["x"],
        (LARGE,),
    ),
    "h5": ("h5py", _write_hdf5, _read_hdf5, (VOLUME, LARGE)),
    "nii.gz": (
        "NiBabel",
        lambda path, array: nibabel.Nifti1Image(array, np.eye(4)).to_filename(path),
        lambda path: nibabel.load(path).get_fdata(dtype=np.float32),
        (VOLUME,),
    ),
    "cfl": ("NumPy", _write_bart, _read_bart, (LARGE,)),
}


class _FileWorkload(Workload):
    def __init__(self) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)

    def close(self) -> None:
        self._temporary_directory.cleanup()


class ReaderWorkload(_FileWorkload):
    """Reading a file that its format's usual library wrote."""

    def __init__(self, suffix: str, input_name: str) -> None:
        super().__init__()
        self.library_name, write_array, self.read_array, _ = FORMATS[suffix]
        self.path, self.has_channels = self.directory / f"x.{suffix}", input_name == COLOUR
        write_array(
            self.path, load_input(input_name)[0].movedim(0, -1).squeeze().contiguous().numpy()
        )

    def run(self) -> Tensor:
        return hb.io.read(self.path)


class CommandWorkload(_FileWorkload):
    """An `hbmap` command in a new process and an empty working directory."""

    def __init__(self, *arguments: str | Path) -> None:
        super().__init__()
        self.arguments, self.peak_megabytes = arguments, 0.0

    def run(self) -> Path:
        working_directory = tempfile.mkdtemp(dir=self.directory)
        process = subprocess.run(
            [sys.executable, "-c", _PROGRAM, *self.arguments],
            cwd=working_directory,
            env=os.environ | {"PYTHONPATH": str(IMPORT_ROOT)},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise RuntimeError(f"hbmap exited with code {process.returncode}: {process.stderr}")
        self.peak_megabytes = max(self.peak_megabytes, parse_peak_megabytes(process.stdout))
        return Path(working_directory)

    def measure_megabytes(self, job: Job) -> float:
        job()
        return self.peak_megabytes

    def get_output(self, result: Path) -> Tensor | None:
        """Return the arrays, comparison scores or trained parameters that the command wrote."""
        values = [torch.from_numpy(np.load(path)) for path in sorted(result.rglob("*.npy"))]
        for path in result.rglob("results.csv"):
            rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
            values.append(torch.tensor([float(row["psnr"]) for row in rows]))
        for path in result.rglob("checkpoint.pt"):
            values += hb.io.load_checkpoint(path)["model"].values()
        return torch.cat([tensor.flatten() for tensor in values]) if values else None


class RunWorkload(CommandWorkload):
    """`hbmap run` on one noisy file for each sample of an input."""

    def __init__(self, input_name: str, *options: str) -> None:
        super().__init__()
        input_directory = self.directory / "inputs"
        input_directory.mkdir()
        self.images = simulate_measurement(hb.Identity(), load_input(input_name), 20.0)
        for index, image in enumerate(self.images):
            np.save(input_directory / f"{index}.npy", image.numpy())
        axes = "CZYX" if input_name == VOLUME else "CYX"
        self.arguments = ("run", *options, "--input", input_directory, "--axes", axes)


def list_reader_rows() -> Iterator[Row]:
    for suffix, (*_, input_names) in FORMATS.items():
        for input_name in input_names:
            yield f"{suffix}, {input_name}", partial(ReaderWorkload, suffix, input_name)


def list_command_rows() -> Iterator[Row]:
    yield "`run --help`: the start-up", partial(CommandWorkload, "run", "--help")
    for input_name in (COLOUR, ODD, LARGE, VOLUME):
        yield f"`run`, {input_name}", partial(RunWorkload, input_name)
    yield (
        "`run --figure false`, 256 files of 32×32",
        partial(RunWorkload, BATCH, "--figure", "false"),
    )
    comparison = ("compare", _CONFIG_DIRECTORY / "compare.yaml")
    yield "`compare configs/compare.yaml`", partial(CommandWorkload, *comparison)
    training = ("train", _CONFIG_DIRECTORY / "train-hyperprior.yaml", "--steps", "30")
    factory = partial(CommandWorkload, *training, "--images", "data:set11")
    yield "`train`, 30 steps of the hyper-prior", factory
