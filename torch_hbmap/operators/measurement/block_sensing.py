"""Block compressive sensing."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.padding import crop_or_pad
from torch_hbmap.core.validation import check_image, check_shape, check_values
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.matrix import Matrix


class BlockSensing(Operator):
    """One matrix applied to each square block of an image: y is `(B, C, blocks, rows)`.

    Blocks, and the pixels within them, are taken row by row. The image is padded with zeros below
    and to the right.

    Args:
        matrix: `(rows, side²)`. An `nn.Parameter` is trained with the model.
        shape: The height and width of x.
    """

    def __init__(self, matrix: Tensor, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = check_shape(shape)
        check_values("matrix", matrix)
        self.side = math.isqrt(matrix.shape[-1])
        if matrix.ndim != 2 or self.side**2 != matrix.shape[1] or len(self.shape) != 2:
            raise InputError(
                f"matrix must be (rows, side²) and shape (height, width), but they are "
                f"{tuple(matrix.shape)} and {self.shape}. Check that matrix is not transposed."
            )
        self.block = Matrix(matrix, (self.side**2,))
        self.grid = [-(-size // self.side) for size in self.shape]

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.shape)
        return self.block(self._split_blocks(x).flatten(1, 3)).view(
            *x.shape[:2], math.prod(self.grid), -1
        )

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        return self._join_blocks(self.block.adjoint(y.flatten(1, 2)).unflatten(1, (-1, *self.grid)))

    def gram(self, like: Tensor) -> Gram | None:
        matrix = self.block.matrix
        if matrix.requires_grad:
            return None
        # Padding zeroes some matrix columns for the last row and the last column of blocks.
        spans = [
            (slice(0, size // self.side), slice(size // self.side, None)) for size in self.shape
        ]
        image_mask = self._split_blocks(torch.ones_like(like[:1, :1]))[0, 0]
        eigenvalues, bases = like.real.new_empty(*self.grid, min(matrix.shape)), []
        for region in itertools.product(*spans):
            if image_mask[region].numel():
                masked_matrix = matrix.to(like.dtype) * image_mask[region][0, 0]
                _, singular_values, basis = torch.linalg.svd(masked_matrix, full_matrices=False)
                eigenvalues[region] = singular_values.square()
                bases.append(((slice(None), slice(None), *region), basis))

        def apply_bases(z: Tensor, adjoint: bool) -> Tensor:
            result = z.new_empty(*z.shape[:-1], bases[0][1].shape[adjoint])
            for region, basis in bases:
                result[region] = z[region].contiguous() @ (basis.conj() if adjoint else basis.T)
            return result

        return Gram(
            eigenvalues,
            lambda x: apply_bases(self._split_blocks(x), adjoint=False),
            lambda z: self._join_blocks(apply_bases(z, adjoint=True)),
        )

    def check_measurement(self, y: Tensor) -> None:
        check_image("y", y, type(self).__name__, (math.prod(self.grid), len(self.block.matrix)))

    def _split_blocks(self, x: Tensor) -> Tensor:
        """Return the flattened blocks of `x`: `(B, C, *grid, side²)`."""
        padded = crop_or_pad(x, [count * self.side for count in self.grid])
        blocks = padded.reshape(*x.shape[:2], self.grid[0], self.side, self.grid[1], self.side)
        return blocks.transpose(3, 4).flatten(4)

    def _join_blocks(self, blocks: Tensor) -> Tensor:
        squares = blocks.unflatten(4, (self.side, self.side)).transpose(3, 4)
        return crop_or_pad(squares.flatten(4).flatten(2, 3), self.shape)
