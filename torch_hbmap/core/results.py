"""The result of a reconstruction, and the progress passed to callbacks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

#: The number of signal levels, and of frequency bands, in a noise profile.
GROUP_COUNT = 6
# Noise counts as white if the variances of a profile differ by at most this factor.
_MAX_WHITE_RATIO = 2.0


class Status(StrEnum):
    """The reason why a sample stopped."""

    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    COLLAPSED = "collapsed"
    DIVERGED = "diverged"
    UNMIXED = "unmixed"  #: the Markov chains of `sample` have not mixed


class ConvergenceWarning(UserWarning):
    """A sample stopped for a reason other than convergence."""


class NoiseWarning(UserWarning):
    """The data contradict the given σ, so the default rule has estimated the noise."""


class History(NamedTuple):
    """λ against the iteration count, as `(records, B)`. A finished sample repeats its last row."""

    iterations: Tensor
    lam: Tensor


class Noise(NamedTuple):
    """The noise model of each sample. The profiles are `(B, 6)`, and all 1 for white noise."""

    sigma: Tensor  #: the standard deviation, given or estimated
    identified: Tensor  #: False where the data do not determine σ
    by_level: Tensor  #: variance/σ² in six quantile groups of y, from lowest to highest
    by_frequency: Tensor  #: variance/σ² in six frequency bands, from lowest to highest
    outlier_count: Tensor  #: the number of impulses found, such as hot pixels
    saturated_count: Tensor  #: the number of values found to be clipped at the maximum
    channel_spread: Tensor  #: the ratio of the largest to the smallest σ of any mix of channels

    @classmethod
    def white(cls, sigma: Tensor) -> "Noise":
        """Return the model of white noise with the known level `sigma`."""
        profile = sigma.new_ones(len(sigma), GROUP_COUNT)
        zero = torch.zeros_like(sigma, dtype=torch.int64)
        return cls(sigma.contiguous(), zero == 0, profile, profile, zero, zero, profile[:, 0])

    @property
    def signal_dependent(self) -> Tensor:
        """Whether the variance was found to change with the signal."""
        return self.by_level.amax(1) > _MAX_WHITE_RATIO * self.by_level.amin(1)

    @property
    def correlated(self) -> Tensor:
        """Whether the noise of neighbouring measurements was found to be correlated."""
        return self.by_frequency.amax(1) > _MAX_WHITE_RATIO * self.by_frequency.amin(1)

    @property
    def is_white(self) -> Tensor:
        """Whether the noise is close to white noise of one variance, apart from any outliers."""
        is_unequal = self.channel_spread.square() > _MAX_WHITE_RATIO
        return ~(self.signal_dependent | self.correlated | is_unequal)


class Progress(NamedTuple):
    """The argument of a callback, for the samples that are still running."""

    iteration: int  #: within the current solve; a rule may run several
    samples: Tensor  #: their indices in the batch
    x: Tensor
    lam: Tensor  #: λ; while σ is being estimated, it refers to a preliminary σ


Callback = Callable[[Progress], object]


@dataclass(frozen=True)
class Result:
    """The reconstruction x and the parameters and status of each sample."""

    x: Tensor
    lam: Tensor  #: λ
    noise: Noise
    iterations: Tensor  #: solver iterations, summed over all solves
    status: tuple[Status, ...]
    history: History
    prior_scale: Tensor | None = None  #: the scale s of a `SmoothPrior`

    @property
    def sigma(self) -> Tensor:
        """The noise level, given or estimated. `noise.identified` tells if it is reliable."""
        return self.noise.sigma

    @property
    def weight(self) -> Tensor:
        """λσ², the w of ½‖y − Ax‖² + w·h(x)."""
        return self.lam * self.sigma.square()

    @property
    def converged(self) -> Tensor:
        """Whether each sample is within the tolerance of its solution."""
        flags = [status is Status.CONVERGED for status in self.status]
        return torch.tensor(flags, device=self.x.device)
