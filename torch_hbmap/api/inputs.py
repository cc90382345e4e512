"""Validation of the arguments of the entry points."""

from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.results import Result
from torch_hbmap.core.validation import check_values
from torch_hbmap.operators import Operator
from torch_hbmap.priors import Prior, SmoothPrior
from torch_hbmap.problem import Problem
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.solvers import Solver

#: A 3-D y with more channels than this may be an image without its batch axis.
MAX_SIGNAL_CHANNELS = 4


def check_instance(name: str, value: object, expected_type: type, example: str) -> None:
    """Require an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise InputTypeError(
            f"{name} must be an instance of {expected_type.__name__}, not {actual}. Try {example}."
        )


def check_prior(prior: Prior) -> None:
    """Require that the declared degree and convexity of `prior` are consistent."""
    if prior.convex and prior.degree is not None and not prior.degree >= 1:
        raise InputError(
            f"{type(prior).__name__}.degree is {prior.degree}, but a convex prior has a degree of "
            f"at least 1. For a non-convex prior, set convex = False and define majorise."
        )


def check_smooth_solver(solver: Solver, prior: SmoothPrior) -> None:
    """Require a solver that uses the gradient of `prior`, which has no prox."""
    if Requirement.SMOOTH not in solver.requirements:
        raise InputError(
            f"{type(solver).__name__} requires a prox, but {type(prior).__name__} has only a "
            f"gradient. Use solver=QuasiNewton(), which is its default."
        )


def check_batch_axis(y: Tensor, operator: Operator) -> None:
    """Refuse a y that `operator` accepts both as 1-D signals and as one image `(C, H, W)`."""
    if y.ndim != 3 or y.shape[1] <= MAX_SIGNAL_CHANNELS or operator.adjoint(y).ndim != 3:
        return
    try:
        operator.check_measurement(y[None])
        operator.adjoint(y[None])
    except (ValueError, RuntimeError):  # the operator takes 1-D signals only
        return
    raise InputError(
        f"y.shape is {tuple(y.shape)}, which may lack the batch axis of (batch, channels, height, "
        f"width). For one image, pass y[None]; for a batch of grey images, y[:, None]; for 1-D "
        f"signals with {y.shape[1]} channels, y[:, :, None]."
    )


def convert_x0(x0: Tensor | None, problem: Problem) -> Tensor | None:
    """Validate `x0`, and return it with the dtype and the auxiliary channels of the solver's x."""
    if x0 is None:
        return None
    check_values("x0", x0)
    like = problem.get_image(problem.start)
    if x0.shape != like.shape or (x0.is_complex() and not like.is_complex()):
        raise InputError(
            f"x0 has shape {tuple(x0.shape)} and dtype {x0.dtype}, but x has {tuple(like.shape)} "
            f"and {like.dtype}."
        )
    return append_zero_channels(x0.to(like), problem.prior.auxiliary)


def check_level(level: float) -> None:
    """Require a probability strictly between 0 and 1."""
    if not 0 < level < 1:
        raise InputError(f"level must be a probability between 0 and 1, but is {level}.")


def check_white_noise(result: Result) -> None:
    """Require that `result` defines a posterior under white Gaussian noise."""
    noise = result.noise
    if not noise.identified.all():
        raise InputError("sigma cannot be identified from these measurements. Pass sigma.")
    if not (noise.is_white & (noise.outlier_count == 0)).all():
        raise InputError(
            "The noise is not white or has outliers, so no one sigma describes it. Pass sigma to "
            "treat it as white."
        )
    if not ((result.sigma > 0) & (result.lam > 0)).all():
        raise InputError(
            f"A posterior needs sigma and λ above 0, but their minima are "
            f"{result.sigma.min().item():g} and {result.lam.min().item():g}."
        )
