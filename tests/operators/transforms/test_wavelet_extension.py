"""Wavelet with non-periodic boundaries."""

import numpy as np
import pytest
import pywt
import torch

import torch_hbmap as hb
from tests.catalogue import (
    build_dense_matrix,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from torch_hbmap.cli import main

BOUNDARIES = ["symmetric", "reflect", "zero"]


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("name", ["haar", "db4", "coif2"])
@pytest.mark.parametrize("shape", [(37,), (21, 30), (5, 8, 7)])
def test_coefficients_match_pywavelets(boundary, name, shape):
    wavelet, x = hb.Wavelet(name, 2, boundary), draw_normal(*shape)
    expected = approximation = x.numpy().copy()
    for _ in range(2):
        for axis, size in enumerate(approximation.shape):
            low, high = pywt.dwt(approximation, name, boundary, axis=axis)
            low_start, high_start = wavelet.extended.band_starts[size % 2]
            low = low.take(low_start + np.arange((size + 1) // 2), axis)
            high = high.take(high_start + np.arange(size // 2), axis)
            approximation[...] = np.concatenate([low, high], axis)
        approximation = approximation[tuple(slice((n + 1) // 2) for n in approximation.shape)]
    np.testing.assert_allclose(wavelet(x[None, None])[0, 0], expected, atol=1e-12)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(("name", "shape"), [("db4", (301,)), ("coif1", (200,)), ("db2", (1, 5))])
def test_dense_matrix_has_full_rank_and_bounded_norm(boundary, name, shape):
    wavelet, like = hb.Wavelet(name, 3, boundary), draw_normal(1, 1, *shape)
    matrix = build_dense_matrix(wavelet, like)
    torch.testing.assert_close(build_dense_matrix(wavelet.adjoint, like), matrix.T)
    singular_values = torch.linalg.svdvals(matrix)
    assert 1 <= wavelet.squared_norm(like) / singular_values[0] ** 2 < 1.03
    assert singular_values[0] / singular_values[-1] < 50


@pytest.mark.parametrize("boundary", ["periodic", *BOUNDARIES])
def test_only_periodic_boundary_couples_opposite_edges(boundary):
    wavelet, edges = hb.Wavelet("db4", 2, boundary), torch.zeros(2, 1, 64, 63)
    edges[0, 0, 0], edges[1, 0, -1] = 1, 1
    top, bottom = wavelet(edges)
    assert (top * bottom).any() == (boundary == "periodic")


def test_reflection_improves_borders_of_photograph(photo):
    y, border = simulate_measurement(photo, hb.Identity(), 20), torch.ones(64, 64, dtype=torch.bool)
    border[2:-2, 2:-2] = False
    periodic, reflected = (
        hb.reconstruct(y, hb.Identity(), 20.0, hb.L1(hb.Wavelet(boundary=boundary)), 0.06).x
        for boundary in ("periodic", "reflect")
    )
    truth = photo[..., border]
    assert (
        compute_psnr(reflected[..., border], truth)
        > compute_psnr(periodic[..., border], truth) + 0.5
    )


@pytest.mark.parametrize("prior_class", [hb.L1, hb.GroupL2, hb.SquaredL2, hb.Nuclear])
def test_solution_and_gradient_match_dense_transform(prior_class):
    wavelet, y = hb.Wavelet("db2", 2, "reflect"), draw_normal(1, 1, 7, 6).requires_grad_()
    matrix = build_dense_matrix(wavelet, y)
    reference = hb.FunctionOperator(lambda x: (x.flatten(2) @ matrix.T).view(x.shape), (7, 6))
    results = []
    for transform in (wavelet, reference):
        x = hb.reconstruct(y, hb.Identity(), 1.0, prior_class(transform), 0.3).x
        results.append((x, *torch.autograd.grad(x.square().sum(), y)))
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-2


@pytest.mark.parametrize(
    "rule_class",
    [hb.AutoLambda, hb.HierarchicalLambda, hb.SUGAR, hb.GCV, hb.Discrepancy, hb.EmpiricalBayes],
)
def test_every_rule_reduces_noise(rule_class):
    truth, prior = create_phantom(24, 23), hb.L1(hb.Wavelet("haar", 2, "reflect"))
    y = simulate_measurement(truth, hb.Identity(), 15)
    x = hb.reconstruct(y, hb.Identity(), 15.0, prior, rule_class(), tol=1e-2).x
    assert compute_psnr(x, truth) > compute_psnr(y, truth) + 1


def test_boundary_is_read_from_yaml(tmp_path):
    y = simulate_measurement(create_phantom(12, 13), hb.Identity(), 15).float()
    np.save(tmp_path / "y.npy", y[0, 0])
    transform = "{class_path: Wavelet, init_args: {name: db2, boundary: reflect}}"
    prior = f"{{class_path: L1, init_args: {{transform: {transform}}}}}"
    (tmp_path / "run.yaml").write_text(f"model: {{rule: 0.1, prior: {prior}}}")
    paths = ["--input", str(tmp_path / "y.npy"), "--output", str(tmp_path / "out")]
    assert main(["run", str(tmp_path / "run.yaml"), *paths, "--sigma=15", "--figure=false"]) == 0
    expected = hb.reconstruct(y, hb.Identity(), 15.0, hb.L1(hb.Wavelet("db2", 4, "reflect")), 0.1).x
    assert compute_relative_error(hb.io.read(tmp_path / "out/y.npy"), expected[0]) < 1e-4
