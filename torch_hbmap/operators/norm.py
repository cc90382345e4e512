"""Upper bounds on the squared norm of an operator, from which step sizes follow."""

import torch
from torch import Tensor

from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_norm,
    draw_batch_noise,
    draw_white_noise,
    safe_divide,
)
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.prepared import PreparedOperator
from torch_hbmap.operators.verification import check_adjoint, detect_sample_dependence

_POWER_ITERATION_COUNT = 30
# Power iteration converges from below, and a step size from an underestimate diverges.
_SAFETY_FACTOR = 1.05


@torch.no_grad()
def compute_squared_norms(operator: Operator, like: Tensor, gram: Gram | None = None) -> Tensor:
    """Return an upper bound on ‖A‖² for each sample: `(B,)`, or `(1,)` if they share it.

    It comes from `operator.squared_norm`, else from `gram`, else from power iteration.
    """
    if (bound := operator.squared_norm(like)) is not None:
        return like.real.new_full((1,), bound)
    if (gram := gram or operator.gram(like)) is None:
        return _run_power_iteration(operator, like)
    if detect_sample_dependence(operator, like):
        return gram.compute_sample_maxima(like).to(like.real.dtype)
    return gram.eigenvalues.max().to(like.real.dtype)[None]


def compute_squared_norm(operator: Operator, like: Tensor, gram: Gram | None = None) -> float:
    """Return an upper bound on ‖A‖² for the whole batch."""
    bound = operator.squared_norm(like)
    return float(compute_squared_norms(operator, like, gram).max()) if bound is None else bound


def estimate_squared_norm(operator: Operator, like: Tensor) -> float:
    """Return an overestimate of ‖A‖² for the whole batch, by power iteration."""
    return float(_run_power_iteration(operator, like).max())


def scale_gram_bound(template: Gram, operator: Operator, like: Tensor) -> Gram:
    """Scale the positive definite `template` to about its least multiple G with G ⪰ AᴴA."""
    inverse_root = template.eigenvalues.rsqrt()
    preconditioned = PreparedOperator(
        lambda x: operator(template.filter(x, inverse_root)),
        lambda y: template.filter(operator.adjoint(y), inverse_root),
    )
    scale = estimate_squared_norm(preconditioned, like)
    return template._replace(eigenvalues=scale * template.eigenvalues)


def _run_power_iteration(operator: Operator, like: Tensor) -> Tensor:
    x = (draw_batch_noise if detect_sample_dependence(operator, like) else draw_white_noise)(like)
    check_adjoint(operator, x)
    for _ in range(_POWER_ITERATION_COUNT):
        x = operator.adjoint(operator(safe_divide(x, broadcast_samples(compute_norm(x), x))))
    return _SAFETY_FACTOR * compute_norm(x)
