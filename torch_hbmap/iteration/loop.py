"""The loop that runs a batch of independent iterations until each sample has finished.

The work is split into blocks. A block has fixed shapes and reads nothing back to the host, so a GPU
can queue or replay it. Polling and compaction of the batch happen between blocks only.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from torch_hbmap.core.batching import concatenate_batches, merge_batches, select_batch

_CHECK_GROWTH = 1.2


def get_next_check(iteration: int) -> int:
    """Return the iteration of the next stopping test.

    Intervals grow geometrically to resolve slow drift. They are even, which cancels the
    alternating component of over-relaxed iterations.
    """
    return 2 * max(math.ceil(_CHECK_GROWTH * iteration / 2), 1)


class Iteration[State](ABC):
    """A recurrence on a `State` of nested tuples of batch-first tensors."""

    #: The batch is compacted once at most this fraction of it is active.
    compaction_fraction = 1.0

    def get_block_end(self, start: int) -> int:
        """Return the iteration count after the block that begins at `start`."""
        return get_next_check(start)

    def get_segment_end(self, start: int, block_end: int) -> int:
        """Return the iteration count after the call of `advance` that begins at `start`."""
        return block_end

    @abstractmethod
    def advance(self, state: State, start: int, stop: int) -> State:
        """Run iterations `start` to `stop - 1`, without host synchronisation."""

    @abstractmethod
    def check(self, state: State, iteration: int) -> tuple[State, Tensor]:
        """Return the state and a `(B,)` mask of finished samples, without host synchronisation."""

    def poll(self, state: State, active: Tensor, indices: Tensor) -> tuple[State, Tensor]:
        """Do host-side work after a block, and return the state and the `active` mask.

        `indices` holds the position of each remaining sample in the initial batch.
        """
        return state, active

    def select_samples(self, indices: Tensor) -> Self | None:
        """Return the iteration of the samples at `indices`, or None if it cannot be indexed."""
        return None

    def get_output(self, state: State) -> Any:
        """Return the part of `state` that `run_loop` keeps of a finished sample."""
        return state


def run_block[State](
    iteration: Iteration[State], state: State, active: Tensor | None, start: int, stop: int
) -> tuple[State, Tensor]:
    """Advance and check the `active` samples (None: all), and return the next state and mask."""
    initial_state = None if active is None else state
    while start < stop:
        end = iteration.get_segment_end(start, stop)
        state, start = iteration.advance(state, start, end), end
    state, finished = iteration.check(state, stop)
    if active is None or initial_state is None:
        return state, ~finished
    return merge_batches(active, state, initial_state), active & ~finished


def run_loop[State](
    iteration: Iteration[State], state: State, active: Tensor, max_iter: int
) -> tuple[Any, Tensor]:
    """Iterate the `active` samples, and return every sample's output and whether it finished."""
    indices = torch.arange(len(active), device=active.device)
    groups: list[tuple[Tensor, Any]] = []
    start = 0

    def get_result(state: State) -> tuple[Any, Tensor]:
        return iteration.get_output(state), ~active

    while start < max_iter and (active_count := int(active.sum())):
        threshold = min(iteration.compaction_fraction * len(active), len(active) - 1)
        if active_count <= threshold:
            order = active.logical_not().argsort(stable=True)
            kept, removed = order[:active_count], order[active_count:]
            if (remaining := iteration.select_samples(kept)) is not None:
                groups.append(select_batch((indices, get_result(state)), removed))
                iteration = remaining
                state, active, indices = select_batch((state, active, indices), kept)
        stop = min(iteration.get_block_end(start), max_iter)
        mask = None if active_count == len(active) else active
        # The block gets the only reference, so that the state is freed after its first segment.
        references = [state]
        del state
        state, active = run_block(iteration, references.pop(), mask, start, stop)
        state, active = iteration.poll(state, active, indices)
        start = stop
    if not groups:
        return get_result(state)
    positions, outputs = zip(*groups, (indices, get_result(state)), strict=True)
    result: tuple[Any, Tensor] = concatenate_batches(outputs, torch.cat(positions).argsort())
    return result
