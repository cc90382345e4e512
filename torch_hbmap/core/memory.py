"""Early refusal of a job that does not fit in memory."""

import sys
from pathlib import Path

import torch

from torch_hbmap.core.errors import InputError

# Smaller jobs are not checked, which keeps the query out of small, frequent calls.
_MIN_CHECKED_BYTES = 1 << 28
# The limit and the statistics file of cgroup versions 2 and 1, and the key of anonymous memory.
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
)


def check_memory(required_bytes: float, like: torch.Tensor) -> None:
    """Raise an error if a solve for the batch `like` needs more memory than its device has free."""
    if required_bytes < _MIN_CHECKED_BYTES or like.device.type not in ("cpu", "cuda"):
        return
    available_bytes = get_available_bytes(like.device)
    if required_bytes > available_bytes:
        raise InputError(
            f"x has shape {tuple(like.shape)} and needs about {required_bytes / 1e9:.1f} GB of "
            f"working memory, but only {available_bytes / 1e9:.1f} GB is available on "
            f"{like.device}. Solve fewer samples at once, or crop the input."
        )


def get_available_bytes(device: torch.device) -> int:
    """Return the memory that this process can still allocate on a CPU or CUDA `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes

    import psutil

    limits: list[int] = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if sys.platform == "linux":
        process = psutil.Process()
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            limits.append(address_space_limit - process.memory_info().vms)
        for limit_path, statistics_path, key in _CGROUP_FILES:
            if Path(limit_path).exists() and (limit := Path(limit_path).read_text()) != "max\n":
                statistics = dict(map(str.split, Path(statistics_path).read_text().splitlines()))
                limits.append(int(limit) - int(statistics[key]))
    return max(min(limits), 0)
