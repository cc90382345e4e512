"""Workloads that apply an operator and then its adjoint."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

import torch_hbmap as hb
from workloads.base import Row, Workload
from workloads.inputs import ALL_INPUTS, BATCH, COLOUR, ODD, OPERATORS, VOLUME, load_input

TRANSFORMS = {
    "FiniteDifference": (lambda x: hb.FiniteDifference(), ALL_INPUTS),
    "Wavelet": (lambda x: hb.Wavelet(), ALL_INPUTS),
    "DirectionalWavelet": (lambda x: hb.DirectionalWavelet(), (BATCH, ODD)),
    "UndecimatedWavelet": (lambda x: hb.UndecimatedWavelet(), (BATCH, ODD)),
    "LocalDCT": (lambda x: hb.LocalDCT(), (BATCH, ODD, VOLUME)),
    "FilterBank": (lambda x: hb.FilterBank(), (BATCH, COLOUR)),
}


class OperatorWorkload(Workload):
    def __init__(self, factory: Callable[[Tensor], hb.Operator], input_name: str) -> None:
        self.x = load_input(input_name)
        self.operator = factory(self.x)

    def run(self) -> Tensor:
        return self.operator.adjoint(self.operator(self.x))


def list_operator_rows() -> Iterator[Row]:
    for name, (factory, input_names) in (OPERATORS | TRANSFORMS).items():
        for input_name in input_names if name != "Identity" else ():
            yield f"{name}, {input_name}", partial(OperatorWorkload, factory, input_name)
