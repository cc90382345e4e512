"""The defaults on measured data, against total variation's oracle and the best automatic peer."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import measured
import numpy as np
import sigpy.mri
import torch
from measured import Case, convert_to_batch
from skimage import restoration, transform
from timing import describe_machine, time_job
from torch import Tensor

import torch_hbmap as hb

TVAL3 = {10: 24.27, 30: 29.81, 40: 31.89}  # from Table I of You et al., COAST (2021)


def run_wiener(case: Case) -> Tensor:
    kernel = case.operator.kernel.numpy()
    margin = 2 * len(kernel)
    padded = np.pad(case.y[0, 0].numpy(), margin, "edge")
    x, _ = restoration.unsupervised_wiener(padded, kernel / kernel.sum(), rng=0)
    return convert_to_batch(x[margin:-margin, margin:-margin])


def run_sense(case: Case) -> Tensor:
    arrays = case.y[0].numpy(), case.operator.maps.numpy()
    return torch.from_numpy(sigpy.mri.app.SenseRecon(*arrays, 0.01, show_pbar=False).run())[
        None, None
    ]


def run_filtered_back_projection(case: Case) -> Tensor:
    bins = np.arange(160)
    centred = [np.interp(bins + case.operator.center - 80, bins, row) for row in case.y[0, 0]]
    angles = np.array(case.operator.angles)
    return convert_to_batch(transform.iradon(np.array(centred).T, angles, filter_name="hann"))


def run_calibrated_denoiser(case: Case) -> Tensor:
    y, weights = case.y[0, 0].numpy(), {"weight": np.geomspace(0.01, 1, 15)}
    denoise = restoration.calibrate_denoiser(y, restoration.denoise_tv_chambolle, weights)
    return convert_to_batch(denoise(y))


PEERS = {
    "Camera shake": ("unsupervised_wiener", run_wiener),
    "Brain MRI": ("SigPy SENSE", run_sense),
    "Tooth CT": ("FBP, Hann", run_filtered_back_projection),
    "Confocal": ("calibrate_denoiser", run_calibrated_denoiser),
    "Wide-field": ("calibrate_denoiser", run_calibrated_denoiser),
}


def format_scores(method: Callable[[Case], Tensor], cases: list[Case]) -> str:
    """Return table cells with the mean PSNR and the seconds of the slowest case."""
    scores, seconds = [], []
    for case in cases:
        x, duration = time_job(partial(method, case))
        seconds.append(duration)
        scores.append(case.psnr(x))
    return f"{statistics.fmean(scores):.2f} | {max(seconds):.1f}"


def run_default(case: Case, prior: hb.Prior | None = None) -> Tensor:
    return hb.reconstruct(case.y, case.operator, prior=prior).x


def compute_oracle_psnr(case: Case) -> float:
    """Maximise the PSNR by a line search from the default λ, in steps of a factor 1.25."""
    result = hb.reconstruct(case.y, case.operator)
    best_psnr = case.psnr(result.x)
    for factor in (1.25, 0.8):
        weight = result.weight * factor
        while (
            psnr := case.psnr(hb.reconstruct(case.y, case.operator, 1.0, rule=weight).x)
        ) > best_psnr:
            best_psnr, weight = psnr, weight * factor
    return best_psnr


def time_sigpy_total_variation() -> str:
    """Report SigPy's time to reach its converged PSNR to 0.05 dB, at its best λ of a grid."""
    (case,) = measured.load_mri()

    def run_sigpy(lam: float, iteration_count: int) -> tuple[float, float]:
        arrays = case.y[0].numpy(), case.operator.maps.numpy()
        create_app = partial(
            sigpy.mri.app.TotalVariationRecon, max_iter=iteration_count, show_pbar=False
        )
        x, seconds = time_job(lambda: create_app(*arrays, lam).run())
        return case.psnr(torch.from_numpy(x)[None, None]), seconds

    converged_psnr, lam = max((run_sigpy(lam, 1000)[0], lam) for lam in (0.13, 0.18, 0.25))
    for iteration_count in range(100, 1001, 100):
        psnr, seconds = run_sigpy(lam, iteration_count)
        if psnr >= converged_psnr - 0.05:
            break
    return (
        f"SigPy's TV at λ = {lam}: {psnr:.2f} dB "
        f"after {iteration_count} iterations, {seconds:.1f} s"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine())
    print("| Data | Default | Seconds | TV's oracle | Peer | Seconds | |" + "\n" + "|---" * 7 + "|")
    for dataset, load_cases in measured.KINDS.items():
        cases, (name, peer) = list(load_cases()), PEERS[dataset]
        best_psnr = statistics.fmean(map(compute_oracle_psnr, cases))
        print(
            f"| {dataset} | {format_scores(run_default, cases)} | {best_psnr:.2f} | "
            f"{format_scores(peer, cases)} | {name} |"
        )
    for percent, published in TVAL3.items():
        cells = format_scores(run_default, list(measured.load_set11(percent)))
        print(f"| Set11 at {percent}% | {cells} | | {published} | | TVAL3, published |")

    print(time_sigpy_total_variation())
    sinogram, full_operator = measured.read_tooth_scan(views=slice(None))
    errors = (full_operator(run_default(next(measured.load_ct()))) - sinogram)[0, 0]
    unused = errors[torch.arange(len(errors)) % 8 > 0]
    print(f"CT: RMS error {unused.square().mean().sqrt():.4f} on the {len(unused)} unused views")


if __name__ == "__main__":
    main()
