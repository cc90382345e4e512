"""The compiled step gives the iterates of the eager one."""

import shutil

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    MEASUREMENTS,
    PRIORS,
    TRANSFORMS,
    compute_relative_error,
    create_phantom,
    simulate_measurement,
)
from torch_hbmap.solvers import compiling

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")


@pytest.fixture
def graphs(monkeypatch):
    """The traced graphs. They run without code generation, which saves the C++ compilation."""
    traced = []

    def record_graph(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    run = torch.compile(lambda step, state: step(state), backend=record_graph)
    monkeypatch.setattr(compiling, "_get_compiled_caller", lambda mode, retain_graph: run)
    return traced


def check_same_iterates(y, operator, prior=None, **settings):
    settings |= {"rule": hb.HierarchicalLambda(), "tol": 0, "max_iter": 7}
    eager, compiled = (
        hb.reconstruct(y, operator, 5.0, prior, compile=compile, **settings).x
        for compile in (False, True)
    )
    assert compute_relative_error(compiled, eager) < 100 * torch.finfo(y.dtype).eps


@pytest.mark.parametrize("name", [*MEASUREMENTS, *FIXED_SHAPE_CASES])
def test_each_operator(graphs, name):
    A, truth = (
        FIXED_SHAPE_CASES[name]()
        if name in FIXED_SHAPE_CASES
        else (MEASUREMENTS[name]((9, 8)), create_phantom(9, 8))
    )
    check_same_iterates(simulate_measurement(truth, A, 5), A)
    # The compiler does not trace an adjoint that autograd derives.
    assert len(graphs) == 1 or name in ("function", "sensing@function")


@pytest.mark.parametrize("name", [*TRANSFORMS, "tv", "tgv", "sum", "nuclear"])
def test_each_prior_is_traced_once_without_graph_breaks(graphs, name):
    prior = PRIORS[name]() if name in PRIORS else hb.L1(TRANSFORMS[name]((9, 8)))
    A = MEASUREMENTS["inpainting"]((9, 8))
    for seed in range(2):
        check_same_iterates(simulate_measurement(create_phantom(9, 8), A, 5, seed), A, prior)
    assert len(graphs) == 1


def test_forward_backward_solver(graphs):
    y = simulate_measurement(create_phantom(9, 8), hb.Identity(), 5)
    check_same_iterates(y, hb.Identity(), solver=hb.GeneralizedForwardBackward())
    assert graphs


def test_constrained_poisson_batch(graphs):
    A = MEASUREMENTS["blur-reflect"]((9, 8))
    y = simulate_measurement(create_phantom(9, 8).expand(4, 3, -1, -1), A, 5).float()
    check_same_iterates(y, A, likelihood=hb.Poisson(), nonnegative=True)
    assert graphs


@needs_compiler
def test_generated_code_follows_a_shrinking_batch(photo):
    A, prior = hb.CompressiveSensing((64, 64)), hb.L1(hb.DirectionalWavelet())
    y, lam = (
        simulate_measurement(photo.expand(3, -1, -1, -1).double(), A, 5),
        torch.tensor([0.03, 0.3, 3]),
    )
    eager, compiled = (hb.reconstruct(y, A, 5.0, prior, lam, compile=c) for c in (False, True))
    assert len(compiled.iterations.unique()) > 1
    torch.testing.assert_close(compiled.x, eager.x)


@needs_compiler
@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_generated_code_gives_the_same_gradients(gradient):
    y, gradients = (
        simulate_measurement(create_phantom(12, 12), hb.Identity(), 20).requires_grad_(),
        [],
    )
    for compile in (False, True):
        rule = hb.HierarchicalLambda(learn=True)
        x = hb.reconstruct(y, hb.Identity(), 20.0, rule=rule, gradient=gradient, compile=compile).x
        loss, inputs = x.square().sum(), [y, *rule.parameters()]
        gradients.append(torch.autograd.grad(loss, inputs, retain_graph=gradient == "implicit"))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert torch._functorch.config.donated_buffer
