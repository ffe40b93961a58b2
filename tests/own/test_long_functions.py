"""A long function compiles in seconds, and one past the limits is refused."""

import lanefold
import pytest
import torch
from torch.fx.proxy import TraceError

from tests.emulator import emulate
from tests.support import nvrtc
from tests.support.marks import needs_emulator, needs_nvrtc
from tests.support.monoids import assert_same


def sines(x, count):
    for _ in range(count):
        x = x.sin()
    return x


def polynomial(x, coefficients):
    y = x
    for coefficient in coefficients:
        y = y * x + coefficient
    return y


def long_function():
    coefficients = torch.rand(300).tolist()
    return lambda x: polynomial(sines(x, 60) * 4.5, coefficients)


@pytest.mark.slow
def test_values_follow_the_captured_numbers(backend):
    x = torch.rand(3, 70)
    for function in (long_function(), long_function()):
        found = lanefold.map_reduce(function, "sum", backend.put(x), dim=1)
        assert_same(found, function(x.double()).sum(1).float(), rtol=1e-4, atol=0)


@needs_nvrtc
@needs_emulator
@pytest.mark.slow
def test_a_kernel_has_one_copy_of_it():
    with emulate("cuda", executes=False, shrunk=False) as gpu:
        lanefold.map_reduce(long_function(), "sum", torch.empty(1000, 4099), dim=1)
    assert len(nvrtc.build(gpu.launches[0].source, 90)) < 200_000


@pytest.mark.parametrize(
    ("cause", "function"),
    [
        ("2001 operations, but may have 2000", lambda x: sines(x, 2001)),
        ("321 captured numbers, but may use 320", lambda x: polynomial(x, [*range(1000, 1321)])),
    ],
)
def test_limits(cause, function):
    with pytest.raises(TraceError, match=cause):
        lanefold.map_reduce(function, "sum", torch.ones(3))
