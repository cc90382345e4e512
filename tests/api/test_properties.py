"""Properties that hold for any size, seed and unit."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_hbmap as hb
from tests.catalogue import (
    MEASUREMENTS,
    OPERATORS,
    PRIORS,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from torch_hbmap.core.tensors import compute_inner_product

shapes = st.lists(st.integers(4, 9), min_size=1, max_size=3).map(tuple).filter(lambda s: s > (5,))
seeds, units = st.integers(0, 2**16), st.floats(-6, 4).map(lambda power: 10**power)
dtypes = st.sampled_from([torch.float64, torch.complex128])
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def sample_catalogue(catalogue):
    return st.sampled_from(sorted(catalogue)).map(catalogue.get)


@seeded
@given(sample_catalogue(OPERATORS), shapes, dtypes, seeds)
def test_adjoints(factory, shape, dtype, seed):
    operator, x = factory(shape), draw_normal(2, 2, *shape, dtype=dtype, seed=seed)
    y = draw_normal(*operator(x).shape, dtype=dtype, seed=seed + 1)
    torch.testing.assert_close(
        compute_inner_product(operator(x), y), compute_inner_product(x, operator.adjoint(y))
    )


@seeded
@given(sample_catalogue(PRIORS), shapes, dtypes, seeds, units)
def test_homogeneity(factory, shape, dtype, seed, unit):
    prior, x = factory(), draw_normal(2, 2, *shape, dtype=dtype, seed=seed)
    torch.testing.assert_close(prior.value(unit * x) / unit**prior.degree, prior.value(x))


@seeded
@given(sample_catalogue(MEASUREMENTS), sample_catalogue(PRIORS), shapes, seeds, units)
def test_units_and_batching(make_operator, make_prior, shape, seed, unit):
    operator, sigma = make_operator(shape), torch.tensor([3.0, 20.0]).double()
    y = torch.cat([simulate_measurement(create_phantom(*shape), operator, s, seed) for s in sigma])
    model = hb.Reconstructor(make_prior(), hb.HierarchicalLambda(), tol=0, max_iter=10)
    batched = model(unit * y, operator, unit * sigma).x / unit
    assert compute_relative_error(batched[1:], model(y[1:], operator, sigma[1]).x) < 1e-6
