"""False declarations of a user-defined operator are refused, as A and as Ψ."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal
from torch_hbmap.core.errors import InputError

Y = draw_normal(2, 1, 8, 8)


class Shift(hb.Operator):
    def forward(self, x):
        return x.roll(3, -1)

    def adjoint(self, y):
        return y.roll(-3, -1)

    def gram(self, like):
        return hb.Gram(torch.ones_like(like[:1]))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"adjoint": Shift.forward}, "not its true adjoint"),
        ({"gram": lambda self, like: hb.Gram(2 * torch.ones_like(like[:1]))}, "does not describe"),
        ({"squared_norm": lambda self, like: 0.5}, "squared_norm is 0.5"),
    ],
)
def test_false_declaration_is_refused(members, message):
    operator = type("Faulty", (Shift,), members)()
    with pytest.raises(InputError, match=message):
        hb.reconstruct(Y, operator, 1.0, rule=0.1)
    with pytest.raises(InputError, match=message):
        hb.reconstruct(Y, hb.Identity(), 1.0, hb.L1(operator), 0.1)


def test_true_declaration_is_accepted():
    expected = hb.reconstruct(Y.roll(-3, -1), hb.Identity(), 1.0, rule=0.1).x
    assert compute_relative_error(hb.reconstruct(Y, Shift(), 1.0, rule=0.1).x, expected) < 2e-3
