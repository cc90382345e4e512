"""A context that disables autocast and reduced-precision float32 kernels (TF32, bfloat16).

torch stores its precision flags per process, in a tree: generic → backend → operation. A flag that
is "none" inherits from its parent, and the public getters return the inherited value, so writing
that value back would stop the inheritance. Two legacy flags duplicate parts of the tree, and their
getters, which `cudnn.flags` and `torch.export` call, raise if the two disagree.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

_Flag = tuple[str, str]

_GENERIC = ("generic", "all")
_FULL_PRECISION = ("none", "ieee")
# Recent versions of torch can read and write a flag without resolving inheritance.
_HAS_RAW_ACCESS = hasattr(torch.backends, "_get_fp32_precision_state")

_lock = threading.Lock()
_restore_stack = ExitStack()
_context_count = 0


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Compute in full precision on `device`: TF32's three digits break adjoints and tolerances.

    Flags that already mean full precision are not written. The others are restored when the last
    of the contexts that overlap, in any thread, exits.
    """
    global _context_count
    with _lock:
        _context_count += 1
    try:
        with _lock:
            for flag, override in _OVERRIDES.get(device.type, ()):
                if _get_flag(flag) not in _FULL_PRECISION:
                    override()
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _lock:
            _context_count -= 1
            if _context_count == 0:
                _restore_stack.close()


def _override_flags(*flags: _Flag) -> None:
    for flag in flags:
        _restore_stack.callback(_set_stored_flag, flag, _get_stored_flag(flag))
        _set_stored_flag(flag, "ieee")


def _override_matmul() -> None:
    # The legacy setter writes both of these flags, so it is restored before them.
    _override_flags(("cuda", "matmul"), ("mkldnn", "matmul"))
    _restore_stack.callback(
        torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
    )
    torch.set_float32_matmul_precision("highest")


def _override_cudnn() -> None:
    # The legacy setter makes conv and rnn inherit, so their parent is overridden too.
    _override_flags(("cuda", "conv"), ("cuda", "rnn"), ("cuda", "all"))
    try:
        allow_tf32 = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:  # it disagrees with "ieee"
        allow_tf32 = True
    _restore_stack.callback(torch._C._set_cudnn_allow_tf32, allow_tf32)
    torch._C._set_cudnn_allow_tf32(False)


_ONEDNN_OVERRIDES = (
    (("mkldnn", "matmul"), _override_matmul),
    (("mkldnn", "conv"), partial(_override_flags, ("mkldnn", "conv"))),
)
#: For each device type, the flags that affect it and the functions that override them.
_OVERRIDES: dict[str, tuple[tuple[_Flag, Callable[[], None]], ...]] = {
    "cpu": _ONEDNN_OVERRIDES,
    "xpu": _ONEDNN_OVERRIDES,
    "cuda": ((("cuda", "matmul"), _override_matmul), (("cuda", "conv"), _override_cudnn)),
}


def _get_flag(flag: _Flag) -> str:
    """Return the value of `flag` after inheritance."""
    return torch._C._get_fp32_precision_getter(*flag)


def _get_stored_flag(flag: _Flag) -> str:
    """Return the value of `flag` before inheritance."""
    if _HAS_RAW_ACCESS:
        return torch._C._get_fp32_precision_getter(*flag, raw=True)
    backend, operation = flag
    # With its ancestors cleared, a flag has nothing to inherit.
    with ExitStack() as stack:
        for ancestor in [_GENERIC] if operation == "all" else [_GENERIC, (backend, "all")]:
            stack.callback(_set_stored_flag, ancestor, _get_flag(ancestor))
            _set_stored_flag(ancestor, "none")
        return _get_flag(flag)


def _set_stored_flag(flag: _Flag, value: str) -> None:
    if _HAS_RAW_ACCESS:
        torch._C._set_fp32_precision_setter(*flag, value, raw=True)
    else:
        torch._C._set_fp32_precision_setter(*flag, value)
