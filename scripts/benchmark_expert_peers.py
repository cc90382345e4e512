"""FieldOfExperts beside classical methods: its speed against BM3D, and its PSNR on set3c."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from benchmark_experts import DATASETS
from colour_demosaicing import demosaicing_CFA_Bayer_Menon2007
from deepinv.models import BM3D
from measured import Case
from scipy.fft import dct
from timing import describe_machine, measure_median_seconds, measure_peak_megabytes
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.core.tensors import draw_white_noise

# The orthonormal DCT across R, G and B is the opponent colour space that colour BM3D uses.
OPPONENT_MATRIX = torch.from_numpy(dct(torch.eye(3).numpy(), axis=0, norm="ortho"))


def denoise_with_bm3d(case: Case) -> Tensor:
    opponent = torch.einsum("lc,bchw->blhw", OPPONENT_MATRIX, case.y / 255)
    denoised = BM3D(use_legacy=False)(opponent, 25 / 255)
    return 255 * torch.einsum("lc,blhw->bchw", OPPONENT_MATRIX, denoised)


def demosaic_with_menon(case: Case) -> Tensor:
    pixels = demosaicing_CFA_Bayer_Menon2007(case.y[0].sum(0).numpy(), "RGGB")
    return torch.from_numpy(pixels).float().movedim(2, 0)[None]


def reconstruct_case(prior: hb.Prior, case: Case) -> Tensor:
    return hb.reconstruct(case.y, case.operator, prior=prior).x


def print_colour_table() -> None:
    priors = hb.TotalVariation(), hb.TotalVariation(chroma_weight=3), hb.FieldOfExperts()
    print("| Data | TV | TV, chroma_weight=3 | FieldOfExperts | Peer |\n" + "|---" * 5 + "|")
    for name, peer in (("set3c 25", denoise_with_bm3d), ("set3c mosaic", demosaic_with_menon)):
        methods: list[Callable[[Case], Tensor]] = [partial(reconstruct_case, p) for p in priors]
        means = (
            statistics.fmean(case.psnr(method(case)) for case in DATASETS[name]())
            for method in (*methods, peer)
        )
        print(f"| {name} |", " | ".join(f"{mean:.2f}" for mean in means), "|", flush=True)


def print_speed_table(sizes: list[int]) -> None:
    """Time the whole default call, which has no σ, and deepinv's own BM3D, which is given σ."""
    print(describe_machine())
    print("| Size | FieldOfExperts, s | MB | dB | BM3D, s | dB | Ratio |\n" + "|---" * 7 + "|")
    for size in sizes:
        truth = hb.io.read("skimage:camera")[None, :, :: 512 // size, :: 512 // size] / 255
        case = Case(truth + 0.1 * draw_white_noise(truth), hb.Identity(), truth, 1.0)
        ours = partial(reconstruct_case, hb.FieldOfExperts(), case)
        peer = partial(BM3D(use_legacy=False), case.y, 0.1)
        psnr, peer_psnr = case.psnr(ours()), case.psnr(peer())
        seconds, peer_seconds = (measure_median_seconds({0: job}, 2.0)[0] for job in (ours, peer))
        print(
            f"| {size}² | {seconds:.2f} | {measure_peak_megabytes(ours):.0f} | {psnr:.2f} | "
            f"{peer_seconds:.1f} | {peer_psnr:.2f} | {peer_seconds / seconds:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("speed", "colour"))
    parser.add_argument("--sizes", type=int, nargs="+", choices=(64, 256, 512), default=[256, 512])
    options = parser.parse_args()
    if options.table == "speed":
        print_speed_table(options.sizes)
    else:
        print_colour_table()


if __name__ == "__main__":
    main()
