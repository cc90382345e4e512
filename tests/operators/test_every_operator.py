"""Properties that every operator in the catalogue must have."""

import copy
import pickle

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    OPERATORS,
    TRANSFORMS,
    build_dense_matrix,
    compute_relative_error,
    draw_normal,
)
from torch_hbmap.core.tensors import compute_inner_product
from torch_hbmap.operators.norm import compute_squared_norm

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def test_the_catalogue_has_every_class():
    exported = {member for member in vars(hb).values() if isinstance(member, type)}
    listed = {type(create((8, 8))) for create in OPERATORS.values()}
    listed |= {type(create()[0]) for create in FIXED_SHAPE_CASES.values()}
    assert {member for member in exported if issubclass(member, hb.Operator)} - listed == {
        hb.Operator
    }


@pytest.mark.parametrize("shape", [(45, 45), (129, 255), (7, 5), (16, 16), (33,), (6, 5, 8)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_adjoint_is_true(make_operator, shape, dtype):
    check_adjoint(make_operator(shape), draw_normal(2, 3, *shape, dtype=dtype))


@pytest.mark.parametrize("name", FIXED_SHAPE_CASES)
def test_operators_with_fixed_shape(name):
    operator, like = FIXED_SHAPE_CASES[name]()
    x = draw_normal(2, *like.shape[1:], dtype=like.dtype)
    check_adjoint(operator, x)
    check_adjoint(operator, x.to(torch.complex64))
    check_capabilities(operator, like)
    assert torch.autograd.gradcheck(operator, x.clone().requires_grad_(), fast_mode=True)
    for other in (copy.deepcopy(operator), pickle.loads(pickle.dumps(operator))):
        assert compute_relative_error(other.float().to(torch.float64)(x), operator(x)) < 1e-6


def check_adjoint(operator, x):
    image = operator(x)
    y = draw_normal(*image.shape, dtype=image.dtype, seed=1)
    back_projection = operator.adjoint(y)
    assert (back_projection.shape, back_projection.dtype) == (x.shape, x.dtype)
    tolerance = 20 * torch.finfo(x.dtype).eps * image.norm() * y.norm()
    assert (
        (compute_inner_product(image, y) - compute_inner_product(x, back_projection)).abs()
        < tolerance
    ).all()


@pytest.mark.parametrize("shape", [(7, 5), (8, 6), (9,), (3, 4, 5)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_capabilities_match_dense_matrix(make_operator, shape, dtype):
    check_capabilities(make_operator(shape), torch.zeros(1, 1, *shape, dtype=dtype))


def check_capabilities(operator, like):
    matrix = build_dense_matrix(operator, like)
    normal = matrix.mH @ matrix
    largest_eigenvalue = torch.linalg.eigvalsh(normal)[-1].item()
    assert (
        largest_eigenvalue * (1 - 1e-9)
        <= compute_squared_norm(operator, like)
        <= 1.25 * largest_eigenvalue
    )
    if gram := operator.gram(like):
        torch.testing.assert_close(
            build_dense_matrix(lambda x: gram.filter(x, gram.eigenvalues), like), normal
        )
        squared = build_dense_matrix(lambda x: gram.filter(x, gram.eigenvalues**2), like)
        torch.testing.assert_close(squared, normal @ normal)
    elif bound := operator.gram_bound(like):
        # The preconditioned step is safe if (a + G)⁻¹(a + AᴴA) has no eigenvalue above 1.
        inverse = build_dense_matrix(
            lambda x: bound.filter(x, 1 / (0.01 + bound.eigenvalues)), like
        )
        assert torch.linalg.eigvals(inverse @ normal + 0.01 * inverse).real.max() <= 1 + 1e-6
    prepared, x = operator.prepare(like), draw_normal(*like.shape, dtype=like.dtype)
    torch.testing.assert_close(prepared(x), operator(x))
    torch.testing.assert_close(prepared.adjoint(operator(x)), operator.adjoint(operator(x)))
    support = operator.support(like)
    assert (matrix.abs().sum(1) > 0).sum() == (len(matrix) if support is None else support.sum())
    if operator.unitary:
        torch.testing.assert_close(matrix @ matrix.mH, torch.eye(len(matrix), dtype=like.dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_autograd_matches_finite_differences(make_operator, dtype):
    operator, x = make_operator((6, 5)), draw_normal(1, 1, 6, 5, dtype=dtype, seed=2)
    y = operator(x)
    assert torch.autograd.gradcheck(operator, x.clone().requires_grad_(), fast_mode=True)
    assert torch.autograd.gradcheck(operator.adjoint, y.clone().requires_grad_(), fast_mode=True)


def test_copying_and_casting_preserve_the_map(make_operator):
    operator, x = make_operator((9, 8)), draw_normal(1, 1, 9, 8)
    expected = operator(x)
    restored = make_operator((9, 8))
    restored.load_state_dict(operator.state_dict())
    for other in (copy.deepcopy(operator), pickle.loads(pickle.dumps(operator)), restored):
        assert torch.equal(other(x), expected)
    assert compute_relative_error(operator.to(torch.float32)(x.float()), expected) < 1e-6
    assert compute_relative_error(operator.double()(x), expected) < 1e-6


def test_input_is_not_modified(make_operator):
    operator, x = make_operator((9, 8)), draw_normal(1, 1, 9, 8)
    y = operator(x)
    original_y = y.clone()
    operator.adjoint(y)
    assert torch.equal(x, draw_normal(1, 1, 9, 8))
    assert torch.equal(y, original_y)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("blur", ["blur", "blur-circular", "blur-reflect"])
@pytest.mark.parametrize("shape", [(7, 11), (8, 6), (3, 4, 5)])
def test_power_bound_gives_stable_step(name, blur, shape):
    like, transform = torch.zeros(1, 1, *shape, dtype=torch.float64), TRANSFORMS[name](shape)
    operator = OPERATORS[blur](shape)
    basis = operator.gram(like) or operator.gram_bound(like)
    power = transform.power_bound(basis, like)
    assert power is not None or not isinstance(transform, hb.FiniteDifference)
    power = compute_squared_norm(transform, like) if power is None else power
    inverse = build_dense_matrix(lambda x: basis.filter(x, 1 / (basis.eigenvalues + power)), like)
    normal = sum(
        matrix.T @ matrix
        for matrix in (build_dense_matrix(operator, like), build_dense_matrix(transform, like))
    )
    assert torch.linalg.eigvals(inverse @ normal).real.max() <= 1 + 1e-9
