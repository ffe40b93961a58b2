"""A cumsum of non-negative values never steps down, and a zero never moves it."""

import pytest
import torch

from tests.support.inputs import FLOATS


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("inner", [1, 2, 3, 32])
def test_never_steps_down(backend, dtype, inner):
    shape = (8 * backend.long // inner, inner)
    # Steps of all sizes around the last place of the total are what rounding can reorder.
    x = (
        torch.rand(shape, dtype=torch.float64)
        * torch.logspace(0, -16, 17)[torch.randint(17, shape)]
    )
    x = (x * (torch.rand(shape) < 0.7)).to(dtype)
    steps = backend.run("cumsum", x, 0).double().diff(dim=0)
    assert (steps >= 0).all()
    assert (steps[x[1:] == 0] == 0).all()


def test_half_units_in_the_last_place(backend):
    for lead in range(40):
        x = torch.tensor([0] * lead + [1, 2**-24, 2**-24, 0] + [0] * (40 - lead))
        steps = backend.run("cumsum", x, 0).diff()
        assert (steps >= 0).all()
        assert (steps[x[1:] == 0] == 0).all()
