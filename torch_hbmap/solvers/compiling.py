"""A solver's step under `torch.compile`. All compiler settings are here, and all are scoped."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
from torch import Tensor

from torch_hbmap.core.batching import map_batch
from torch_hbmap.solvers.base import State, Step

# Each kind of problem that a program solves is a recompilation of one function.
_RECOMPILE_LIMIT = 256
# On a GPU, kernels on fewer values than this are launch-bound, so they run as a CUDA graph.
_MAX_GRAPHED_VALUE_COUNT = 2**20


def compile_step(step: Step, retain_graph: bool = False) -> Step:
    """Return `step` with fused kernels. Steps that differ only in their tensors share the code.

    With `retain_graph`, the step and its backward passes must run in `retain_compiled_graphs`.
    """
    return partial(_run_compiled, step, retain_graph)


def retain_compiled_graphs() -> AbstractContextManager[object]:
    """Return a context in which a compiled backward pass keeps its saved tensors for reuse."""
    from torch._functorch import config

    context: AbstractContextManager[object] = config.patch(donated_buffer=False)
    return context


def _run_compiled(step: Step, retain_graph: bool, state: State) -> tuple[Tensor, State]:
    x = state[0]
    graphed = x.is_cuda and x.numel() < _MAX_GRAPHED_VALUE_COUNT and not torch.is_grad_enabled()
    caller = _get_compiled_caller("reduce-overhead" if graphed else "default", retain_graph)
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
        if not graphed:
            return caller(step, state)
        torch.compiler.cudagraph_mark_step_begin()
        return map_batch(Tensor.clone, caller(step, state))  # a replay overwrites its outputs


@cache
def _get_compiled_caller(
    mode: str, retain_graph: bool
) -> Callable[[Step, State], tuple[Tensor, State]]:
    # Dynamo caches by code object and does not guard on `donated_buffer`, so each value of that
    # setting needs a function of its own.
    if retain_graph:
        return torch.compile(lambda retained_step, state: retained_step(state), mode=mode)
    return torch.compile(lambda step, state: step(state), mode=mode)
