"""Reference implementations of the priors and the objective in CVXPY."""

import itertools

import cvxpy as cp
import torch

import torch_hbmap as hb
from tests.catalogue import build_dense_matrix


def penalty(prior, variable, like):
    """Return the CVXPY expression of h for a flattened x, from the transform's dense matrix."""
    if isinstance(prior, hb.Sum):
        terms = zip(prior.weights, prior.priors, strict=True)
        return sum(weight * penalty(term, variable, like) for weight, term in terms)
    if isinstance(prior, hb.TGV):
        return create_tgv_expression(variable, like, prior.ratio)
    z = build_dense_matrix(prior.transform, like).numpy() @ variable
    if isinstance(prior, hb.SquaredL2):
        return cp.sum_squares(z)
    if isinstance(prior, hb.L1):
        return cp.norm1(z)
    if isinstance(prior, hb.Nuclear):
        row_count = like.shape[1] * (like.shape[2] if like.ndim > 3 else 1)
        return cp.normNuc(cp.reshape(z, (row_count, -1), order="C"))
    return sum_column_norms([cp.reshape(z, (-1, like[0, 0].numel()), order="C")])


def sum_column_norms(blocks):
    return cp.sum(cp.norm(cp.vstack(blocks), 2, axis=0))


def create_tgv_expression(variable, like, ratio):
    """Return the expression of TGV, with every entry of the symmetrised gradient explicit."""
    ndim, position_count = like.ndim - 2, like[0, 0].numel()
    differences = (
        build_dense_matrix(hb.FiniteDifference(), like[:, :1])
        .view(ndim, position_count, position_count)
        .mT.numpy()
    )
    x = cp.reshape(variable, (-1, position_count), order="C")
    v = [cp.Variable(x.shape, complex=like.is_complex()) for _ in range(ndim)]
    first_order = sum_column_norms([x @ d - part for d, part in zip(differences, v, strict=True)])
    pairs = itertools.product(range(ndim), repeat=2)
    return first_order + ratio * sum_column_norms(
        [(v[i] @ differences[j] + v[j] @ differences[i]) / 2 for i, j in pairs]
    )


def minimise(y, operator, prior, weight, like):
    """Compute argmin ½‖y − Ax‖² + weight·h(x), or argmin h(x) with Ax = y for weight 0."""
    x = cp.Variable(like.numel(), complex=like.is_complex())
    residual = build_dense_matrix(operator, like).numpy() @ x - y.flatten().numpy()
    h = penalty(prior, x, like)
    if weight == 0:
        cp.Problem(cp.Minimize(h), [residual == 0]).solve(cp.CLARABEL)
    else:
        cp.Problem(cp.Minimize(cp.sum_squares(residual) / 2 + weight * h)).solve(cp.CLARABEL)
    return torch.from_numpy(x.value).view(like.shape)
