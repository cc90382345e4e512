"""Public measurements from HBMAP_DATA, each with its operator and its scoring."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import scipy.io
import torch
from torch import Tensor

import torch_hbmap as hb

DATA_DIRECTORY = Path(os.environ.get("HBMAP_DATA", "."))
# For each kernel, the shift in pixels that registers the truth with its photographs.
TRUTH_SHIFTS = {"01": (0, 1), "04": (-2, 3), "06": (-4, 4)}


class Case(NamedTuple):
    y: Tensor
    operator: hb.Operator
    truth: Tensor
    peak: float
    #: Selects the scored region of x and of the truth.
    select_region: Callable[[Tensor], Tensor] = lambda x: x

    def psnr(self, x: Tensor) -> float:
        return hb.metrics.psnr(
            self.select_region(x), self.select_region(self.truth), self.peak, batched=False
        )


def convert_to_batch(array: np.ndarray) -> Tensor:
    return torch.tensor(array.copy(), dtype=torch.float32)[None, None]


def load_camera_shake() -> Iterator[Case]:
    for path in sorted((DATA_DIRECTORY / "levin09").glob("*.mat")):
        file = scipy.io.loadmat(path)
        blur = hb.Blur(convert_to_batch(file["f"][::-1, ::-1])[0, 0])
        truth = convert_to_batch(file["x"]).roll(TRUTH_SHIFTS[path.stem[-2:]], (2, 3))

        def select_region(x: Tensor, blur: hb.Blur = blur, truth: Tensor = truth) -> Tensor:
            return (x if x.shape == truth.shape else blur.crop(x))[..., 20:-20, 20:-20].clamp(0, 1)

        yield Case(convert_to_batch(file["y"]), blur, truth, 1.0, select_region)


def read_kspace(name: str) -> Tensor:
    values = np.fromfile(DATA_DIRECTORY / f"mri_brain/{name}.cfl", np.complex64).reshape(
        8, 180, 230
    )
    return torch.from_numpy(values).mT.contiguous()[None]


def load_mri() -> Iterator[Case]:
    y, maps = (
        read_kspace("und2x2"),
        torch.from_numpy(np.load(DATA_DIRECTORY / "mri_brain/espirit_maps.npy")),
    )
    truth = hb.MRI(torch.ones(230, 180), maps).adjoint(read_kspace("full"))
    mask = maps.abs().sum(0) > 0
    operator = hb.MRI((y[0] != 0).any(0), maps)
    yield Case(y, operator, truth, truth.abs().max().item(), lambda x: x.abs()[..., mask])


def read_tooth_scan(row: int = 0, views: slice = slice(0, None, 8)) -> tuple[Tensor, hb.Radon]:
    with h5py.File(DATA_DIRECTORY / "ct_tooth/tooth.h5") as file:
        fields = (file[f"exchange/{name}"][:, row] for name in ("data", "data_white", "data_dark"))
        sinogram = hb.Radon.sinogram(*map(torch.from_numpy, fields))
        angles = torch.from_numpy(file["exchange/theta"][:])
    binned = sinogram.unflatten(1, (-1, 4)).mean(2)
    return binned[None, None, views], hb.Radon(160, angles[views], 73.675)


def load_ct() -> Iterator[Case]:
    truth, squared_offsets = (
        convert_to_batch(np.load(DATA_DIRECTORY / "ct_tooth/reference_160.npy")),
        (torch.arange(160) - 80) ** 2,
    )
    mask = squared_offsets[:, None] + squared_offsets < 73**2
    yield Case(
        *read_tooth_scan(), truth, (truth.max() - truth.min()).item(), lambda x: x[..., mask]
    )


def load_microscopy(raw_name: str, averaged_name: str) -> Iterator[Case]:
    y, truth = (
        hb.io.read(DATA_DIRECTORY / "microscopy" / name)[None, :, 128:384, 128:384] / 255
        for name in (raw_name, averaged_name)
    )
    for channel, target in zip(y.split(1, 1), truth.split(1, 1), strict=True):
        yield Case(channel, hb.Identity(), target, 1.0)


def load_set11(percent: int) -> Iterator[Case]:
    matrix = convert_to_batch(
        scipy.io.loadmat(DATA_DIRECTORY / f"set11_phi/phi_0_{percent}_1089.mat")["phi"]
    )[0, 0]
    for path in hb.io.find(DATA_DIRECTORY / "set11"):
        truth = hb.io.read(path)[None] / 255
        operator = hb.BlockSensing(matrix, truth.shape[2:])
        yield Case(operator(truth), operator, truth, 1.0, lambda x: x.clamp(0, 1))


KINDS: dict[str, Callable[[], Iterator[Case]]] = {
    "Camera shake": load_camera_shake,
    "Brain MRI": load_mri,
    "Tooth CT": load_ct,
    "Confocal": lambda: load_microscopy("Confocal_FISH_3.png", "gt_Confocal_FISH_3.png"),
    "Wide-field": lambda: load_microscopy(
        "WideField_BPAE_raw_rgb_new1.png", "WideField_BPAE_gt_rgb_new1.png"
    ),
}
