"""A small network that separates the noise from the image in the statistics of `features`.

It treats the cells as a set, so it applies to any size and number of axes.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from torch_hbmap.core.results import GROUP_COUNT
from torch_hbmap.noise.features import CELL_FEATURE_COUNT, GLOBAL_FEATURE_COUNT

_CELL_WIDTH, _CONTEXT_WIDTH, _HEAD_COUNT = 32, 128, 6


class Prediction(NamedTuple):
    """The noise of N components. The variance is the product of a spectrum and a map."""

    log_spectrum: Tensor  #: `(N, GROUP_COUNT)`, finest first, relative to the reference energy
    log_error: Tensor  #: the log of the expected absolute error of `log_spectrum`
    log_map: Tensor  #: `(N, cell_count)`: the log of each cell's fraction of the noise energy
    impulse_logits: Tensor  #: `(N, cell_count)`: the log odds that a cell contains an impulse


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Leave the parameters to be loaded, or to be initialised by the training script."""


class _ContextBlock(nn.Module):
    """Pools the cells into the context by attention, and modulates the cells by the context."""

    def __init__(self) -> None:
        super().__init__()
        pooled_count = _CELL_WIDTH + _HEAD_COUNT * CELL_FEATURE_COUNT
        self.attention = _Linear(_CELL_WIDTH, _HEAD_COUNT)
        self.mixer = nn.Sequential(
            _Linear(_CONTEXT_WIDTH + pooled_count, _CONTEXT_WIDTH),
            nn.SiLU(),
            _Linear(_CONTEXT_WIDTH, _CONTEXT_WIDTH),
        )
        self.modulation = _Linear(_CONTEXT_WIDTH, 2 * _CELL_WIDTH)
        self.cell_layer = _Linear(_CELL_WIDTH, _CELL_WIDTH)

    def forward(self, cells: Tensor, hidden: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.attention(hidden).mT.softmax(2) @ cells
        context = context + self.mixer(torch.cat([context, hidden.mean(1), pooled.flatten(1)], 1))
        gain, shift = self.modulation(context)[:, None].chunk(2, 2)
        return hidden + torch.addcmul(shift, self.cell_layer(hidden), 1 + gain).relu_(), context


class NoiseNetwork(nn.Module):
    """Maps `Features.cells` and `Features.summary` to a `Prediction`."""

    def __init__(self) -> None:
        super().__init__()
        self.context_input = _Linear(GLOBAL_FEATURE_COUNT, _CONTEXT_WIDTH)
        self.cell_shift = _Linear(GLOBAL_FEATURE_COUNT, _CELL_WIDTH)
        self.cell_input = _Linear(CELL_FEATURE_COUNT, _CELL_WIDTH)
        self.cell_layer = _Linear(_CELL_WIDTH, _CELL_WIDTH)
        self.blocks = nn.ModuleList([_ContextBlock(), _ContextBlock()])
        self.spectrum_output = _Linear(_CONTEXT_WIDTH, 2 * GROUP_COUNT)
        self.cell_output = _Linear(_CELL_WIDTH, 2)

    def forward(self, cells: Tensor, summary: Tensor) -> Prediction:
        hidden = (self.cell_input(cells) + self.cell_shift(summary)[:, None]).relu_()
        hidden, context = self.cell_layer(hidden).relu_(), self.context_input(summary)
        for block in self.blocks:
            hidden, context = block(cells, hidden, context)
        map_logits, impulse_logits = self.cell_output(hidden).unbind(2)
        log_spectrum, log_error = self.spectrum_output(context).chunk(2, 1)
        return Prediction(log_spectrum, log_error, map_logits.log_softmax(1), impulse_logits)

    if TYPE_CHECKING:
        __call__ = forward
