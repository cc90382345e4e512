import os
from pathlib import Path

import pytest

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, OPERATORS, PRIORS, SOLVERS


@pytest.fixture(params=OPERATORS)
def make_operator(request):
    return OPERATORS[request.param]


@pytest.fixture(params=MEASUREMENTS)
def make_measurement(request):
    return MEASUREMENTS[request.param]


@pytest.fixture(params=PRIORS)
def prior(request):
    return PRIORS[request.param]()


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]()


@pytest.fixture(scope="session")
def photo():
    """A 64×64 photograph in 0-255."""
    return hb.io.read("skimage:camera")[None, :, 64:320:4, 128:384:4].contiguous()


@pytest.fixture(scope="session")
def data():
    if "HBMAP_DATA" not in os.environ:
        pytest.skip("HBMAP_DATA is not set")
    return Path(os.environ["HBMAP_DATA"])
