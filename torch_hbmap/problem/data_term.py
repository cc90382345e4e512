"""The gradient and the prox of the quadratic data term."""

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_output, reuse_buffer
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.operators.gram import LinearMap, identity_map
from torch_hbmap.problem.batch import Problem


def compute_data_gradient(problem: Problem, x: Tensor) -> Tensor:
    """Return Aᴴ(Ax − y)."""
    if (gram := problem.factorisation.gram) is None:
        return problem.operator.adjoint(problem.operator(x)) - problem.back_projection
    return gram.from_basis(gram.eigenvalues * gram.to_basis(x) - problem.back_projection)


def create_data_prox(problem: Problem, step: Tensor, weight: Tensor) -> LinearMap:
    """Return v ↦ argmin_x ‖y − Ax‖²/(2·weight) + ‖x − v‖²/(2·step), which may overwrite v.

    `problem.factorisation.gram` must exist.
    """
    gram = problem.factorisation.gram
    assert gram is not None
    step = broadcast_samples(step, problem.back_projection)
    if gram.to_basis is identity_map:
        return create_diagonal_prox(problem, step, weight)
    offset, slope = compute_prox_coefficients(problem, step, weight)

    def apply_prox(v: Tensor) -> Tensor:
        # The correction is added to v because the basis may omit the null space of A.
        z = gram.to_basis(v)
        z = torch.addcmul(offset, slope, z, value=-1, out=reuse_buffer(z, v))
        correction = gram.from_basis(z)
        return torch.add(v, correction, out=reuse_buffer(correction))

    return apply_prox


def create_diagonal_prox(problem: Problem, step: Tensor, weight: Tensor) -> LinearMap:
    """Return the data prox in the basis of the Gram matrix, where `step` may vary by entry."""
    offset, slope = compute_prox_coefficients(problem, step, weight)
    gain = 1 - slope
    return lambda z: torch.addcmul(offset, gain, z, out=reuse_buffer(z))


def compute_prox_coefficients(
    problem: Problem, step: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `offset` and `slope`, such that the prox adds offset − slope·z to z in the basis."""
    gram, back_projection = problem.factorisation.gram, problem.back_projection
    assert gram is not None
    # At weight 0, the floor stops tiny eigenvalues from amplifying rounding errors.
    floor = 100 * torch.finfo(step.dtype).eps * problem.factorisation.squared_norms
    divisor = torch.add(broadcast_samples(weight, back_projection) / step, gram.eigenvalues)
    divisor = divisor.clamp_min_(broadcast_samples(floor, back_projection))
    offset = torch.div(back_projection, divisor, out=allocate_output(back_projection))
    slope = torch.div(gram.eigenvalues, divisor, out=reuse_buffer(divisor))
    return offset, slope.to(offset.dtype)
