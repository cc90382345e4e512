"""The parts of ½‖y − Ax‖² + w·h(x) that the peers' solvers receive from this package."""

from collections.abc import Callable

import torch
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.tensors import broadcast_samples, compute_norm
from torch_hbmap.operators.gram import identity_map
from torch_hbmap.operators.norm import compute_squared_norm


class PeerProblem:
    """The prepared operator and prior, their squared norms, a start and the data term's prox.

    A solver's x, like `start`, ends with the prior's auxiliary channels.
    """

    def __init__(self, y: Tensor, operator: hb.Operator, prior: hb.Prior) -> None:
        self.back_projection = back_projection = operator.adjoint(y)
        support = operator.support(back_projection)
        self.y = y if support is None else y.where(support, 0)
        self.operator, self.prior = (
            operator.prepare(back_projection),
            prior.prepare(back_projection),
        )
        self.is_denoising, self.gram = operator.unitary, operator.gram(back_projection)
        gram_bound = self.gram or operator.gram_bound(back_projection)
        self.operator_squared_norm = float(
            compute_squared_norm(operator, back_projection, gram_bound)
        )
        if (start := operator.first_guess(self.y)) is None:  # the least-squares multiple of Aᴴy
            gain = compute_norm(back_projection) / compute_norm(operator(back_projection))
            start = back_projection * broadcast_samples(gain.square(), back_projection)
        self.start = append_zero_channels(start, self.prior.auxiliary)
        self.transform_squared_norm = float(compute_squared_norm(self.prior.transform, self.start))

    def get_image(self, x: Tensor) -> Tensor:
        return x[:, : self.back_projection.shape[1]]

    def estimate_prior_step(self) -> float:
        """Return the step on h that changes `start` by about the magnitude of its coefficients."""
        coefficients = self.prior.transform(self.start)
        steps = compute_norm(coefficients).square() / self.prior.penalty(coefficients)
        return steps.median().item() / (self.prior.degree * self.transform_squared_norm)

    def create_data_prox(self, step: float) -> Callable[[Tensor], Tensor]:
        """Return the in-place prox of step·½‖y − Ax‖², or the identity if it has no closed form."""
        if (gram := self.gram) is None:
            return identity_map
        divisor = 1 / step + gram.eigenvalues
        offset = gram.to_basis(self.back_projection) / divisor
        slope = (gram.eigenvalues / divisor).to(offset.dtype)
        retained = 1 - slope

        def apply_prox(x: Tensor) -> Tensor:
            image = self.get_image(x)
            if gram.to_basis is identity_map:
                torch.addcmul(offset, retained, image, out=image)
            else:
                image += gram.from_basis(
                    torch.addcmul(offset, slope, gram.to_basis(image), value=-1)
                )
            return x

        return apply_prox
