"""Fast diagonalisations of AᴴA, and of upper bounds on it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


class _HasAdjoint(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def adjoint(self, y: Tensor) -> Tensor: ...


def identity_map(x: Tensor) -> Tensor:
    """Return `x`."""
    return x


class Gram(NamedTuple):
    """AᴴA = Uᴴ·diag(eigenvalues)·U, for a fast U with orthonormal rows.

    U may omit eigenvectors whose eigenvalue is zero. `eigenvalues` broadcasts against U(x).
    """

    eigenvalues: Tensor
    to_basis: LinearMap = identity_map
    from_basis: LinearMap = identity_map
    #: If U is a complete Fourier or cosine basis, its cycles per sample along each axis.
    frequencies: tuple[Tensor, ...] = ()
    period: tuple[int, ...] = ()  #: the FFT grid of a Fourier basis, which may zero-pad x

    def filter(self, x: Tensor, gains: Tensor) -> Tensor:
        """Apply Uᴴ·diag(gains)·U to `x`."""
        return self.from_basis(gains * self.to_basis(x))

    def has_sample_axis(self, like: Tensor) -> bool:
        """Return whether `eigenvalues` has a separate row for each sample of the batch `like`."""
        return self.eigenvalues.ndim == self.to_basis(like).ndim and len(self.eigenvalues) > 1

    def compute_sample_maxima(self, like: Tensor) -> Tensor:
        """Return the largest eigenvalue of each sample: `(B,)`, or `(1,)` if they share it."""
        row_count = len(like) if self.has_sample_axis(like) else 1
        return self.eigenvalues.reshape(row_count, -1).amax(1)

    def after(self, inner: _HasAdjoint) -> "Gram":
        """Return the Gram matrix of A·inner, for an operator `inner` with orthonormal rows."""
        return Gram(
            self.eigenvalues,
            lambda x: self.to_basis(inner(x)),
            lambda z: inner.adjoint(self.from_basis(z)),
        )
