"""The form that `Operator.prepare` returns for one solve."""

from torch import Tensor

from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram, LinearMap


class PreparedOperator(Operator):
    """A map and its adjoint that close over derived tensors and do not validate their input."""

    def __init__(self, forward: LinearMap, adjoint: LinearMap, bound: Gram | None = None) -> None:
        super().__init__()
        self.maps, self.bound = (forward, adjoint), bound

    def gram_bound(self, like: Tensor) -> Gram | None:
        return self.bound

    def forward(self, x: Tensor) -> Tensor:
        return self.maps[0](x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.maps[1](y)
