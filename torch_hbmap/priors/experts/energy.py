"""The energy of the field of experts on 2-D images, and its gradient.

Group g pools squared filter responses into e_g, and has a local λ with the hyper-prior
Gamma(α_g, β_g). Integrating λ out leaves

    H(x) = ½ Σ_g [α_g·log(1 + e_g/β_g) + γ_g·log(1 + e_g)],

where a small convolutional network computes β_g ≥ 1 from log(1 + e) of the surrounding groups.

The gradient is written out, because a solver needs it at every step and training differentiates
it again: autograd's second derivative of a convolution is several times slower than its first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_hbmap.core.padding import fold_symmetric, pad_symmetric

_FILTER_SIZE = 8
# Filters have stride 2, and the context network runs on a grid of 4×4 cells.
CELL_SIZE = 4
# The margin that centres the filters of the half-resolution level.
_MARGIN = _FILTER_SIZE - 2
_CONTEXT_CHANNEL_COUNT, _CONTEXT_LAYER_COUNT = 64, 4
# A large image is evaluated in strips of about this many values, with a halo of rows on which
# their gradient depends. That is twice the receptive radius of a group.
_STRIP_SIZE, _HALO = 2**20, 56
# Orthogonal rows: luma, and two chroma components.
_LUMA_CHROMA = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))


class _LevelWeights(NamedTuple):
    """The weights of one resolution level, in the layout of the operations that use them."""

    filters: Tensor
    mixing: Tensor
    window: Tensor
    alpha: Tensor
    gamma: Tensor
    coupling: Tensor
    bias: Tensor
    encoder: Tensor
    decoder: Tensor


class _Level(nn.Module):
    """The filters and groups of one resolution. Those of luma precede those of chroma."""

    def __init__(
        self, basis_size: int, group_count: int, amplitude: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        luma, chroma = _create_cosine_filters(basis_size), _create_cosine_filters(3)
        self.luma_group_count, chroma_group_count = group_count, len(chroma) // 2
        total = group_count + chroma_group_count
        # The stride that takes this level's groups to the context grid.
        self.stride = 2 if basis_size == 5 else 1

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        def assign(row_count: int, filter_count: int, repeat_count: int) -> Tensor:
            return torch.eye(filter_count)[torch.arange(row_count) % filter_count].repeat(
                1, repeat_count
            )

        chroma_pair = torch.block_diag(chroma, chroma)
        mixing = torch.block_diag(
            assign(group_count, len(luma) // 4, 4), assign(chroma_group_count, len(chroma) // 4, 8)
        )
        window = functional.pad(torch.ones(total, 1, 1), [1] * 4, value=0.4).flatten(1)
        # Every parameter is scaled so that one learning rate suits all of them.
        self.luma_filters = nn.Parameter(4 * luma + 0.08 * draw(*luma.shape))
        self.chroma_filters = nn.Parameter(4 * chroma_pair + 0.08 * draw(*chroma_pair.shape))
        self.root_mixing = nn.Parameter(2 * mixing + 0.2 * draw(*mixing.shape).abs())
        self.root_window = nn.Parameter(2 * window)
        self.log_gain = nn.Parameter(1.2 + 0.5 * draw(total))
        self.log_alpha = nn.Parameter(torch.full((total,), math.log(amplitude / group_count)))
        self.log_gamma = nn.Parameter(self.log_alpha.detach() - 3)
        self.coupling = nn.Parameter(torch.zeros(total, total))
        self.bias = nn.Parameter(torch.ones(total))
        self.encoder = nn.Parameter(draw(_CONTEXT_CHANNEL_COUNT, total * self.stride**2))
        self.decoder = nn.Parameter(0.1 * draw(*self.encoder.shape))

    def compute_weights(self, colour: bool) -> _LevelWeights:
        """Apply the constraints: filters have zero mean and unit norm, and pooling is positive."""
        luma_filter_count, total = len(self.luma_filters), len(self.bias)
        filters = _normalise_filters(self.luma_filters)
        # Without colour, the chroma filters stay in the graph, as DistributedDataParallel requires.
        filters = torch.block_diag(filters, _normalise_filters(self.chroma_filters))
        if not colour:
            filters = filters[:luma_filter_count, : _FILTER_SIZE**2]
        filters = filters.reshape(len(filters), -1, _FILTER_SIZE, _FILTER_SIZE)
        # Chroma groups pool no luma response, so they vanish on a grey image and can be dropped.
        mask = torch.ones_like(self.root_mixing)
        mask[self.luma_group_count :, :luma_filter_count] = 0
        mixing = functional.normalize(mask * self.root_mixing).square()
        identity = torch.eye(total, dtype=mixing.dtype, device=mixing.device)
        kept = slice(None if colour else self.luma_group_count)
        kernel_shape = (_CONTEXT_CHANNEL_COUNT, total, self.stride, self.stride)
        return _LevelWeights(
            filters=_to_channels_last(functional.pixel_unshuffle(filters, 2)),
            mixing=(mixing * self.log_gain.exp()[:, None])[kept, : len(filters)].contiguous(),
            window=_to_channels_last(
                functional.normalize(self.root_window).square().view(-1, 1, 3, 3)[kept]
            ),
            alpha=self.log_alpha.exp()[kept],
            gamma=self.log_gamma.exp()[kept],
            coupling=(self.coupling / total**0.5 - identity)[kept, kept].contiguous(),
            bias=self.bias[kept],
            encoder=_to_channels_last(_scale_by_fan_in(self.encoder).view(kernel_shape)[:, kept]),
            decoder=_to_channels_last(
                self.decoder.view(kernel_shape)[:, kept] / _CONTEXT_CHANNEL_COUNT**0.5
            ),
        )


class ExpertEnergy(nn.Module):
    """The parameters of H, at their initial values for training."""

    colour_matrix: Tensor

    def __init__(self) -> None:
        super().__init__()
        colour_matrix = functional.normalize(torch.tensor(_LUMA_CHROMA))
        self.register_buffer("colour_matrix", colour_matrix, persistent=False)
        generator, width = torch.Generator().manual_seed(0), _CONTEXT_CHANNEL_COUNT
        self.levels = nn.ModuleList([_Level(5, 48, 5.0, generator), _Level(4, 32, 0.5, generator)])
        self.context_kernels = nn.ParameterList(
            torch.randn(width, 9 * width, generator=generator) for _ in range(_CONTEXT_LAYER_COUNT)
        )
        self.context_biases = nn.ParameterList(
            torch.zeros(width) for _ in range(_CONTEXT_LAYER_COUNT)
        )

    def get_linear_maps(self) -> list[nn.Parameter]:
        """Return the parameters that are matrices of unconstrained linear layers."""
        names = ("luma_filters", "chroma_filters", "coupling", "encoder", "decoder")
        level_maps = [level.get_parameter(name) for level in self.levels for name in names]
        return [*level_maps, *self.context_kernels]

    def prepare(self, like: Tensor, colour: bool) -> "PreparedEnergy":
        """Compute the weights once, with the real dtype and the device of `like`."""

        def convert(weight: Tensor) -> Tensor:
            return weight.to(like.device, like.dtype.to_real())

        levels = [
            _LevelWeights(*map(convert, level.compute_weights(colour)))
            for level in self.levels
            if isinstance(level, _Level)
        ]
        layers = [
            (
                convert(_to_channels_last(_scale_by_fan_in(kernel).view(len(kernel), -1, 3, 3))),
                convert(bias),
            )
            for kernel, bias in zip(self.context_kernels, self.context_biases, strict=True)
        ]
        return PreparedEnergy(levels, layers, convert(self.colour_matrix) if colour else None)


class _Groups(NamedTuple):
    """The activations of one level, with channels on the last axis."""

    responses: Tensor  #: `(B, planes, height, width, filters)`
    energy: Tensor  #: e
    shifted_energy: Tensor  #: 1 + e
    log_energy: Tensor  #: log(1 + e)


class PreparedEnergy(NamedTuple):
    """H for RGB images if it has a `colour_matrix`, and else for channels that share each λ."""

    levels: Sequence[_LevelWeights]
    layers: Sequence[tuple[Tensor, Tensor]]
    colour_matrix: Tensor | None

    def compute_value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute H(x) for each sample of a real `(B, C, height, width)` batch, and ∇H(x)."""
        height = x.shape[2]
        row_count = CELL_SIZE * max(_STRIP_SIZE // (CELL_SIZE * x[0, :, 0].numel()), _HALO)
        values, gradients = [], []
        for start in range(0, height, row_count):
            before = min(start, _HALO)
            strip = x[:, :, start - before : start + row_count + _HALO]
            cell_values, gradient = self._evaluate_strip(strip)
            values.append(cell_values[:, before // CELL_SIZE : (before + row_count) // CELL_SIZE])
            gradients.append(gradient[:, :, before : before + row_count])
        return torch.cat(values, 1).sum(1), torch.cat(gradients, 2)

    def _evaluate_strip(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the terms of H for each row of cells, and ∇H."""
        margins = [(_MARGIN, _MARGIN + -size % CELL_SIZE) for size in x.shape[2:]]
        padded = pad_symmetric(x, margins)
        if self.colour_matrix is None:
            planes = padded[:, :, None]
        else:
            planes = torch.einsum("lc,bchw->blhw", self.colour_matrix, padded)[:, None]
        images, crop = planes.flatten(0, 1), _MARGIN // 2
        pyramid = images[..., crop:-crop, crop:-crop], functional.avg_pool2d(images, 2)
        value, (fine, coarse) = self._evaluate_pyramid(pyramid, planes.shape[1])
        gradient = functional.pad(fine, [crop] * 4).add(
            functional.interpolate(coarse, scale_factor=2.0), alpha=0.25
        )
        if self.colour_matrix is not None:
            gradient = torch.einsum("lc,blhw->bchw", self.colour_matrix, gradient)
        return value, fold_symmetric(gradient.reshape(padded.shape), margins)

    def _evaluate_pyramid(
        self, pyramid: Sequence[Tensor], plane_count: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Compute H by row of cells, and its gradient with respect to each level's image."""
        pairs = [
            (level, _compute_groups(level, image, plane_count))
            for level, image in zip(self.levels, pyramid, strict=True)
        ]
        hidden = [_add([_reduce(groups.log_energy, level.encoder) for level, groups in pairs])]
        for kernel, bias in self.layers:
            update = functional.conv2d(functional.gelu(hidden[-1]), kernel, bias, padding=1)
            hidden.append(hidden[-1] + update)
        context = functional.gelu(hidden[-1])

        values, lams, logit_gradients = zip(
            *(_marginalise(level, groups, context) for level, groups in pairs), strict=True
        )

        # Backpropagate through the context network, on which β depends.
        decoded = zip(logit_gradients, self.levels, strict=True)
        gradient = _add([_reduce(part, level.decoder) for part, level in decoded])
        gradient = torch.ops.aten.gelu_backward(gradient, hidden.pop())
        for kernel, _ in reversed(self.layers):
            update = functional.conv_transpose2d(gradient, kernel, padding=1)
            gradient = gradient + torch.ops.aten.gelu_backward(update, hidden.pop())

        image_gradients = []
        for (level, groups), lam, logit_gradient in zip(pairs, lams, logit_gradients, strict=True):
            log_gradient = functional.linear(logit_gradient, level.coupling.T, level.gamma)
            log_gradient = log_gradient + _expand(gradient, level.encoder)
            total_lam = torch.addcdiv(lam, log_gradient, groups.shifted_energy)
            image_gradients.append(_compute_image_gradient(level, groups.responses, total_lam))
        return 0.5 * plane_count * _add(values), image_gradients


def _compute_groups(level: _LevelWeights, images: Tensor, plane_count: int) -> _Groups:
    """Filter the images, and pool the squared responses over planes, filters and a window."""
    # A stride-2 filter is a stride-1 filter of the four polyphase components, which is faster.
    components = _to_channels_last(functional.pixel_unshuffle(images, 2))
    responses = functional.conv2d(components, level.filters).permute(0, 2, 3, 1)
    responses = responses.unflatten(0, (-1, plane_count))
    squares = responses * responses
    squares = squares.mean(1) if plane_count > 1 else squares.squeeze(1)
    energy = _apply_window(functional.linear(squares, level.mixing), level.window)
    shifted_energy = energy + 1
    return _Groups(responses, energy, shifted_energy, shifted_energy.log())


def _marginalise(
    level: _LevelWeights, groups: _Groups, context: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the level's 2H by row of cells, λ = α/(β + e), and ∂(2H)/∂logit(1/β)."""
    logit = functional.linear(groups.log_energy, level.coupling, level.bias)
    inverse_beta = (logit + _expand(context, level.decoder)).sigmoid()
    ratio = groups.energy * inverse_beta + 1
    value = ratio.log() @ level.alpha + groups.log_energy @ level.gamma
    slope = level.alpha / ratio
    logit_gradient = torch.ops.aten.sigmoid_backward(slope * groups.energy, inverse_beta)
    row_values = value.sum(2).unflatten(1, (context.shape[2], -1)).sum(2)
    return row_values, slope * inverse_beta, logit_gradient


def _compute_image_gradient(level: _LevelWeights, responses: Tensor, lam: Tensor) -> Tensor:
    """Compute Wᵀ(λ ⊙ Wx), where each response sums the λ of the groups that pool it."""
    response_lam = _apply_window(lam, level.window.flip(2, 3)) @ level.mixing
    weighted = (responses * response_lam[:, None]).flatten(0, 1).permute(0, 3, 1, 2)
    return functional.pixel_shuffle(functional.conv_transpose2d(weighted, level.filters), 2)


def _apply_window(groups: Tensor, window: Tensor) -> Tensor:
    pooled = functional.conv2d(groups.permute(0, 3, 1, 2), window, padding=1, groups=len(window))
    return pooled.permute(0, 2, 3, 1)


def _reduce(groups: Tensor, kernel: Tensor) -> Tensor:
    """Map a level's groups to the context grid."""
    return functional.conv2d(groups.permute(0, 3, 1, 2), kernel, stride=kernel.shape[-1])


def _expand(context: Tensor, kernel: Tensor) -> Tensor:
    """Apply the adjoint of `_reduce`."""
    expanded = functional.conv_transpose2d(context, kernel, stride=kernel.shape[-1])
    return expanded.permute(0, 2, 3, 1)


def _add(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _scale_by_fan_in(matrix: Tensor) -> Tensor:
    return matrix / math.sqrt(matrix.shape[1])


def _normalise_filters(filters: Tensor) -> Tensor:
    planes = filters.unflatten(1, (-1, _FILTER_SIZE**2))
    return functional.normalize((planes - planes.mean(2, keepdim=True)).flatten(1))


def _create_cosine_filters(size: int) -> Tensor:
    """Return the non-constant size×size DCT basis at the four offsets of a 2×2 cell, as rows."""
    indices = torch.arange(size)
    basis = functional.normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size))
    filters = torch.einsum("ai,bj->abij", basis, basis).flatten(0, 1)[1:]
    filters = functional.pad(filters, (0, _FILTER_SIZE - size) * 2)
    first = (_FILTER_SIZE - 1 - size) // 2
    offsets = [(first + row, first + column) for row in (0, 1) for column in (0, 1)]
    return torch.cat([filters.roll(offset, (1, 2)) for offset in offsets]).flatten(1)
