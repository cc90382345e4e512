"""Running statistics of Markov chains, in constant memory."""

import torch
from torch import Tensor

_MAX_SEGMENT_COUNT = 8


class Moments:
    """The mean and the mean square of each chain's draws, over segments of equal length.

    At `_MAX_SEGMENT_COUNT`, adjacent segments merge. The first segment is discarded as burn-in.
    """

    def __init__(self, center: Tensor, segment_length: int) -> None:
        # Summing deviations from a nearby `center` avoids cancellation in the variance.
        self.center, self.segment_length = center[0], segment_length
        self.segments: list[Tensor] = []
        self.sums, self.draw_count = center.new_zeros(2, *center.shape), 0

    def add_draws(self, draws: Tensor) -> bool:
        """Accumulate one draw of each chain, `(chains, ...)`. Return whether a segment ended."""
        deviation = draws - self.center
        self.sums[0] += deviation
        self.sums[1].addcmul_(deviation, deviation)
        self.draw_count += 1
        if self.draw_count < self.segment_length:
            return False
        self.segments.append(self.sums / self.segment_length)
        self.sums, self.draw_count = torch.zeros_like(self.sums), 0
        if len(self.segments) == _MAX_SEGMENT_COUNT:
            pairs = zip(self.segments[::2], self.segments[1::2], strict=True)
            self.segments, self.segment_length = (
                [(a + b) / 2 for a, b in pairs],
                2 * self.segment_length,
            )
        return True

    def compute_summary(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the mean, the variance, 1/ESS by batch means, and split R-hat, for each entry."""
        means, squares = torch.stack(self.segments[1:], 1)
        mean = means.mean((0, 1))
        variance = (squares.mean((0, 1)) - mean.square()).relu()
        floor = variance.clamp_min(torch.finfo(mean.dtype).tiny)
        batches = means.flatten(0, 1)
        halves = torch.cat([half.mean(0) for half in means.tensor_split(2)])
        within = (variance - halves.var(0, correction=0)).maximum(1e-6 * floor)
        rhat = (1 + halves.var(0) / within).sqrt()
        return self.center + mean, variance, batches.var(0) / floor / len(batches), rhat
