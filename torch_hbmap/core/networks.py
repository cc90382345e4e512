"""Loads the small networks whose weights are part of the package."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files

import torch
from torch import nn


@cache
def load_network(
    create: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Return `create()` with the weights in the `.pt` file that is named after its module.

    `create` must leave its parameters uninitialised, so that the random state does not advance.
    """
    package, _, name = create.__module__.rpartition(".")
    with files(package).joinpath(f"{name}.pt").open("rb") as file:
        weights = torch.load(file, map_location="cpu", weights_only=True)
    network = create()
    weights = {name: values.to(device, dtype) for name, values in weights.items()}
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False)
