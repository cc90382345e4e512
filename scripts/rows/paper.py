"""The paper's problem against deepinv and pyproximal, until λ is within 1% and x within 1e-3.

The peers run scheme (7) around their primal-dual solvers. They get this package's operators, a
closed-form data prox, warm primal and dual starts, and the best of a grid of step sizes and inner
iteration counts, tuned against the reference solution. This package gets its defaults.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import deepinv
import pylops
import pyproximal
import torch
from timing import measure_median_seconds
from torch import Tensor
from workloads.solvers import PaperWorkload

from rows import Cells, compare_timings
from rows.peers import ProxWithoutValue, wrap_for_numpy
from torch_hbmap.operators.norm import compute_squared_norm

STEP_SIZES = (13, 9, 20, 6, 30, 4, 45)  # τλ, in grey levels
INNER_COUNTS = (2, 3, 5, 10, 20)
MAX_ITERATIONS = 600

#: Given τλ and the inner iteration count, yields (x, λ) after each outer iteration.
Peer = Callable[[float, int], Iterator[tuple[Tensor, float]]]


class Experiment:
    """The reference solution of a workload, and the peers' solvers for it."""

    def __init__(self, workload: PaperWorkload) -> None:
        self.y, self.operator, self.prior = workload.y, workload.operator, workload.prior
        self.shape, self.transform = workload.truth.shape, workload.prior.transform
        self.start, self.gram = self.operator.adjoint(self.y), self.operator.gram(workload.truth)
        self.target = self.gram.to_basis(self.start)
        self.transform_squared_norm = float(compute_squared_norm(self.transform, workload.truth))
        self.reference = workload.run(tol=0, max_iter=1500)

    def is_accurate(self, x: Tensor, lam: float) -> bool:
        error = (x - self.reference.x).norm() / self.reference.x.norm()
        return error.item() <= 1e-3 and abs(lam / self.reference.lam.item() - 1) <= 0.01

    def compute_next_lambda(self, x: Tensor) -> float:
        return x.numel() / (self.prior.value(x).item() + 1)

    def apply_data_prox(self, v: Tensor, tau: float) -> Tensor:
        z = self.gram.to_basis(v)
        z = torch.addcmul(self.target, self.gram.eigenvalues, z, value=-1, out=z)
        return torch.add(
            v, self.gram.from_basis(z), alpha=float(tau / (tau + PaperWorkload.sigma**2))
        )

    def iterate_deepinv(self, step: float, inner_count: int) -> Iterator[tuple[Tensor, float]]:
        data, prior = deepinv.optim.L2(), deepinv.optim.L1Prior()
        data.prox = lambda v, y, physics, gamma: self.apply_data_prox(v, gamma)
        prior.prox_conjugate = lambda z, _, gamma, lamb: z.clamp_(-float(lamb), float(lamb))
        physics = deepinv.physics.LinearPhysics(self.operator, self.operator.adjoint)
        state = (self.start, self.start, torch.zeros_like(self.transform(self.start)))
        lam = self.compute_next_lambda(self.start)
        while True:
            model = deepinv.optim.PDCP(
                K=self.transform,
                K_adjoint=self.transform.adjoint,
                data_fidelity=data,
                prior=prior,
                lambda_reg=lam,
                stepsize=step / lam,
                stepsize_dual=lam / (step * self.transform_squared_norm),
                max_iter=inner_count,
                g_first=True,
            )
            model.fixed_point.iterator.has_cost = model.has_cost = False
            state = model.fixed_point(self.y, physics, init={"est": state})[0]["est"]
            previous_lam, lam = lam, self.compute_next_lambda(state[0])
            state[2].mul_(lam / previous_lam)
            yield state[0], lam

    def iterate_pyproximal(self, step: float, inner_count: int) -> Iterator[tuple[Tensor, float]]:
        bands = self.transform(self.start)
        forward = wrap_for_numpy(self.transform, self.shape)
        adjoint = wrap_for_numpy(self.transform.adjoint, bands.shape)
        transform = pylops.FunctionOperator(
            forward, adjoint, bands.numel(), self.start.numel(), dtype="float32"
        )
        data = ProxWithoutValue()
        data.prox = wrap_for_numpy(self.apply_data_prox, self.shape)
        x, dual = self.start.numpy().ravel(), torch.zeros(bands.numel()).numpy()
        lam = self.compute_next_lambda(self.start)
        while True:
            prior = ProxWithoutValue()
            prior.proxdual = lambda z, _, lam=lam: z.clip(-lam, lam, out=z)
            tau, mu = step / lam, lam / (step * self.transform_squared_norm)
            x, dual = pyproximal.optimization.primaldual.PrimalDual(
                data, prior, transform, x, tau, mu, y0=dual, niter=inner_count, returny=True
            )
            estimate = torch.from_numpy(x).view(self.shape)
            previous_lam, lam = lam, self.compute_next_lambda(estimate)
            dual *= lam / previous_lam
            yield estimate, lam

    def apply_operators(self, iteration_count: int) -> None:
        for _ in range(iteration_count):
            self.gram.from_basis(self.gram.to_basis(self.start))


def run_peer(peer: Peer, step: float, inner_count: int, outer_count: int) -> None:
    for _ in itertools.islice(peer(step, inner_count), outer_count):
        pass


def tune_peer(experiment: Experiment, peer: Peer) -> tuple[float, int, int]:
    """Return the fastest step, inner count and outer count that reach the accuracy."""
    candidates = []
    for inner_count in INNER_COUNTS:
        best_step, outer_count = None, MAX_ITERATIONS // inner_count
        for step in STEP_SIZES:
            iterates = enumerate(itertools.islice(peer(step, inner_count), outer_count), 1)
            if count := next((k for k, state in iterates if experiment.is_accurate(*state)), None):
                best_step, outer_count = step, count
        if best_step is not None:
            candidates.append((best_step, inner_count, outer_count))
    seconds = measure_median_seconds({c: partial(run_peer, peer, *c) for c in candidates})
    return min(seconds, key=seconds.get)


def measure_row(workload: PaperWorkload) -> Cells:
    experiment = Experiment(workload)
    for iteration_count in itertools.count(1):
        job = partial(workload.run, tol=0, max_iter=iteration_count)
        if experiment.is_accurate((result := job()).x, result.lam.item()):
            break
    peers = {}
    solvers = {"deepinv": experiment.iterate_deepinv, "pyproximal": experiment.iterate_pyproximal}
    for name, peer in solvers.items():
        step, inner_count, outer_count = tune_peer(experiment, peer)
        label = f"{name}, {inner_count * outer_count} iterations"
        peers[label] = partial(run_peer, peer, step, inner_count, outer_count)
    job(compile=True)
    variants = {
        "Default `tol`": workload.run,
        "Compiled": partial(job, compile=True),
        "Operators only": partial(experiment.apply_operators, iteration_count),
    }
    cells = compare_timings(job, peers, variants, budget_seconds=12)
    return {"Iterations": str(iteration_count)} | cells
