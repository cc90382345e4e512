"""An estimate of the distance between an iterate and its limit.

A short step does not imply convergence, because a slowly converging iteration takes short steps
too. The speed of x is therefore measured over windows that grow with the iteration count k. If it
decays like k^(−q), the remaining distance is speed·k/(q − 1).
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_hbmap.core.tensors import compute_distance, compute_norm, get_spatial_axes, safe_divide

#: The tolerance of λ relative to that of x, which depends on λ only weakly.
LAM_TOLERANCE_FACTOR = 10.0
# Bounds on q − 1. The upper one applies because fast transients mask slow components.
_MIN_DECAY, _MAX_DECAY = 0.2, 2.2


class ConvergenceMonitor(NamedTuple):
    """The state of the stopping test, with one row for each sample."""

    x: Tensor  #: at the last check
    lam: Tensor
    speed: Tensor  #: of x in the last window; zero before the first
    iteration: Tensor
    window_center: Tensor
    horizon: Tensor  #: the iteration count of the cold solve that preceded a warm start
    #: Bounds on the norm to which the error is relative.
    min_scale: Tensor
    max_scale: Tensor

    @classmethod
    def create(cls, x: Tensor, lam: Tensor, horizon: Tensor, start: Tensor) -> Self:
        """Return the monitor before the first iteration. `start` sets the scale of the error."""
        zero = torch.zeros_like(lam)
        # `max_scale` stops a constant offset in x from loosening the test, and `min_scale` keeps
        # the error finite for a solution near zero.
        spread = compute_distance(start, start.mean(get_spatial_axes(start), keepdim=True))
        return cls(x, lam, zero, zero, zero, horizon, 0.01 * compute_norm(start), 5 * spread)

    def clamp_norm(self, norm: Tensor) -> Tensor:
        """Return the norm to which the error of an x with this `norm` is relative."""
        return norm.minimum(self.max_scale).maximum(self.min_scale)

    def estimate_error(self, x: Tensor, lam: Tensor, iteration: int) -> tuple[Tensor, Self]:
        """Return the relative error of (x, λ), and the monitor for the next check."""
        window, center = iteration - self.iteration, (iteration + self.iteration) / 2
        displacement, norm = compute_distance(x, self.x), compute_norm(x)
        speed = displacement / window
        log_elapsed = (center / self.window_center.clamp_min(1)).log()
        decay = safe_divide(self.speed, speed).log() / log_elapsed
        remaining = center.maximum(self.horizon) / (decay - 1).clamp(_MIN_DECAY, _MAX_DECAY)
        stationary = displacement <= 10 * torch.finfo(norm.dtype).eps * norm
        x_error = speed * remaining / self.clamp_norm(norm)
        lam_speed = safe_divide((lam - self.lam).abs(), lam) / window
        error = x_error.maximum(lam_speed * remaining / LAM_TOLERANCE_FACTOR)
        error = error.where(self.speed > 0, torch.inf).masked_fill(stationary, 0)
        return error, self._replace(
            x=x, lam=lam, speed=speed, iteration=self.iteration + window, window_center=center
        )
