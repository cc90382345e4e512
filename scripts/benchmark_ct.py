"""CT: total variation against deepinv, projections against ASTRA's CPU projector, and memory."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from timing import describe_machine, format_milliseconds, measure_median_seconds, time_job
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.metrics import psnr
from torch_hbmap.operators.ct.tomography import _estimate_gram_scale

# Both libraries must come this close, in dB, to the lower of their final PSNRs.
PSNR_MARGIN = 0.5
PEER_ITERATION_COUNT = 300
# deepinv runs with each of these iteration counts of its TV prox, and the faster one counts.
PEER_PROX_COUNTS = (3, 20)


def create_phantom(size: int) -> Tensor:
    image = hb.io.read("skimage:phantom")[None, :1] / 255
    return torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)


def create_operator(is_fan: bool, size: int, view_count: int) -> hb.Radon | hb.FanBeam:
    angles = torch.arange(view_count) * (360 if is_fan else 180) / view_count
    return hb.FanBeam(size, angles, 2 * size, size, size, 1.5) if is_fan else hb.Radon(size, angles)


def add_noise(y: Tensor, sigma: float) -> Tensor:
    return y + sigma * torch.randn(y.shape, generator=torch.Generator().manual_seed(0))


def iterate_deepinv(
    operator: hb.Radon | hb.FanBeam, truth: Tensor, sigma: float, weight: float, prox_count: int
) -> Iterator[tuple[float, float]]:
    """Yield the time and the PSNR of each FISTA iterate, from filtered back-projection.

    deepinv measures with its own projector. Building that and its norm is not timed.
    """
    import deepinv

    size = operator.size
    fan_parameters = {"pixel_spacing": 1, "source_radius": 2 * size, "detector_radius": size}
    physics = deepinv.physics.Tomography(
        torch.tensor(operator.angles),
        size,
        circle=True,
        normalize=False,
        fan_beam=isinstance(operator, hb.FanBeam),
        fan_parameters=fan_parameters | {"n_detector_pixels": size, "detector_spacing": 1.5},
    )
    y, prior = add_noise(physics.A(truth), sigma), deepinv.optim.TVPrior(n_it_max=prox_count)
    step = 1 / float(physics.compute_sqnorm(torch.ones_like(truth), verbose=False))
    start_time = time.perf_counter()
    projection = physics.A(x := physics.fbp(y))
    x = extrapolated = x * (projection * y).sum() / projection.square().sum()
    for iteration in range(PEER_ITERATION_COUNT):
        descended = extrapolated - step * physics.A_adjoint(physics.A(extrapolated) - y)
        previous, x = x, prior.prox(descended, gamma=step * weight)
        extrapolated = x + iteration / (iteration + 3) * (x - previous)
        yield time.perf_counter() - start_time, float(psnr(x, truth, 1.0))


def compare_total_variation(size: int, view_count: int) -> None:
    print("| Rays | Target, dB | Seconds | Iterations | deepinv, seconds | Ratio |")
    truth, sigma = create_phantom(size), size / 1000
    for is_fan in (False, True):
        operator = create_operator(is_fan, size, view_count)
        y = add_noise(operator(truth), sigma)
        result = hb.reconstruct(y, operator, sigma)
        weight = float(result.weight)
        peer_iterates = [
            iterate
            for prox_count in PEER_PROX_COUNTS
            for iterate in iterate_deepinv(operator, truth, sigma, weight, prox_count)
        ]
        peer_psnr = max(value for _, value in peer_iterates)
        target = min(float(psnr(result.x, truth, 1.0)), peer_psnr) - PSNR_MARGIN
        peer_seconds = min(seconds for seconds, value in peer_iterates if value >= target)
        for count in range(10, 1001, 10):
            _estimate_gram_scale.cache_clear()  # each timed solve computes its own step sizes
            solve = partial(hb.reconstruct, y, operator, 1.0, rule=weight, tol=0, max_iter=count)
            result, seconds = time_job(solve)
            if psnr(result.x, truth, 1.0) >= target:
                break
        print(
            f"| {'Fan' if is_fan else 'Parallel'} | {target:.2f} | {seconds:.2f} | {count} | "
            f"{peer_seconds:.2f} | {peer_seconds / seconds:.1f} |",
            flush=True,
        )


def compare_projections(size: int, view_count: int) -> None:
    import astra

    print("| Rays | Forward, ms | ASTRA | Adjoint, ms | ASTRA | Relative difference |")
    x = create_phantom(size + 1 - size % 2)  # with an odd size, both rotate about the same pixel
    size, volume = x.shape[-1], astra.create_vol_geom(*x.shape[2:])
    for is_fan in (False, True):
        operator = create_operator(is_fan, size, view_count)
        radians, y = torch.tensor(operator.angles).deg2rad().numpy(), operator(x)
        if is_fan:
            scan = astra.create_proj_geom("fanflat", 1.5, size, radians, 2 * size, size)
        else:
            scan = astra.create_proj_geom("parallel", 1.0, size, radians)
        peer = astra.OpTomo(
            astra.create_projector("line_fanflat" if is_fan else "linear", scan, volume)
        )
        jobs = [
            partial(operator, x),
            partial(peer.FP, x[0, 0].numpy()),
            partial(operator.adjoint, y),
            partial(peer.BP, y[0, 0].numpy()),
        ]
        seconds = measure_median_seconds(dict(enumerate(jobs)), 2.0).values()
        difference = (torch.from_numpy(jobs[1]()) - y).norm() / y.norm()
        cells = " | ".join(map(format_milliseconds, seconds))
        print(f"| {'Fan' if is_fan else 'Parallel'} | {cells} | {difference:.1e} |")


def measure_tooth() -> None:
    config = Path(__file__).parents[1] / "configs/ct-scan.yaml"
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "torch_hbmap", "run", config, "--output", output_directory]
        _, seconds = time_job(partial(subprocess.run, command, check=True))
    print(
        f"The whole tooth: {seconds:.0f} s, {get_peak_gigabytes(resource.RUSAGE_CHILDREN):.2f} GB"
    )


def measure_large_slice(size: int, view_count: int, max_iter: int) -> None:
    operator = create_operator(False, size, view_count)
    y = add_noise(operator(truth := create_phantom(size)), size / 1000)
    result, seconds = time_job(partial(hb.reconstruct, y, operator, max_iter=max_iter))
    print(
        f"{size}×{size} from {view_count} views: {float(psnr(result.x, truth, 1.0)):.2f} dB after "
        f"{int(result.iterations)} iterations, {seconds:.0f} s, "
        f"{get_peak_gigabytes(resource.RUSAGE_SELF):.2f} GB"
    )


def get_peak_gigabytes(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["deepinv", "astra", "tooth", "slice"])
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--views", type=int, default=90)
    parser.add_argument("--max_iter", type=int, default=10_000, help="Of each solve of slice.")
    arguments = parser.parse_args()
    print(describe_machine())
    match arguments.benchmark:
        case "deepinv":
            compare_total_variation(arguments.size, arguments.views)
        case "astra":
            compare_projections(arguments.size, arguments.views)
        case "tooth":
            measure_tooth()
        case "slice":
            measure_large_slice(arguments.size, arguments.views, arguments.max_iter)


if __name__ == "__main__":
    main()
