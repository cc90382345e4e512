"""What a solver, a rule or the sampler requires of a model. It is checked once, before solving."""

from enum import Flag, auto

from torch_hbmap.core.errors import InputError
from torch_hbmap.likelihoods import Likelihood
from torch_hbmap.priors import Prior, SmoothPrior


class Requirement(Flag):
    """A property of the prior, the likelihood or the constraint."""

    NONE = 0
    CONVEX = auto()
    HOMOGENEOUS = auto()  #: the prior has a positive `degree`
    QUADRATIC = auto()  #: the likelihood is Gaussian
    UNCONSTRAINED = auto()
    NO_AUXILIARY = auto()  #: the prior has no auxiliary channels
    SMOOTH = auto()  #: the prior is a `SmoothPrior`


def check_requirements(
    component: str,
    requirements: Requirement,
    prior: Prior,
    likelihood: Likelihood,
    nonnegative: bool,
    hint: str = "",
) -> None:
    """Raise an error that names `component` and the first of its `requirements` that is unmet."""
    degree, name = prior.degree, type(prior).__name__
    violations = {
        Requirement.HOMOGENEOUS: (
            degree is None or not degree > 0,
            f"a homogeneous prior, but prior.degree is {degree} for {name}. "
            f"Pass a fixed λ and sigma",
        ),
        Requirement.CONVEX: (
            not prior.convex,
            f"a convex prior, but prior.convex is False for {name}",
        ),
        Requirement.SMOOTH: (
            not isinstance(prior, SmoothPrior),
            f"a SmoothPrior, but prior is {name}",
        ),
        Requirement.QUADRATIC: (
            not likelihood.quadratic,
            f"Gaussian noise, but likelihood is {type(likelihood).__name__}",
        ),
        Requirement.UNCONSTRAINED: (nonnegative, "no constraint, but nonnegative is True"),
        Requirement.NO_AUXILIARY: (
            prior.auxiliary > 0,
            f"a prior without auxiliary channels, but it has {prior.auxiliary}, as TGV does",
        ),
    }
    for requirement, (violated, description) in violations.items():
        if violated and requirement in requirements:
            raise InputError(f"{component} requires {description}. {hint}".rstrip())
