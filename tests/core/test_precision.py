import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import backends

import torch_hbmap as hb
from tests.catalogue import draw_normal
from torch_hbmap.core import precision
from torch_hbmap.core.precision import use_full_precision

FLAGS = {
    "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
    "cuda": (backends.cuda.matmul, backends.cudnn.conv),
}
SETTINGS = {
    "default": lambda: None,
    "generic": partial(setattr, backends, "fp32_precision", "tf32"),
    "backend": partial(setattr, backends.cudnn, "fp32_precision", "tf32"),
    "operation": partial(setattr, backends.mkldnn.conv, "fp32_precision", "bf16"),
    "legacy-cublas": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "legacy-cudnn": partial(setattr, backends.cudnn, "allow_tf32", True),
    "legacy-high": partial(torch.set_float32_matmul_precision, "high"),
    "legacy-medium": partial(torch.set_float32_matmul_precision, "medium"),
}
TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.skipif(
    not hasattr(backends, "_get_fp32_precision_state"), reason="torch cannot report stored flags"
)


@pytest.fixture(params=SETTINGS)
def initial_state(request):
    original_state = backends._get_fp32_precision_state()
    SETTINGS[request.param]()
    yield backends._get_fp32_precision_state()
    backends._set_fp32_precision_state(original_state)


def is_full_precision(device_type):
    return all(flag.fp32_precision in ("none", "ieee") for flag in FLAGS[device_type])


@pytest.mark.parametrize("device_type", FLAGS)
def test_flags_are_overridden_and_restored_exactly(initial_state, device_type):
    with use_full_precision(torch.device(device_type)):
        assert is_full_precision(device_type)
        with backends.cudnn.flags(enabled=True):
            pass
        assert is_full_precision(device_type)
    assert backends._get_fp32_precision_state() == initial_state


def test_flags_are_restored_after_an_exception(initial_state):
    with pytest.raises(KeyError), use_full_precision(torch.device("cuda")):
        raise KeyError
    assert backends._get_fp32_precision_state() == initial_state


def test_flags_are_restored_without_raw_access(initial_state, monkeypatch):
    monkeypatch.setattr(precision, "_HAS_RAW_ACCESS", False)
    with use_full_precision(torch.device("cpu")):
        assert is_full_precision("cpu")
    assert backends._get_fp32_precision_state() == initial_state


def test_default_cpu_flags_are_not_written():
    with (
        mock.patch.object(torch._C, "_set_fp32_precision_setter") as setter,
        use_full_precision(torch.device("cpu")),
    ):
        setter.assert_not_called()


def solve_with_callback(callback):
    hb.reconstruct(draw_normal(1, 1, 8, 8), hb.Identity(), 1.0, rule=0.3, callback=callback)


def test_overlapping_solves_keep_full_precision(initial_state):
    first_started, second_started = threading.Event(), threading.Event()
    observations = []

    def wait_for_second_solve(_):
        first_started.set()
        assert second_started.wait(TIMEOUT_SECONDS)

    def observe_after_first_solve(_):
        second_started.set()
        first_solve.result(TIMEOUT_SECONDS)
        with backends.cudnn.flags(enabled=True):
            observations.append(is_full_precision("cpu"))

    with ThreadPoolExecutor(1) as executor:
        first_solve = executor.submit(solve_with_callback, wait_for_second_solve)
        assert first_started.wait(TIMEOUT_SECONDS)
        solve_with_callback(observe_after_first_solve)
    assert set(observations) == {True}
    assert backends._get_fp32_precision_state() == initial_state


@pytest.mark.parametrize("initial_state", ["generic", "legacy-high"], indirect=True)
def test_unrelated_model_exports_after_a_solve(initial_state):
    solve_with_callback(None)
    with use_full_precision(torch.device("cuda")):
        pass
    model, x = torch.nn.ReLU(), draw_normal(4)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
