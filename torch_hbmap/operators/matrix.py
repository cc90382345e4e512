"""An operator defined by a dense matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.modules import ComplexTensorModule, register_tensor
from torch_hbmap.core.validation import check_image, check_shape, check_values
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram

# Above this rank, an SVD costs more than the iterations that it saves.
_MAX_SVD_RANK = 2048


class Matrix(Operator, ComplexTensorModule):
    """A dense matrix, applied to each channel flattened row by row. y is `(B, C, rows)`.

    Args:
        matrix: `(rows, pixels)`, real or complex. An `nn.Parameter` is trained with the model.
        shape: The spatial shape of x.
    """

    entries: Tensor

    def __init__(self, matrix: Tensor, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = check_shape(shape)
        check_values("matrix", matrix)
        if matrix.ndim != 2 or matrix.shape[1] != math.prod(self.shape):
            raise InputError(
                f"matrix has shape {tuple(matrix.shape)}, but an x of shape {self.shape} needs "
                f"(rows, {math.prod(self.shape)})."
            )
        self.is_complex = matrix.is_complex()
        if self.is_complex:
            self.register_complex_tensor("entries", matrix)
        else:
            register_tensor(self, "entries", matrix)

    @property
    def matrix(self) -> Tensor:
        """The matrix, in the dtype and on the device of this module."""
        return self.get_complex_tensor("entries") if self.is_complex else self.entries

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.shape)
        return _multiply_rows(x.flatten(2), self.matrix.T)

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        return _multiply_rows(y, self.matrix.conj()).view(*y.shape[:2], *self.shape)

    def gram(self, like: Tensor) -> Gram | None:
        # Singular vectors have no usable gradient where singular values repeat.
        if self.entries.requires_grad or min(self.matrix.shape) > _MAX_SVD_RANK:
            return None
        _, singular_values, basis = torch.linalg.svd(
            _cast_matrix(self.matrix, like), full_matrices=False
        )
        return Gram(
            singular_values.square(),
            lambda x: _multiply_rows(x.flatten(2), basis.T),
            lambda z: _multiply_rows(z, basis.conj()).unflatten(2, self.shape),
        )

    def check_measurement(self, y: Tensor) -> None:
        check_image("y", y, type(self).__name__, self.entries.shape[:1])


def _cast_matrix(matrix: Tensor, like: Tensor) -> Tensor:
    """Return `matrix` in the precision of `like`, and complex if either is."""
    return matrix.to(
        torch.promote_types(like.dtype, torch.complex64) if matrix.is_complex() else like.dtype
    )


def _multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    matrix = _cast_matrix(matrix, rows)
    return rows.to(matrix.dtype) @ matrix
