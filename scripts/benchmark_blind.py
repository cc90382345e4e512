"""Blind deblurring of the 12 photographs with measured camera shake."""

import argparse
import itertools
import statistics
from functools import partial

import measured
import torch
from timing import describe_machine, time_job
from torch import Tensor

import torch_hbmap as hb

BORDER = 20  # the pixels on each side that are not scored
MAX_SHIFT = 15


def compute_aligned_psnrs(x: Tensor, truth: Tensor) -> tuple[float, float]:
    """Return the PSNR of a grey image at its best shift in whole pixels, and in quarter pixels."""
    target = truth[BORDER:-BORDER, BORDER:-BORDER]

    def compute_psnr(image: Tensor, shift: tuple[int, int]) -> float:
        region = image[BORDER + shift[0] :, BORDER + shift[1] :][: len(target), : target.shape[1]]
        return -10 * (region.clamp(0, 1) - target).square().mean().log10().item()

    shifts = itertools.product(range(-MAX_SHIFT, MAX_SHIFT + 1), repeat=2)
    best_shift = max(shifts, key=partial(compute_psnr, x))
    spectrum = torch.fft.rfft2(x)
    rows, columns = torch.fft.fftfreq(x.shape[0])[:, None], torch.fft.rfftfreq(x.shape[1])
    phases = (
        2j * torch.pi * (row * rows + column * columns) / 4
        for row, column in itertools.product(range(-2, 3), repeat=2)
    )
    shifted_images = (torch.fft.irfft2(spectrum * phase.exp(), x.shape) for phase in phases)
    return compute_psnr(x, best_shift), max(compute_psnr(i, best_shift) for i in shifted_images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="The side of the kernels. By default, 31.")
    parser.add_argument("--weight", type=float, help="A fixed λσ². By default the rule chooses it.")
    parser.add_argument("--count", type=int, help="The number of photographs. By default, all.")
    arguments = parser.parse_args()
    settings = {} if arguments.weight is None else {"sigma": 1.0, "rule": arguments.weight}

    print(describe_machine())
    print(
        "| Photograph | Input | Whole-pixel shift | Quarter-pixel shift | Seconds for the kernel |"
    )
    print("|---" * 5 + "|")
    rows = []
    for case in itertools.islice(measured.load_camera_shake(), arguments.count):
        kernel, seconds = time_job(partial(hb.estimate_kernel, case.y, arguments.size))
        blur = hb.Blur(kernel)
        x = blur.crop(hb.reconstruct(case.y, blur, **settings).x)
        rows.append([case.psnr(case.y), *compute_aligned_psnrs(x[0, 0], case.truth[0, 0]), seconds])
        print(f"| {len(rows)} |", *(f"{value:.2f} |" for value in rows[-1]), flush=True)
    print("| Mean |", *(f"{statistics.fmean(column):.2f} |" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
