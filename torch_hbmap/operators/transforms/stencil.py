"""The base class of transforms made of short fixed filters."""

from abc import abstractmethod

from torch import Tensor

from torch_hbmap.core.validation import check_image
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_linear


class Stencil(Operator):
    """Short fixed filters, one for each band, computed in place and differentiated by adjoint."""

    has_bands = True

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__)
        return apply_linear(self._analyse, self._synthesise, x)

    def adjoint(self, y: Tensor) -> Tensor:
        return apply_linear(self._synthesise, self._analyse, y)

    @abstractmethod
    def _analyse(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _synthesise(self, bands: Tensor) -> Tensor: ...
