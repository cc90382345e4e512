"""The CPU kernels against `grid_sample`, which other devices use, and gradients of the geometry."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal
from torch_hbmap.operators.ct import cpu_backend, torch_backend

ANGLES = [0, 20, 45, 90, 135, 200, 270, 333]
OPERATORS = {
    "parallel": hb.Radon(70, ANGLES, 20.3, 90),
    "fan": hb.FanBeam(21, ANGLES, 18, 5, 60),
    "cone": hb.ConeBeam((6, 19, 11), ANGLES, 15, 10, (17, 30), 1.2, 12.4, 7.5),
    "single slice": hb.ConeBeam((1, 5, 5), ANGLES, 15, 10, (1, 9)),
}


@pytest.fixture
def small_tasks(monkeypatch):
    """Make small problems use several threads and several chunks."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(cpu_backend, "_MIN_THREAD_SAMPLE_COUNT", 1)
    monkeypatch.setattr(torch_backend, "_CHUNK_VALUE_COUNT", 1)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
@pytest.mark.parametrize("image_count", [1, 3, 11])
def test_backends_agree(operator, image_count):
    shape = operator.geometry.shape
    x = draw_normal(image_count, *shape)
    paths, heights, _ = operator.geometry.compute_rays(x)
    with torch.device("meta"):
        y = torch_backend.sum_rays(x, paths, heights)
        back_projection = torch_backend.spread_rays(y, paths, heights, shape)
    torch.testing.assert_close(cpu_backend.sum_rays(x, paths, heights), y)
    torch.testing.assert_close(cpu_backend.spread_rays(y, paths, heights, shape), back_projection)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("is_adjoint", [False, True])
@pytest.mark.parametrize(
    "create_operator",
    [
        lambda angles, center: hb.FanBeam(5, angles, 9, 4, 6, 1.3, center),
        lambda angles, center: hb.ConeBeam((3, 5, 5), angles, 9, 4, (4, 6), 1.3, center, 1.7),
    ],
)
def test_geometry_gradient_matches_finite_differences(create_operator, is_adjoint):
    angles = torch.tensor([11.0, 67, 213], dtype=torch.float64, requires_grad=True)
    center = torch.tensor(2.83, dtype=torch.float64, requires_grad=True)
    operator = create_operator(angles, center)
    values = draw_normal(1, 2, *operator.geometry.shape)
    values = operator(values).detach() if is_adjoint else values

    def apply_operator(values, angles, center):
        operator = create_operator(angles, center)
        return operator.adjoint(values) if is_adjoint else operator(values)

    inputs = values.requires_grad_(), angles, center
    assert torch.autograd.gradcheck(apply_operator, inputs, fast_mode=True)


def test_non_finite_parameter_gives_no_out_of_bounds_access():
    center = torch.nn.Parameter(torch.tensor(3.0))
    operator = hb.ConeBeam((3, 5, 5), ANGLES, 9, 4, (4, 6), center=center)
    center.data.fill_(torch.nan)
    assert operator(torch.ones(1, 1, 3, 5, 5)).isnan().all()
