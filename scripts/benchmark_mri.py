"""Time non-Cartesian MRI: single NUFFTs beside FINUFFT, and TV reconstruction beside SigPy."""

import argparse
import math
from functools import partial

import finufft
import numpy as np
import sigpy.mri
import torch
from timing import describe_machine, format_milliseconds, measure_median_seconds, time_job

import torch_hbmap as hb

COIL_COUNT, SIGMA, LAM = 8, 0.01, 0.005
TARGET_ERROR = 0.01  # the relative distance from the minimiser


def create_radial_trajectory(shape, spoke_count):
    """Return golden-angle spokes through the centre, with twofold oversampled readouts."""
    spokes = sigpy.mri.radial((spoke_count, shape[0], len(shape)), shape, dtype=np.float32)
    return torch.from_numpy(np.concatenate([-spokes[:, :0:-1], spokes], 1))


def compute_error(x, reference):
    return float((torch.as_tensor(x).flatten() - reference.flatten()).norm() / reference.norm())


def compare_transforms(shape, spoke_count):
    """Print the time of one transform of all coils, with plans made beforehand."""
    trajectory = create_radial_trajectory(shape, spoke_count)
    x = torch.randn(1, COIL_COUNT, *shape, dtype=torch.complex64)
    radians = (trajectory.flatten(0, -2).double() * 2 * math.pi / torch.tensor(shape)).T.numpy()
    scale = math.sqrt(math.prod(shape))
    exact_plan = finufft.Plan(2, shape, COIL_COUNT, 1e-10)
    exact_plan.setpts(*radians.copy())
    exact = torch.from_numpy(exact_plan.execute(x[0].cdouble().numpy())) / scale
    operator = hb.NonCartesianMRI(trajectory, shape)
    y = operator(x)
    methods = {"torch_hbmap": (partial(operator, x), partial(operator.adjoint, y), 1)}
    for oversampling in (1.25, 2.0):
        options = {"upsampfac": oversampling, "nthreads": torch.get_num_threads()}
        plan = finufft.Plan(2, shape, COIL_COUNT, 1e-4, dtype="complex64", **options)
        plan.setpts(*radians.astype(np.float32, order="C"))
        methods[f"FINUFFT, oversampling {oversampling}"] = (
            partial(plan.execute, x[0].numpy()),
            partial(plan.execute_adjoint, y[0].flatten(1).numpy()),
            scale,
        )
    jobs = {(name, index): method[index] for name, method in methods.items() for index in (0, 1)}
    seconds = measure_median_seconds(jobs)
    for name, (forward, _, gain) in methods.items():
        times = " | ".join(format_milliseconds(seconds[name, index]) for index in (0, 1))
        size = f"{'×'.join(map(str, shape))}, {spoke_count} spokes"
        print(f"| {size} | {name} | {times} | {compute_error(forward() / gain, exact):.0e} |")


def time_sigpy(create_app, reference, timeout_seconds):
    """Return SigPy's seconds with setup, iterations and error, at the target or the timeout."""
    app, seconds = time_job(create_app)
    iteration_count, error = 0, 1.0
    while error > TARGET_ERROR and seconds < timeout_seconds:
        seconds += time_job(app.alg.update)[1]
        iteration_count, error = iteration_count + 1, compute_error(app.x, reference)
    return seconds, iteration_count, error


def compare_reconstructions(size, spoke_count, timeout_seconds):
    """Print the time to come within `TARGET_ERROR` of the minimiser of anisotropic TV."""
    shape = size, size
    trajectory = create_radial_trajectory(shape, spoke_count)
    maps = torch.from_numpy(sigpy.mri.birdcage_maps((COIL_COUNT, *shape), dtype=np.complex64))
    # The border is zero, so SigPy's periodic differences give the same minimiser.
    truth = torch.from_numpy(sigpy.shepp_logan(shape, np.complex64))[None, None]
    y = hb.NonCartesianMRI(trajectory, shape, maps)(truth)
    y += SIGMA * math.sqrt(2) * torch.randn_like(y)

    def reconstruct(tol):
        operator = hb.NonCartesianMRI(trajectory, shape, maps)
        return hb.reconstruct(y, operator, 1.0, hb.L1(hb.FiniteDifference()), LAM, tol=tol)

    reference = reconstruct(1e-4).x
    for tol in (3e-2, 1e-2, 1e-3):
        result, seconds = time_job(partial(reconstruct, tol))
        error = compute_error(result.x, reference)
        print(
            f"| torch_hbmap, tol={tol} | {seconds:.2f} | {int(result.iterations)} | {error:.1e} |"
        )

    def create_app(prior_step=None, **options):
        if prior_step is not None:  # the k-space preconditioner of Ong, Uecker and Lustig (2020)
            data_steps = sigpy.mri.kspace_precond(maps.numpy(), coord=trajectory.numpy())
            prior_steps = np.full(2 * size**2, prior_step)
            options["sigma"] = np.concatenate([data_steps.real.ravel(), prior_steps], dtype="f4")
        return sigpy.mri.app.TotalVariationRecon(
            y[0].numpy(), maps.numpy(), LAM, coord=trajectory.numpy(), show_pbar=False, **options
        )

    create_app(1.0, max_power_iter=1).alg.update()  # numba compiles in the first call
    settings = [{"prior_step": step, "max_power_iter": 10} for step in (0.003, 0.02, 0.1)]
    settings += [{"solver": "ADMM", "rho": rho} for rho in (0.05, 0.3)] + [{}]
    for options in settings:
        create = partial(create_app, **options)
        seconds, count, error = time_sigpy(create, reference, timeout_seconds)
        print(f"| SigPy {options or 'defaults'} | {seconds:.2f} | {count} | {error:.1e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="The width of the 2-D image.")
    parser.add_argument("--timeout", type=float, default=45, help="Seconds for each SigPy run.")
    arguments = parser.parse_args()
    size = arguments.size
    torch.manual_seed(0)
    print(describe_machine())
    print("\n| 8 coils | Library | Forward, ms | Adjoint, ms | Error |\n|---|---|---|---|---|")
    compare_transforms((size, size), size // 4)
    compare_transforms((size, size), size * 3 // 2)
    compare_transforms((size // 4,) * 3, size**2 // 32)
    print("\n| Radial TV | Seconds | Iterations | Error |\n|---|---|---|---|")
    compare_reconstructions(size, size // 4, arguments.timeout)


if __name__ == "__main__":
    main()
