"""Reuse of temporary tensors, which avoids cache misses and page faults."""

import ctypes
import math
import os
import platform
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

# glibc allocates blocks below 32 MiB on the heap, and larger ones with mmap: see mallopt(3).
_MAX_HEAP_BYTES = 31 << 20
# Smaller tensors are not pooled: they are cheap to allocate and fragment the heap little.
_MIN_POOLED_BYTES = 4 << 20

_free_blocks: ContextVar[list[Tensor] | None] = ContextVar("free_blocks", default=None)


def reuse_buffer(temporary: Tensor, source: Tensor | None = None) -> Tensor | None:
    """Return a dead `temporary` for use as `out=`, or None if it must not be overwritten.

    Writing to memory that is still cached makes a solver step a third faster. If `temporary` is a
    view of `source`, or is not contiguous, a new buffer is returned.
    """
    if not can_overwrite():
        return None
    aliased = source is not None and _get_address(temporary) == _get_address(source)
    return allocate_buffer(temporary) if aliased or not temporary.is_contiguous() else temporary


def allocate_output(like: Tensor) -> Tensor | None:
    """Return a new buffer for use as `out=`, or None under autograd or the compiler."""
    return allocate_buffer(like) if can_overwrite() else None


def can_overwrite() -> bool:
    """Return False if autograd may need old values, or the compiler is planning the memory."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def allocate_buffer(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return `like.new_empty(shape)`, from the pool if it is large and the pool is in use."""
    shape = like.shape if shape is None else shape
    pool = None if torch.compiler.is_compiling() else _free_blocks.get()
    if pool is None or not like.is_cpu:
        return like.new_empty(shape)
    if (byte_count := math.prod(shape) * like.itemsize) < _MIN_POOLED_BYTES:
        return like.new_empty(shape)
    candidates = [index for index, block in enumerate(pool) if len(block) >= byte_count]
    if candidates:
        block = pool.pop(min(reversed(candidates), key=lambda index: len(pool[index])))
    else:
        block = like.new_empty(byte_count, dtype=torch.uint8)
    # The new tensor and its views reference `lease`, whose finaliser returns the block to the pool.
    lease = (ctypes.c_byte * byte_count).from_address(block.data_ptr())
    weakref.finalize(lease, pool.append, block)
    storage = torch.frombuffer(lease, dtype=like.dtype).untyped_storage()
    return like.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload, no-any-return]


@contextmanager
def use_buffer_pool() -> Iterator[None]:
    """Pool large CPU buffers in this context. Page faults on a new one cost more than a step."""
    _warm_up_allocator()
    pool: list[Tensor] = []
    token = _free_blocks.set(pool)
    try:
        yield
    finally:
        _free_blocks.reset(token)
        pool.clear()


def trim_heap(x: Tensor) -> None:
    """With `HBMAP_TRIM_HEAP=1`, release free heap pages if tensors like `x` fragment the heap.

    Before version 2.38, glibc cannot reuse a freed aligned block for another of the same size.
    """
    fragments = x.is_cpu and 2 * _MIN_POOLED_BYTES <= x.nbytes <= _MAX_HEAP_BYTES
    if fragments and os.environ.get("HBMAP_TRIM_HEAP") == "1" and (libc := _load_glibc()):
        libc.malloc_trim(0)


@cache
def _warm_up_allocator() -> None:
    """Allocate and free one untouched tensor, so that smaller ones are served from the heap.

    glibc's mmap threshold follows the largest block freed so far. No allocator option is set.
    """
    torch.empty(_MAX_HEAP_BYTES, dtype=torch.uint8, device="cpu")


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _get_address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
