"""Other libraries' solvers for ½‖y − Ax‖² + w·h(x), and the search for their best settings.

They use their own total variation. They get this package's A, closed-form data prox, first guess,
and any prior that they lack, and they stop at the first accurate iterate without testing for it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import deepinv
import pylops
import pyproximal
import torch
from skimage.restoration import denoise_tv_chambolle
from timing import Job, time_job
from torch import Tensor

import torch_hbmap as hb
from rows.peer_problem import PeerProblem
from torch_hbmap.core.tensors import compute_real_product

#: Given a step size, the weight of A relative to Ψ and a count, yields x every `count` iterations.
Peer = Callable[[float, float, int], Iterator[Tensor]]
_CHECK_INTERVAL = 4
_DIVERGED_ERROR = 1e6


class ProxWithoutValue(pyproximal.ProxOperator):
    """Skips the evaluation of the objective, which pyproximal uses only for logging."""

    def __call__(self, x: object) -> float:
        return 0.0


class Term(NamedTuple):
    """A term g(Kx) in the form that a primal-dual solver uses."""

    forward: Callable[[Tensor], Tensor]
    adjoint: Callable[[Tensor], Tensor]
    conjugate_prox: Callable[[Tensor, float], Tensor]
    squared_norm: float


class PeerSolvers:
    def __init__(self, problem: PeerProblem, weight: float) -> None:
        self.problem, self.weight = problem, weight
        self.is_tv = isinstance(problem.prior, hb.TotalVariation)
        self.prior_squared_norm = problem.transform_squared_norm

    def iterate_deepinv(self, step: float, balance: float, count: int) -> Iterator[Tensor]:
        term, start = self._add_data_term(self._create_deepinv_term(), balance), self.problem.start
        data, prior, prox = (
            deepinv.optim.L2(),
            deepinv.optim.L1Prior(),
            self.problem.create_data_prox(step),
        )
        data.prox = lambda v, y, physics, gamma: prox(v)
        prior.prox_conjugate = lambda z, _, gamma, lamb: term.conjugate_prox(z, float(gamma))
        model = deepinv.optim.PDCP(
            K=term.forward,
            K_adjoint=term.adjoint,
            data_fidelity=data,
            prior=prior,
            stepsize=step,
            stepsize_dual=1 / (step * term.squared_norm),
            max_iter=count,
            g_first=True,
        )
        model.fixed_point.iterator.has_cost = model.has_cost = False
        state, physics = (start, start, 0 * term.forward(start)), deepinv.physics.Denoising()
        while True:
            state = model.fixed_point(self.problem.y, physics, init={"est": state})[0]["est"]
            yield self.problem.get_image(state[0])

    def iterate_pyproximal(self, step: float, balance: float, count: int) -> Iterator[Tensor]:
        term, start = (
            self._add_data_term(self._create_pyproximal_term(), balance),
            self.problem.start,
        )
        dual, prox = 0 * term.forward(start), self.problem.create_data_prox(step)
        maps = wrap_for_numpy(term.forward, start.shape), wrap_for_numpy(term.adjoint, dual.shape)
        K = pylops.FunctionOperator(*maps, dual.numel(), start.numel(), dtype=dual.numpy().dtype)
        data, prior = ProxWithoutValue(), ProxWithoutValue()
        data.prox = wrap_for_numpy(lambda v, _: prox(v), start.shape)
        prior.proxdual = wrap_for_numpy(lambda z, s: term.conjugate_prox(z, float(s)), dual.shape)
        x, dual, mu = start.numpy().ravel(), dual.numpy().ravel(), 1 / (step * term.squared_norm)
        while True:
            x, dual = pyproximal.optimization.primaldual.PrimalDual(
                data, prior, K, x, step, mu, y0=dual, niter=count, returny=True
            )
            yield self.problem.get_image(torch.from_numpy(x).view(start.shape))

    def iterate_tv_denoiser(self, step: float, balance: float, count: int) -> Iterator[Tensor]:
        model = deepinv.models.TVDenoiser(tau=step, rho=1.8, n_it_max=count, crit=0)
        while True:
            yield model(self.problem.y, self.weight)

    def create_tuned_jobs(
        self, compute_error: Callable[[Tensor], float], timeout: float
    ) -> dict[str, Job]:
        """Return each peer at its best setting, if its error reaches 1 within `timeout` seconds."""
        problem = self.problem
        step = 0.1 * problem.estimate_prior_step() / self.weight
        # deepinv and pyproximal run the same algorithm, so they share their best setting.
        setting = _tune_peer(
            self.iterate_deepinv, compute_error, step, problem.gram is None, timeout
        )
        candidates = {
            "deepinv": (self.iterate_deepinv, setting),
            "pyproximal": (self.iterate_pyproximal, setting),
        }
        jobs = {}
        if self.is_tv and problem.is_denoising and problem.y.shape[1] == 1:
            setting = _tune_peer(self.iterate_tv_denoiser, compute_error, step, False, timeout)
            candidates["deepinv TVDenoiser"] = (self.iterate_tv_denoiser, setting)
            if count := self._find_chambolle_count(compute_error, timeout):
                jobs["scikit-image"] = partial(self._run_chambolle, count)
        return jobs | {
            name: lambda peer=peer, setting=setting: next(peer(*setting))
            for name, (peer, setting) in candidates.items()
            if setting
        }

    def _run_chambolle(self, count: int) -> Tensor:
        options = {"eps": 0, "max_num_iter": count, "channel_axis": 0}
        x = denoise_tv_chambolle(self.problem.y[:, 0].numpy(), self.weight, **options)
        return torch.from_numpy(x)[:, None]

    def _find_chambolle_count(
        self, compute_error: Callable[[Tensor], float], timeout: float
    ) -> int | None:
        for count in (round(8 * 1.3**k) for k in itertools.count()):
            x, seconds = time_job(partial(self._run_chambolle, count))
            if compute_error(x) <= 1:
                return count
            if seconds > timeout / 2:
                break
        return None

    def _create_hbmap_term(self) -> Term:
        prior, w = self.problem.prior, self.weight
        if isinstance(prior, hb.L1):
            prox = lambda z, s: z.clamp(-w, w)  # noqa: E731
        else:
            prox = lambda z, s: prior.conjugate_prox(z / w, torch.tensor([s / w])).mul_(w)  # noqa: E731
        return Term(prior.transform, prior.transform.adjoint, prox, self.prior_squared_norm)

    def _create_deepinv_term(self) -> Term:
        if not self.is_tv:
            return self._create_hbmap_term()
        denoiser = deepinv.models.TVDenoiser()

        def project_dual(u: Tensor, step: float) -> Tensor:
            if u.shape[1] == 1 and not u.is_complex():
                return denoiser.prox_sigma_g_conj(u, self.weight)
            # deepinv's projection does not couple the channels.
            squares = sum(
                compute_real_product(band, band)
                for plane in u.unbind(1)
                for band in plane.unbind(-1)
            )
            return u / (squares.sqrt()[:, None, ..., None] / self.weight).clamp_min(1)

        return Term(denoiser.nabla, denoiser.nabla_adjoint, project_dual, self.prior_squared_norm)

    def _create_pyproximal_term(self) -> Term:
        start = self.problem.start
        if not self.is_tv or start.is_complex():
            return self._create_hbmap_term()
        shape, axes = tuple(start.shape), range(2, start.ndim)
        parts = [pylops.FirstDerivative(shape, k, kind="forward", dtype="float32") for k in axes]
        gradient = pylops.VStack(parts)
        group_norm = pyproximal.L21(len(axes) * shape[1], self.weight)
        return Term(
            lambda x: torch.from_numpy(gradient.matvec(x.numpy().ravel())),
            lambda u: torch.from_numpy(gradient.rmatvec(u.numpy())).view(shape),
            lambda u, s: torch.from_numpy(group_norm.proxdual(u.numpy(), s)),
            self.prior_squared_norm,
        )

    def _add_data_term(self, prior: Term, balance: float) -> Term:
        """Return `prior`, stacked with the data term if that has no closed-form prox."""
        problem = self.problem
        if problem.gram:
            return prior
        A, y, shape = problem.operator, problem.y, prior.forward(problem.start).shape
        c = (balance * prior.squared_norm / problem.operator_squared_norm) ** 0.5

        def split_dual(z: Tensor) -> tuple[Tensor, Tensor]:
            return z[: shape.numel()].view(shape), z[shape.numel() :].view(y.shape)

        def apply_adjoint(z: Tensor) -> Tensor:
            u, v = split_dual(z)
            return torch.add(prior.adjoint(u), A.adjoint(v), alpha=c)

        def apply_conjugate_prox(z: Tensor, s: float) -> Tensor:
            u, v = split_dual(z)
            return _concatenate_flat(
                prior.conjugate_prox(u, s), v.sub(y, alpha=s * c).div_(1 + s * c**2)
            )

        # The spectra of A and Ψ peak at different frequencies, so their norms do not add.
        squared_norm = max(1, balance) * prior.squared_norm * 1.1
        return Term(
            lambda x: _concatenate_flat(prior.forward(x), c * A(x)),
            apply_adjoint,
            apply_conjugate_prox,
            squared_norm,
        )


def wrap_for_numpy(function: Callable[..., Tensor], shape: torch.Size) -> Callable[..., object]:
    return lambda v, *arguments: (
        function(torch.from_numpy(v).view(shape), *arguments).numpy().ravel()
    )


def _concatenate_flat(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def _tune_peer(
    peer: Peer,
    compute_error: Callable[[Tensor], float],
    step: float,
    tune_balance: bool,
    timeout: float,
) -> tuple[float, float, int] | None:
    """Minimise the iteration count by coordinate descent on a grid of step size and balance."""
    scores, max_count = {}, math.inf

    def get_setting(index: tuple[int, int]) -> tuple[float, float]:
        return step * 2.0 ** index[0], 4.0 ** index[1]

    def compute_score(index: tuple[int, int]) -> tuple[float, float]:
        """Return the iteration count that reaches the accuracy (or infinity) and the last error."""
        nonlocal max_count
        if index not in scores:
            elapsed, iterates = 0.0, peer(*get_setting(index), _CHECK_INTERVAL)
            for count in itertools.count(_CHECK_INTERVAL, _CHECK_INTERVAL):
                x, seconds = time_job(partial(next, iterates))
                elapsed, error = elapsed + seconds, compute_error(x)
                if not 1 < error < _DIVERGED_ERROR or count >= max_count or elapsed > timeout:
                    break
            if error < _DIVERGED_ERROR:
                max_count = min(max_count, count)
            else:
                error = math.inf
            scores[index] = (count if error <= 1 else math.inf, error)
        return scores[index]

    offsets = [(1, 0), (-1, 0), *([(0, 1), (0, -1)] if tune_balance else [])]
    index = (0, 0)
    while True:
        score = compute_score(index)
        neighbours = ((index[0] + i, index[1] + j) for i, j in offsets)
        improved = next((other for other in neighbours if compute_score(other) < score), None)
        if improved is None:
            return None if score[0] == math.inf else (*get_setting(index), score[0])
        index = improved
