"""Storage of user tensors in `nn.Module` objects."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


def register_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Register `value` itself: as a parameter if it is an `nn.Parameter`, else as a buffer."""
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value)


class ComplexTensorModule(nn.Module):
    """A module with one complex tensor, whose imaginary part `Module.to(float64)` preserves.

    A constant is stored as real pairs. A trainable tensor is stored as it is, real or complex, so
    that the user's tensor receives the gradient. `state_dict` holds real pairs in both cases.
    """

    _complex_name: str | None = None
    _stores_pairs = False

    def register_complex_tensor(self, name: str, value: Tensor) -> None:
        """Register `value` under `name`."""
        self._complex_name = name
        self._stores_pairs = not (isinstance(value, nn.Parameter) or value.requires_grad)
        register_tensor(self, name, _convert_to_pairs(value) if self._stores_pairs else value)

    def get_complex_tensor(self, name: str) -> Tensor:
        """Return the tensor that was registered under `name`, with a complex dtype."""
        stored: Tensor = getattr(self, name)
        return torch.view_as_complex(stored) if self._stores_pairs else _convert_to_complex(stored)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(value: Tensor) -> Tensor:
            if not value.is_complex():
                return fn(value)
            pairs = _convert_to_pairs(value)
            converted = fn(pairs)
            return value if converted is pairs else torch.view_as_complex(converted)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        if self._complex_name and not self._stores_pairs:
            key = prefix + self._complex_name
            destination[key] = _convert_to_pairs(destination[key])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        name = self._complex_name
        if name and not self._stores_pairs and prefix + name in state_dict:
            pairs, stored = state_dict[prefix + name], getattr(self, name)
            # Any other entry is left for torch to report as a size mismatch.
            if pairs.shape == (*stored.shape, 2):
                if stored.is_complex():
                    state_dict[prefix + name] = torch.complex(*pairs.unbind(-1))
                elif not pairs[..., 1].any():
                    state_dict[prefix + name] = pairs[..., 0]
        super()._load_from_state_dict(state_dict, prefix, *args)


def _convert_to_complex(value: Tensor) -> Tensor:
    return value if value.is_complex() else value + 0j


def _convert_to_pairs(value: Tensor) -> Tensor:
    return torch.view_as_real(_convert_to_complex(value).resolve_conj())
