"""Operators create no double-precision tensor on the input's device, since MPS has none."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_hbmap as hb
from tests.catalogue import FIXED_SHAPE_CASES, OPERATORS, draw_normal


class DoublePrecisionRecorder(TorchDispatchMode):
    """Records the operations that return a double-precision tensor on a device of one type."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.operations = device_type, []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for value in filter(torch.is_tensor, tree_leaves(result)):
            if value.device.type == self.device_type and value.dtype.to_real() == torch.float64:
                self.operations.append(function)
        return result


def test_recorder_detects_double_precision():
    with DoublePrecisionRecorder("meta") as recorder:
        torch.ones(1, device="meta").double()
    assert recorder.operations


@pytest.mark.parametrize("name", [*OPERATORS, *FIXED_SHAPE_CASES])
def test_application_stays_in_single_precision(name):
    operator, x = (
        FIXED_SHAPE_CASES[name]()
        if name in FIXED_SHAPE_CASES
        else (OPERATORS[name]((8, 7)), draw_normal(1, 1, 8, 7))
    )
    operator, x = operator.float(), x.to(torch.complex64 if x.is_complex() else torch.float32)
    with DoublePrecisionRecorder("cpu") as recorder:
        operator.first_guess(operator.prepare(x)(x))
        operator.adjoint(operator(x))
        operator.gram(x) or operator.gram_bound(x)
    assert not recorder.operations


def test_constants_are_computed_on_the_cpu():
    with torch.device("meta"), DoublePrecisionRecorder("meta") as recorder:
        for operator in (
            hb.DirectionalWavelet(),
            hb.LocalDCT(),
            hb.FilterBank(),
            hb.Radon(8, [0, 9]),
        ):
            assert not any(buffer.is_meta for buffer in operator.buffers())
        hb.Wavelet("db2", 2, "reflect").squared_norm(torch.empty(1, 1, 11, 13))
    assert not recorder.operations
