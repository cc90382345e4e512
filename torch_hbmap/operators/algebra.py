"""The linear operator interface and its algebra: composition, scaling, selection and repetition."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.tensors import broadcast_samples, draw_batch_noise, safe_divide
from torch_hbmap.core.validation import check_image
from torch_hbmap.operators.gram import Gram, LinearMap


class Operator(nn.Module, ABC):
    """A linear map on batches `(B, C, *spatial)`, with its true adjoint.

    A subclass defines `forward` and `adjoint`. The other methods are optional capabilities that
    make solves faster. `like` is a batch with the shape, dtype and device of x.
    """

    #: Whether the output has a band axis after the channels: `(B, C, bands, *spatial)`.
    has_bands: bool = False
    #: Whether AᴴA = AAᴴ = I.
    unitary: bool = False
    #: Whether A costs about one pass over x, so that an FFT preconditioner would dominate a step.
    cheap: bool = False
    #: Whether each sample of the batch may have its own map. See `select_samples`.
    varies_by_sample: bool = False
    #: Whether `apply_normal` is faster than `forward` and `adjoint` together.
    has_fast_normal: bool = False

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Compute Ax."""

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Compute Aᴴy."""

    def apply_normal(self, x: Tensor) -> Tensor:
        """Compute AᴴAx."""
        return self.adjoint(self(x))

    def gram(self, like: Tensor) -> Gram | None:
        """Return a fast diagonalisation of AᴴA, or None."""
        return Gram(like.real.new_ones(())) if self.unitary else None

    def gram_bound(self, like: Tensor) -> Gram | None:
        """Return a fast G ⪰ AᴴA that preconditions the solver where `gram` is None, or None."""
        return None

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor | None:
        """Return the eigenvalues of a G ⪰ AᴴA at `basis.frequencies`, or None."""
        return None

    def first_guess(self, y: Tensor) -> Tensor | None:
        """Return a linear estimate of x that is better than a multiple of Aᴴy, or None."""
        return None

    def whiten_noise(self, y: Tensor, sigma_known: bool) -> tuple[Tensor, "Operator"]:
        """Return Wy and WA, for a W that whitens noise whose structure this instrument implies."""
        return y, self

    def prepare(self, like: Tensor) -> "Operator":
        """Return the same map for one solve, with derived tensors computed once."""
        return self

    def squared_norm(self, like: Tensor) -> float | None:
        """Return a tight upper bound on ‖A‖² that needs no diagonalisation, or None."""
        return None

    def support(self, like: Tensor) -> Tensor | None:
        """Return a mask of the entries of y that are measurements, or None if all are."""
        if self.unitary:
            return None
        # A second probe rules out entries that are zero by chance.
        probes = (draw_batch_noise(like, seed) for seed in (0, 1))
        nonzero = self(next(probes)) != 0
        return None if nonzero.all() else nonzero | (self(next(probes)) != 0)

    def select_samples(self, indices: Tensor) -> "Operator | None":
        """Return the operator of the samples at `indices`, which may repeat, or None.

        With None, converged samples stay in the batch until all have converged.
        """
        return None if self.varies_by_sample else self

    def check_measurement(self, y: Tensor) -> None:
        """Raise an error if `y` cannot be an output of this operator."""
        check_image("y", y, type(self).__name__)

    def adapt_to_measurement(self, y: Tensor) -> "Operator":
        """Return the operator to solve with, if `y` determines a setting that the user omitted."""
        return self

    def __matmul__(self, inner: "Operator") -> "Operator":
        """`(A @ B)(x)` is `A(B(x))`."""
        return Composition(self, inner) if isinstance(inner, Operator) else NotImplemented

    if TYPE_CHECKING:

        def __call__(self, x: Tensor) -> Tensor: ...


class Identity(Operator):
    """y = x, for denoising or for a prior on the pixel values."""

    unitary = cheap = True

    def forward(self, x: Tensor) -> Tensor:
        return x

    def adjoint(self, y: Tensor) -> Tensor:
        return y

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor:
        return like.real.new_ones(())


class Composition(Operator):
    """`outer @ inner`: x ↦ outer(inner(x))."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        super().__init__()
        self.outer, self.inner = outer, inner
        self.has_bands = outer.has_bands or (outer.unitary and inner.has_bands)
        self.unitary = outer.unitary and inner.unitary
        self.cheap = outer.cheap and inner.cheap
        self.varies_by_sample = outer.varies_by_sample or inner.varies_by_sample
        self.has_fast_normal = outer.has_fast_normal

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(x))

    def adjoint(self, y: Tensor) -> Tensor:
        return self.inner.adjoint(self.outer.adjoint(y))

    def apply_normal(self, x: Tensor) -> Tensor:
        return self.inner.adjoint(self.outer.apply_normal(self.inner(x)))

    def whiten_noise(self, y: Tensor, sigma_known: bool) -> tuple[Tensor, Operator]:
        y, outer = self.outer.whiten_noise(y, sigma_known)
        return y, self if outer is self.outer else outer @ self.inner

    def prepare(self, like: Tensor) -> Operator:
        inner = self.inner.prepare(like)
        return self.outer.prepare(inner(like)) @ inner

    def gram_bound(self, like: Tensor) -> Gram | None:
        intermediate = self.inner(like)
        inner = self.inner.gram(like) or self.inner.gram_bound(like)
        outer = self.outer.gram(intermediate) or self.outer.gram_bound(intermediate)
        if not (inner and outer):
            return None
        if not self.outer.varies_by_sample:
            return inner._replace(eigenvalues=inner.eigenvalues * outer.eigenvalues.max())
        gain = broadcast_samples(outer.compute_sample_maxima(intermediate), inner.to_basis(like))
        return inner._replace(eigenvalues=inner.eigenvalues * gain)

    def first_guess(self, y: Tensor) -> Tensor | None:
        if isinstance(self.outer, Diagonal):
            return self.inner.first_guess(safe_divide(y, self.outer.factors))
        if self.outer.unitary:
            return self.inner.first_guess(self.outer.adjoint(y))
        if (intermediate := self.outer.first_guess(y)) is None:
            return None
        invert = self.inner.adjoint if self.inner.unitary else self.inner.first_guess
        return invert(intermediate)

    def gram(self, like: Tensor) -> Gram | None:
        if self.outer.unitary:
            return self.inner.gram(like)
        if self.inner.unitary and (gram := self.outer.gram(self.inner(like))):
            return gram if isinstance(self.inner, Identity) else gram.after(self.inner)
        return None

    def select_samples(self, indices: Tensor) -> Operator | None:
        outer, inner = self.outer.select_samples(indices), self.inner.select_samples(indices)
        return None if outer is None or inner is None else outer @ inner

    def check_measurement(self, y: Tensor) -> None:
        self.outer.check_measurement(y)
        self.inner.check_measurement(self.outer.adjoint(y))


class Scaled(Operator):
    """x ↦ scale·operator(x)."""

    def __init__(self, operator: Operator, scale: float) -> None:
        super().__init__()
        self.operator, self.scale = operator, scale
        self.varies_by_sample = operator.varies_by_sample

    def forward(self, x: Tensor) -> Tensor:
        return self.operator(self.scale * x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.scale * self.operator.adjoint(y)

    def gram(self, like: Tensor) -> Gram | None:
        gram = self.operator.gram(like)
        return gram and gram._replace(eigenvalues=self.scale**2 * gram.eigenvalues)

    def squared_norm(self, like: Tensor) -> float | None:
        bound = self.operator.squared_norm(like)
        return None if bound is None else self.scale**2 * bound

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor | None:
        power = self.operator.power_bound(basis, like)
        return None if power is None else self.scale**2 * power


class Diagonal(Operator):
    """Multiplies elementwise by non-negative `factors` of shape `(1 or B, ...)`."""

    cheap = True

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.factors, self.varies_by_sample = factors, len(factors) > 1

    def forward(self, x: Tensor) -> Tensor:
        return self.factors * x

    def adjoint(self, y: Tensor) -> Tensor:
        return self.factors * y

    def gram(self, like: Tensor) -> Gram:
        return Gram(self.factors.square())

    def select_samples(self, indices: Tensor) -> Operator:
        return Diagonal(self.factors.index_select(0, indices)) if self.varies_by_sample else self


class ChannelSelection(Operator):
    """Selects the channel ranges `spans` from an input with `channel_count` channels."""

    def __init__(self, spans: Sequence[slice], channel_count: int) -> None:
        super().__init__()
        self.spans = [span for span in spans if span.stop > span.start]
        self.channel_count = channel_count

    def forward(self, x: Tensor) -> Tensor:
        selected = [x[:, span] for span in self.spans]
        return torch.cat(selected, 1) if len(selected) > 1 else selected[0]

    def adjoint(self, y: Tensor) -> Tensor:
        x = allocate_buffer(y, (len(y), self.channel_count, *y.shape[2:])).zero_()
        sizes = [span.stop - span.start for span in self.spans]
        for span, selected in zip(self.spans, y.split(sizes, 1), strict=True):
            x[:, span] = selected
        return x


class Repeated(Operator):
    """Applies an operator that cannot be indexed to `copy_count` concatenated batches."""

    varies_by_sample = True

    def __init__(self, operator: Operator, copy_count: int) -> None:
        super().__init__()
        self.operator, self.copy_count = operator, copy_count
        self.has_bands, self.unitary = operator.has_bands, operator.unitary
        self.has_fast_normal = operator.has_fast_normal

    def forward(self, x: Tensor) -> Tensor:
        return self._map_copies(self.operator, x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._map_copies(self.operator.adjoint, y)

    def apply_normal(self, x: Tensor) -> Tensor:
        return self._map_copies(self.operator.apply_normal, x)

    def repeat_gram(self, gram: Gram | None, like: Tensor) -> Gram | None:
        """Extend the Gram matrix of one batch, shaped like `like`, to all copies."""
        if gram is None:
            return None
        eigenvalues = gram.eigenvalues
        if gram.has_sample_axis(like):
            eigenvalues = torch.cat([eigenvalues] * self.copy_count)
        return gram._replace(
            eigenvalues=eigenvalues,
            to_basis=partial(self._map_copies, gram.to_basis),
            from_basis=partial(self._map_copies, gram.from_basis),
        )

    def _map_copies(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return torch.cat([linear_map(batch) for batch in x.chunk(self.copy_count)])
