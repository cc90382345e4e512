"""Operations on nested tuples of batch-first tensors, such as solver states."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples


def map_batch[T](function: Callable[..., Tensor], tree: T, *other_trees: T) -> T:
    """Apply `function` to the corresponding tensors of nested tuples; other leaves are kept."""
    result: Any = tree
    if isinstance(tree, Tensor):
        result = function(tree, *other_trees)
    elif isinstance(tree, tuple):
        siblings: tuple[Any, ...] = (tree, *other_trees)
        children = (map_batch(function, *nodes) for nodes in zip(*siblings, strict=True))
        result = getattr(tree, "_make", tuple)(children)
    return result  # type: ignore[no-any-return]


def select_batch[T](tree: T, indices: Tensor) -> T:
    """Select the samples at `indices`. `index_select` is several times faster than indexing."""
    return map_batch(lambda values: values.index_select(0, indices), tree)


def merge_batches[T](mask: Tensor, if_true: T, if_false: T) -> T:
    """Take each sample from `if_true` where `mask` is true, and from `if_false` elsewhere."""
    return map_batch(
        lambda a, b: a if a is b else a.where(broadcast_samples(mask, a), b), if_true, if_false
    )


def flatten_batch(tree: object) -> tuple[Tensor, ...]:
    """Return the tensors of nested tuples in depth-first order."""
    if isinstance(tree, tuple):
        return tuple(leaf for child in tree for leaf in flatten_batch(child))
    return (tree,) if isinstance(tree, Tensor) else ()


def concatenate_batches[T](trees: Iterable[T], order: Tensor) -> T:
    """Concatenate the trees along the batch axis and reorder the samples by `order`."""
    return map_batch(lambda *leaves: torch.cat(leaves).index_select(0, order), *trees)
