"""The values that rules, noise estimators and the driver exchange."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_hbmap.core.batching import map_batch, merge_batches
from torch_hbmap.core.results import History, Noise, Status
from torch_hbmap.noise import NoiseModel

STATUSES = tuple(Status)


def encode_status(status: Status) -> int:
    """Return the integer that represents `status` in a tensor."""
    return STATUSES.index(status)


class Regularisation(NamedTuple):
    """λ and the weight w = λσ² of each sample. Solvers use only the weight."""

    lam: Tensor
    weight: Tensor

    @classmethod
    def from_lam(cls, lam: Tensor, sigma: Tensor) -> Self:
        """Derive the weight from λ."""
        return cls(lam, lam * sigma.square())

    @classmethod
    def from_weight(cls, weight: Tensor, sigma: Tensor) -> Self:
        """Derive λ from the weight. Where σ = 0, λ is undefined and set to the weight."""
        return cls(weight / compute_nonzero_variance(sigma), weight)


def compute_nonzero_variance(sigma: Tensor) -> Tensor:
    """Return σ², or 1 where that is zero."""
    variance = sigma.square()
    return variance.where(variance > 0, 1.0)


class Solution(NamedTuple):
    """The result of one solve, or of all the solves of a rule."""

    x: Tensor
    lam: Tensor
    weight: Tensor
    iterations: Tensor
    status: Tensor  #: see `encode_status`
    history: History
    #: Nested batch-first tensors for a warm start. Only the driver reads them.
    solver_state: tuple[object, ...]
    noise: Noise | None = None  #: if the rule has changed the noise model of the problem

    def truncate_batch(self, sample_count: int) -> Self:
        """Return a warm start for the first `sample_count` samples."""
        fields = self.x, self.status, self.solver_state
        x, status, state = map_batch(lambda values: values[:sample_count], fields)
        return self._replace(x=x, status=status, solver_state=state)

    def merge(self, mask: Tensor, other: Self) -> Self:
        """Return a warm start from this solution where `mask` is true, and `other` elsewhere."""
        x, state = merge_batches(mask, (self.x, self.solver_state), (other.x, other.solver_state))
        return self._replace(x=x, solver_state=state)

    def merge_results(self, mask: Tensor, other: Self) -> Self:
        """Return this solution where `mask` is true and `other` elsewhere, without solver state."""
        row_count = max(len(self.history.lam), len(other.history.lam))
        rows = torch.arange(row_count, device=mask.device)

        def make_batch_first(solution: Self) -> Self:
            indices = rows.clamp_max(len(solution.history.lam) - 1)
            history = map_batch(lambda values: values[indices].T, solution.history)
            return solution._replace(history=history, solver_state=())

        merged = merge_batches(mask, make_batch_first(self), make_batch_first(other))
        return merged._replace(history=map_batch(Tensor.t, merged.history))

    def mark_unconverged(self, found: Tensor) -> Self:
        """Change `Status.CONVERGED` to `Status.MAX_ITER` where the search has not `found` λ."""
        unconverged = ~found & (self.status == encode_status(Status.CONVERGED))
        status = self.status.masked_fill(unconverged, encode_status(Status.MAX_ITER))
        return self._replace(status=status)


class SearchState(NamedTuple):
    """The progress of a search over the weight. Each history entry is `(records, B)`."""

    solution: Solution | None = None  #: the latest trial solve, which warm-starts the next
    iteration_history: tuple[Tensor, ...] = ()
    weight_history: tuple[Tensor, ...] = ()


class NoiseAnalysis(NamedTuple):
    """The noise as estimated from y alone."""

    model: NoiseModel
    applies: Tensor  #: the samples that `model` describes. The others have an invalid σ.
    is_image: Tensor  #: the samples whose y resembles an image, apart from any gaps


class NoiseEstimate(NamedTuple):
    """The output of a noise estimator."""

    noise: Noise
    #: If the estimator searched over the weight: log w at the minimum of the estimated risk.
    log_weight: Tensor | None = None
    search_state: SearchState = SearchState()
