"""Small models that cover every operator, prior, likelihood and solver."""

import torch

import torch_hbmap as hb
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    MEASUREMENTS,
    PRIORS,
    create_phantom,
    simulate_measurement,
)


def create_case(operator="identity", prior="tv", **settings):
    """Return a model, its operator and y."""
    A, truth = (
        FIXED_SHAPE_CASES[operator]()
        if operator in FIXED_SHAPE_CASES
        else (None, create_phantom(12, 12))
    )
    A = A or MEASUREMENTS[operator]((12, 12))
    settings = {"rule": hb.HierarchicalLambda(), "tol": 1e-2} | settings
    y = simulate_measurement(truth, A, 5)
    y = y.abs() if "likelihood" in settings else y
    return hb.Reconstructor(PRIORS[prior](), **settings), A, y


CASES = {
    **{name: {"operator": name} for name in (*MEASUREMENTS, *FIXED_SHAPE_CASES)},
    **{name: {"operator": "blur", "prior": name} for name in PRIORS},
    "poisson": {"operator": "blur", "likelihood": hb.Poisson(2.0, 1.0), "nonnegative": True},
    "weights": {"likelihood": hb.Gaussian(torch.linspace(0, 2, 12))},
    "forward-backward-gradient": {"operator": "blur", "solver": hb.GeneralizedForwardBackward()},
    "forward-backward": {"operator": "sensing", "solver": hb.GeneralizedForwardBackward()},
}
