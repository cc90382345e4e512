"""A training step on 16 crops of 64×64, against deepinv's unrolled primal-dual solver.

The step differentiates the squared error of a total-variation reconstruction, with respect to λ and
to y. Each library gets its fastest setting at which both gradients are within 1%. deepinv gets a
closed-form data prox and the best of a grid of step sizes. It is timed with its native differences
and prox, and also with this package's faster ones.
"""

from functools import partial

import deepinv
import torch
from timing import measure_peak_megabytes
from torch import Tensor
from workloads.solvers import GradientWorkload, Model

import torch_hbmap as hb
from rows import Cells, compare_timings

ACCURACY = 0.01
TOLERANCES = (0.3, 0.2, 0.15, 1e-1, 7e-2, 5e-2, 3e-2, 2e-2, 1e-2, 5e-3, 3e-3, 2e-3, 1e-3)
STEP_SIZES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)  # τλ/σ
ITERATION_COUNTS = [round(20 * 1.1**k) for k in range(45)]


class GradientComparison:
    """The reference gradients of a workload, and deepinv's solver for it."""

    def __init__(self, workload: GradientWorkload) -> None:
        self.workload = workload
        converged_model = partial(workload.reconstruct_image, tol=0, max_iter=4000)
        self.reference = workload.compute_gradients(converged_model, torch.float64)

    def is_accurate(self, model: Model) -> bool:
        pairs = zip(self.workload.compute_gradients(model), self.reference, strict=True)
        return all(
            (actual - expected).norm() <= ACCURACY * expected.norm() for actual, expected in pairs
        )

    def run_deepinv(
        self, y: Tensor, lam: Tensor, step: float, iteration_count: int, native: bool = False
    ) -> Tensor:
        gradient, operator, tau = (
            hb.FiniteDifference(),
            self.workload.operator,
            step * self.workload.sigma / self.workload.lam,
        )
        data_fraction = tau / (tau + self.workload.sigma**2)
        data, prior = deepinv.optim.L2(), deepinv.optim.L12Prior()
        data.prox = lambda v, y, physics, gamma: (
            v + data_fraction * operator.adjoint(y - operator(v))
        )
        project = hb.TotalVariation().conjugate_prox
        forward, adjoint = gradient, gradient.adjoint
        if native:
            forward, adjoint = (
                deepinv.models.TVDenoiser.nabla,
                deepinv.models.TVDenoiser.nabla_adjoint,
            )
            project = lambda z, _: deepinv.models.TVDenoiser().prox_sigma_g_conj(z, 1.0)  # noqa: E731
        prior.prox_conjugate = lambda z, _, gamma, lamb: lam * project(z / lam, gamma)
        model = deepinv.optim.PDCP(
            K=forward,
            K_adjoint=adjoint,
            data_fidelity=data,
            prior=prior,
            stepsize=tau,
            stepsize_dual=1 / (8 * tau),
            max_iter=iteration_count,
            g_first=True,
            unfold=True,
            trainable_params=[],
        )
        model.fixed_point.iterator.has_cost = model.has_cost = False
        start = operator.adjoint(y)
        physics = deepinv.physics.LinearPhysics(operator, operator.adjoint)
        return model(y, physics, init={"est": (start, start, torch.zeros_like(forward(start)))})

    def tune_deepinv(self) -> Model:
        """Return the accurate model with the fewest iterations, by a descending search."""
        best_step, index = STEP_SIZES[0], len(ITERATION_COUNTS)
        for step in STEP_SIZES:
            for stride in (8, 1):
                while index >= stride and self.is_accurate(
                    partial(
                        self.run_deepinv,
                        step=step,
                        iteration_count=ITERATION_COUNTS[index - stride],
                    )
                ):
                    best_step, index = step, index - stride
        return partial(self.run_deepinv, step=best_step, iteration_count=ITERATION_COUNTS[index])


def measure_row(workload: GradientWorkload) -> Cells:
    comparison, model = GradientComparison(workload), workload.reconstruct_image
    tol = next(tol for tol in TOLERANCES if comparison.is_accurate(partial(model, tol=tol)))
    deepinv_model = comparison.tune_deepinv()
    variants = {
        "Compiled": partial(workload.run, tol=tol, compile=True),
        "Default `tol`": workload.run,
        "The same, unrolled": workload.get_jobs()["unrolled"],
        "deepinv with our kernels": partial(workload.compute_gradients, deepinv_model),
        "No gradient": partial(model, workload.y, torch.tensor(workload.lam)),
    }
    variants["Compiled"]()
    peer = partial(workload.compute_gradients, partial(deepinv_model, native=True))
    job = partial(workload.run, tol=tol)
    cells = compare_timings(job, {"deepinv": peer}, variants, budget_seconds=8)
    return cells | {"Peer's MB": f"{measure_peak_megabytes(peer):.0f}"}
