"""What is derived from the measurement operator for one call: its norms and diagonalisations."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.operators.algebra import ChannelSelection, Operator, Repeated
from torch_hbmap.operators.fourier import create_fourier_gram, find_fast_size
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.norm import compute_squared_norms
from torch_hbmap.operators.verification import detect_sample_dependence


@dataclass(frozen=True)
class Factorisation:
    """The operator A in the forms that solvers use. x includes the prior's auxiliary channels."""

    source: Operator  #: A as given, without the auxiliary channels
    operator: Operator  #: A, prepared for this call
    gram: Gram | None  #: AᴴA, if the data term has a closed-form prox
    bound: Gram | None  #: otherwise, an upper bound on AᴴA
    #: A Fourier or cosine basis with an upper bound on AᴴA, if step sizes vary by frequency.
    basis: Gram | None
    squared_norms: Tensor  #: ‖A‖²: `(B,)`, or `(1,)` if the samples share it
    varies_by_sample: bool
    quadratic: bool  #: whether the likelihood is
    auxiliary: int  #: the prior's number of auxiliary channels

    @classmethod
    def create(
        cls,
        source: Operator,
        like: Tensor,
        quadratic: bool,
        auxiliary: int,
        squared_norms: Tensor | None = None,
    ) -> Self:
        """Factorise `source` for images shaped like `like`."""
        gram = source.gram(like)
        with torch.no_grad():
            bound = None if gram else source.gram_bound(like)
        if gram and not quadratic:
            bound = gram._replace(eigenvalues=gram.eigenvalues.detach())
            gram = None
        if squared_norms is None:
            squared_norms = compute_squared_norms(source, like, gram or bound)
            if (largest := squared_norms.max()) == 0:
                raise InputError("operator maps every x to zero, so y does not constrain x.")
            squared_norms = squared_norms.where(squared_norms > 0, largest)

        operator, basis = source.prepare(like), gram or bound
        if auxiliary:
            image = ChannelSelection([slice(0, like.shape[1])], like.shape[1] + auxiliary)
            gram, bound, basis = gram and gram.after(image), bound and bound.after(image), None
            operator = operator @ image
        elif not (gram or (bound and bound.frequencies) or source.cheap):
            # If `source.cheap` is False, two extra FFTs per iteration are negligible.
            grid = [find_fast_size(size) for size in like.shape[2:]]
            basis = create_fourier_gram(like.real.new_empty(grid), like)
            basis = basis._replace(eigenvalues=broadcast_samples(squared_norms, like))
        varies = detect_sample_dependence(source, like)
        return cls(
            source, operator, gram, bound, basis, squared_norms, varies, quadratic, auxiliary
        )

    def select_samples(self, indices: Tensor, like: Tensor) -> Self | None:
        """Return the factorisation at `indices`, or None if the operator cannot be indexed.

        `like` holds the images of the selected samples.
        """
        if not self.varies_by_sample:
            return self
        source = self.source.select_samples(indices) if self.source.varies_by_sample else None
        if source is None:
            return None
        norms = self.squared_norms
        norms = norms.index_select(0, indices) if len(norms) > 1 else norms
        selected = self.create(source, like, self.quadratic, self.auxiliary, norms)
        return selected if self.basis else replace(selected, basis=None)

    def repeat_batch(self, copy_count: int, like: Tensor) -> Self:
        """Return the factorisation for `copy_count` concatenated batches shaped like `like`."""
        if not self.varies_by_sample:
            return self
        operator, norms = Repeated(self.operator, copy_count), self.squared_norms
        return replace(
            self,
            source=Repeated(self.source, copy_count),
            operator=operator,
            gram=operator.repeat_gram(self.gram, like),
            bound=operator.repeat_gram(self.bound, like),
            basis=operator.repeat_gram(self.basis, like),
            squared_norms=norms.repeat(copy_count) if len(norms) > 1 else norms,
        )

    def to_gram_basis(self, back_projection: Tensor) -> Tensor:
        """Express Aᴴy in the basis of `gram`, if there is one."""
        if self.gram is None:
            return back_projection
        return self.gram.to_basis(back_projection) * (self.gram.eigenvalues > 0)
