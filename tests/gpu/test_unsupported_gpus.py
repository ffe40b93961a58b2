"""A GPU that the kernels cannot run on breaks no program."""

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator
from tests.support.reference import assert_equal

pytestmark = [needs_emulator, pytest.mark.slow]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"architecture": 61}, "it is sm_61"), ({"has_driver": False}, "CUDA error 100")],
)
def test_the_swap_in_hands_back_and_our_own_calls_say_why(settings, cause):
    x, out = torch.arange(5.0), torch.empty(0)
    with emulate("cuda", **settings) as gpu:
        with lanefold.enabled(), pytest.warns(UserWarning, match=cause) as warned:
            results = [x.sum(), x.clone().cumsum_(0), x.sum()]
        for call in (
            lambda: lanefold.cumsum(x, 0, out=out),
            lambda: lanefold.sum(x, 0, offsets=torch.tensor([0, 5])),
            lambda: lanefold.scan(torch.add, x, 0, identity=0),
        ):
            with pytest.raises(RuntimeError, match=f"this GPU is not supported: {cause}"):
                call()
    assert len(warned) == 1
    assert not gpu.launches
    assert out.shape == (0,)
    assert_equal(results, [x.sum(), x.cumsum(0), x.sum()])
    assert lanefold.stats()["sum"] == lanefold.OpStats(0, {"unsupported GPU": 2})


@pytest.mark.skipif(torch.cuda.is_available(), reason="the runtime starts here")
def test_an_error_of_torchs_own_is_such_a_cause():
    # This starts the real runtime, which lacks a driver here, or torch's CUDA hooks as under ROCm.
    with pytest.raises(RuntimeError, match="this GPU is not supported"):
        torch.ops.lanefold._tune("threads", 256)
