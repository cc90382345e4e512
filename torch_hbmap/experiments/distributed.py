"""Coordination with the other processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed

from torch_hbmap.core.errors import InputError

# A rank may work for days after the others finish. torchrun itself detects a failed rank. This is
# about the longest timeout that fits in 32-bit milliseconds.
_GATHER_TIMEOUT = timedelta(days=24)


class DistributedContext(NamedTuple):
    """The rank and device of this process. Without `torchrun`, `world_size` is 1."""

    rank: int
    world_size: int
    device: torch.device
    gather_group: distributed.ProcessGroup | None = None  #: on the CPU, with a long timeout

    def all_gather[T](self, items: list[T]) -> list[T]:
        """Return the concatenated `items` of all processes, in order of rank."""
        if self.world_size == 1:
            return items
        gathered: list[list[T]] = [[] for _ in range(self.world_size)]
        distributed.all_gather_object(gathered, items, self.gather_group)
        return [item for rank_items in gathered for item in rank_items]


@contextmanager
def join_process_group(device_name: str) -> Iterator[DistributedContext]:
    """Join the process group of `torchrun`, if any. Plain `cuda` selects the local rank's GPU."""
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(0, 1, resolve_device(device_name))
        return
    if device_name == "cuda":
        device_name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = resolve_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        group = distributed.new_group(backend="gloo", timeout=_GATHER_TIMEOUT)
        assert isinstance(group, distributed.ProcessGroup)  # every rank is a member
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        yield DistributedContext(rank, world_size, device, group)
        distributed.barrier(group)  # a rank that exits early aborts the pending transfers
    finally:
        distributed.destroy_process_group()


def resolve_device(name: str) -> torch.device:
    """Return the named device, or raise `InputError` if it cannot compute on this machine."""
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"device={name!r} is not available; try cpu. ({reason})") from error
    return probe.device
