"""Weighted sums of priors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.validation import check_positive
from torch_hbmap.operators import Operator
from torch_hbmap.operators.algebra import ChannelSelection, Scaled
from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.stack import CompositePrior, StackedPrior, get_common_degree


class Sum(CompositePrior):
    """h(x) = Σ weight_i·h_i(x), under one λ. `a + 0.5 * b` builds one.

    Homogeneous terms must have equal degree. If a term has no degree, the sum has none.

    Args:
        priors: The terms.
        weights: One positive number or one-element tensor for each term; by default, 1. An
            `nn.Parameter` is trained with the model.
    """

    def __init__(
        self, priors: Sequence[Prior], weights: Sequence[float | Tensor] | None = None
    ) -> None:
        super().__init__()
        weights = [1.0] * len(priors) if weights is None else weights
        _check_terms(priors, weights)
        self._check_degrees(priors)
        self.priors = nn.ModuleList(priors)
        self.degree, self.convex = get_common_degree(priors), all(p.convex for p in priors)
        # Iterating over a parameter would yield views that no optimiser updates.
        if isinstance(weights, Tensor):
            register_tensor(self, "weight_vector", weights)
            return
        for index, weight in enumerate(weights):
            if isinstance(weight, Tensor):
                register_tensor(self, f"weight_{index}", weight)
            else:
                setattr(self, f"weight_{index}", weight)

    @property
    def weights(self) -> list[float | Tensor]:
        """The current weight of each term."""
        if (vector := getattr(self, "weight_vector", None)) is not None:
            return list(vector)
        return [getattr(self, f"weight_{index}") for index in range(len(self.priors))]

    def prepare(self, like: Tensor) -> Prior:
        terms = [prior.prepare(like) for prior in self._get_terms()]
        channel_count = offset = like.shape[1]
        total_count = channel_count + sum(term.auxiliary for term in terms)
        parts = []
        for index, (term, weight) in enumerate(zip(terms, self.weights, strict=True)):
            if isinstance(weight, Tensor):  # an optimiser may have changed it
                check_positive(f"priors[{index}]'s weight", weight)
                weight = weight.to(like.device, like.dtype.to_real()).reshape(())
            spans = [slice(0, channel_count), slice(offset, offset + term.auxiliary)]
            offset += term.auxiliary
            for penalty, transform in term.parts():
                if total_count > channel_count:
                    transform = transform @ ChannelSelection(spans, total_count)
                parts.append(_apply_weight(penalty, transform, weight))
        return StackedPrior(parts, like, total_count - channel_count)

    def majorise(self, x: Tensor) -> Prior | None:
        terms = self._get_terms()
        majorisers = [term.majorise(x) or term for term in terms]
        if majorisers == terms or not all(term.convex for term in majorisers):
            return None
        return _MixedDegreeSum(majorisers, self.weights)

    def extra_repr(self) -> str:
        return f"weights={[w.item() if isinstance(w, Tensor) else w for w in self.weights]}"

    def _check_degrees(self, priors: Sequence[Prior]) -> None:
        degrees = [prior.degree for prior in priors]
        if None not in degrees and len(set(degrees)) > 1:
            raise InputError(
                f"priors have the degrees {degrees}; expected equal degree. Otherwise the relative "
                f"strength of the terms would depend on the units of x."
            )

    def _get_terms(self) -> list[Prior]:
        return [prior for prior in self.priors if isinstance(prior, Prior)]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state that has no entry for a tensor weight keeps the constructor's value.
        for name, weight in (*self._parameters.items(), *self._buffers.items()):
            state_dict.setdefault(prefix + name, weight)
        super()._load_from_state_dict(state_dict, prefix, *args)


Prior._sum_type = Sum


class _MixedDegreeSum(Sum):
    """The majoriser of a `Sum`, whose terms may differ in degree."""

    def _check_degrees(self, priors: Sequence[Prior]) -> None:
        pass


class _WeightedPenalty(Prior):
    """The penalty weight·φ."""

    def __init__(self, penalty: Prior, weight: float | Tensor) -> None:
        super().__init__()
        self.unweighted, self.weight = penalty, weight
        self.degree, self.convex = penalty.degree, penalty.convex

    def penalty(self, z: Tensor) -> Tensor:
        return self.weight * self.unweighted.penalty(z)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        return self.unweighted.penalty_prox(z, self.weight * weight)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        # The conjugate of w·φ is w·φ*(·/w).
        dual = self.unweighted.conjugate_prox(z / self.weight, step / self.weight)
        return torch.mul(dual, self.weight, out=out)


def _apply_weight(
    penalty: Prior, transform: Operator, weight: float | Tensor
) -> tuple[Prior, Operator]:
    """Return the penalty and transform of weight·φ(Ψx).

    For degree k this is φ(weight^(1/k)·Ψx), which scales the step size of the term with its weight.
    """
    value = weight.item() if isinstance(weight, Tensor) else weight
    if penalty.degree:
        if value != 1:
            transform = Scaled(transform, value ** (1 / penalty.degree))
        weight = weight / value  # 1, with the gradient of a tensor weight
    if isinstance(weight, Tensor) or weight != 1:
        penalty = _WeightedPenalty(penalty, weight)
    return penalty, transform


def _check_terms(priors: Sequence[Prior], weights: Sequence[float | Tensor]) -> None:
    if not priors or len(priors) != len(weights):
        raise InputError(
            f"Sum got {len(priors)} priors and {len(weights)} weights; expected at least one prior "
            f"and one weight for each."
        )
    for index, (prior, weight) in enumerate(zip(priors, weights, strict=True)):
        if not isinstance(prior, Prior):
            raise InputTypeError(f"priors[{index}] is {prior!r}; expected a Prior.")
        check_positive(f"priors[{index}]'s weight", weight)
        if isinstance(weight, Tensor) and weight.numel() != 1:
            raise InputError(
                f"weights[{index}].shape is {tuple(weight.shape)}; expected a single value."
            )
