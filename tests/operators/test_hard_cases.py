"""Inputs that have broken stock torch or other libraries."""

import math
import threading
from contextlib import nullcontext

import lanefold
import pytest
import torch

from tests.support.marks import on_hardware
from tests.support.reference import assert_equal, assert_same_bits

NAN, INF = math.nan, math.inf


def floats(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def test_half_sum_keeps_float_partials(backend):
    x = torch.tensor([4.0, -4.0], dtype=torch.float16).repeat_interleave(35000)
    assert backend.run("sum", x) == 0


@pytest.mark.parametrize(
    ("op", "x", "options", "right"),
    [
        ("std", floats(*[0.1] * 7), {}, 0),
        ("var", floats(2**24 - 2, 2**24 - 1), {}, 0.5),
        ("var", floats(2**53 - 2, 2**53 - 1, dtype=torch.float64), {}, 0.5),
        ("var", floats(2e38, 2e38), {}, 0),
        ("var", floats(1.7e308, 1.7e308, dtype=torch.float64), {}, 0),
        ("std", floats(-3e19, 3e19), {"correction": 0}, 3e19),
        ("std", floats(-3e38, 3e38), {"correction": 0}, 3e38),
        ("std", floats(-3e-30, 3e-30), {"correction": 0}, 3e-30),
        ("std", floats(-1e300, 1e300, dtype=torch.float64), {"correction": 0}, 1e300),
        ("prod", floats(512, 512, 2**-10, dtype=torch.float16), {}, 256),
        ("prod", floats(2.0**-126, 2.0**-126, 2.0**127, 2.0**125), {}, 1),
        ("logsumexp", torch.zeros(70000, dtype=torch.float16), {}, 11.156),
        ("vector_norm", floats(-1e30), {}, 1e30),
        ("argmax", torch.tensor([2**40, 2**40 + 1]), {}, 1),
        ("argmax", floats(4, 9, 9, 1, 9), {}, 1),
        ("argmax", floats(2, NAN, 7, NAN), {}, 1),
        ("argmin", floats(2, NAN, 7, NAN), {}, 1),
        ("argmax", floats(*[-INF] * 100), {}, 0),
        ("max", floats(2, NAN, 7, NAN), {}, NAN),
    ],
)
def test_value(backend, op, x, options, right):
    result = backend.run(op, x, **options)
    assert_equal(result, torch.tensor(right, dtype=result.dtype))


def test_a_subnormal_factor_counts_unless_the_gpu_flushes_it(backend):
    result = backend.run("prod", floats(2.0**-149, 2.0**127, 2.0**22))
    assert result in ((0, 1) if backend.is_metal else (1,))


def test_variance_of_many_close_values(backend):
    x = (2**24 - torch.randint(1, 3, (backend.long,))).float()
    torch.testing.assert_close(backend.run("var", x), x.double().var().float(), rtol=1e-6, atol=0)


def test_mean_beside_a_leading_outlier(backend):
    x = torch.zeros(backend.long)
    x[0] = 1e6 + 1
    _, mean = backend.run("var_mean", x)
    torch.testing.assert_close(mean, x.double().mean().float(), rtol=5e-7, atol=0)


def test_logcumsumexp_of_minus_infinity(backend):
    result = backend.run("logcumsumexp", floats(-INF, -INF, 0, -INF, 0), 0)
    assert_equal(result, floats(-INF, -INF, 0, 0, math.log(2)))


def test_grouping_never_overflows_a_complex_product(backend):
    x = torch.tensor([2.0**-100, 2.0**100 * 1j, 2.0**100, 2.0**-100 * -1j]).repeat(
        backend.long // 4
    )
    assert_equal(backend.run("cumprod", x, 0), x.cdouble().cumprod(0).cfloat())
    assert backend.run("prod", x) == 1


def test_signs_of_zero(backend):
    zeros = floats(*[-0.0] * 1000)
    assert_same_bits(backend.run("cumsum", zeros, 0), zeros)
    assert_same_bits(backend.run("sum", zeros), zeros.sum())


def test_running_extremes_take_the_last_position(backend):
    assert backend.run("cummax", floats(2, NAN, 7, NAN), 0)[1].tolist() == [0, 1, 1, 3]
    assert backend.run("cummax", floats(4, 9, 9, 1, 9), 0)[1].tolist() == [0, 1, 2, 2, 4]
    positions = backend.run("cummin", torch.full([backend.long], INF), 0)[1]
    assert_equal(positions, torch.arange(backend.long))


def test_sixteen_bit_scans_do_not_stall(backend):
    assert backend.run("cumsum", torch.ones(3000, dtype=torch.float16), 0)[-1] == 3000
    ones = torch.ones(600, 2, dtype=torch.bfloat16)
    assert backend.run("cumsum", ones, 0)[-1].tolist() == [600, 600]


def test_int64_is_exact(backend):
    assert backend.run("cumsum", torch.tensor([2**53, 1, 1]), 0)[-1] == 2**53 + 2


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_empty_rows(backend):
    x = torch.empty(2, 0)
    assert backend.run("sum", x, 1).tolist() == [0, 0]
    assert backend.run("prod", x, 1).tolist() == [1, 1]
    assert backend.run("logsumexp", x, 1).tolist() == [-INF, -INF]
    assert backend.run("var", x, 1).isnan().all()
    with pytest.raises(IndexError, match="non-zero size"):
        backend.run("amax", x, 1)


def test_columns_of_ones(backend):
    assert backend.run("cumsum", torch.ones(3, 1, 1, 1, 2), 0).flatten().tolist() == [
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    assert backend.run("cumsum", torch.ones(1025, 3), 0)[-1].tolist() == [1025] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inner", [1, 3])
def test_grouping_alone_never_overflows(backend, dtype, inner):
    count = backend.long // 4 * 4
    twos = torch.full((count, inner), 2.0, dtype=dtype)
    twos[0] = 0
    assert not backend.run("cumprod", twos, 0).any()
    assert not backend.run("prod", twos, 0).any()

    # No running product leaves the range, but the product of the two middle factors would.
    big = 2.0 ** (1000 if dtype == torch.float64 else 120)
    swings = floats(1 / big, big, big, 1 / big, dtype=dtype).repeat(count // 4)
    swings = swings[:, None].repeat(1, inner)
    for x in (swings, swings[:-1].roll(1, 0).index_fill(0, torch.tensor(0), 1)):
        assert_equal(backend.run("cumprod", x, 0), x.double().cumprod(0).to(dtype))
    assert (backend.run("prod", swings, 0) == 1).all()


@on_hardware
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_exponents_of_a_long_product_do_not_wrap(backend, dtype):
    x = backend.put(torch.tensor([2.0**-126], dtype=dtype)).expand(2**25 + 2**20)
    assert lanefold.prod(x) == 0


@on_hardware
@pytest.mark.slow
def test_positions_past_2_to_the_32(backend):
    x = torch.zeros(2**32 + 8, dtype=torch.uint8, device=backend.device)
    x[-1] = 1
    assert lanefold.argmax(x) == 2**32 + 7
    assert lanefold.sum(x) == 1
    assert lanefold.amax(x.view(2, -1), 0)[-1] == 1
    x[0] = 1
    assert lanefold.cumsum(x, 0, out=x)[-3:].tolist() == [1, 1, 2]


@pytest.mark.slow
def test_offsets_past_2_to_the_32(backend):
    # Only the pages that are touched exist.
    x = torch.empty(2**32 + 2**20, dtype=torch.uint8, device=backend.device)
    x = x.as_strided((3, 48), (2**31 + 16, 1))
    values = torch.randint(0, 256, (3, 48), dtype=torch.uint8)
    x.copy_(values)
    for dim in (0, 1):
        assert_equal(lanefold.sum(x, dim), values.sum(dim))
        assert_equal(lanefold.cummax(x, dim), values.cummax(dim))
    assert_equal(lanefold.cumsum(x, 0, out=x), values.cumsum(0, dtype=torch.uint8))


def test_repeated_scans_beside_other_work(backend):
    # The emulator makes its own interference, with a new order for each launch.
    count, repeats = (backend.long, 20) if backend.emulated else (2**20, 1000)
    ones = torch.ones(count, dtype=torch.int32, device=backend.device)
    right = torch.arange(1, count + 1, device=backend.device)
    done = threading.Event()

    def interfere():
        with torch.cuda.stream(torch.cuda.Stream()) if backend.device == "cuda" else nullcontext():
            # Only one thread may use MPS.
            work = torch.randn(128, 128, device="cuda" if backend.device == "cuda" else "cpu")
            while not done.wait(0.001):
                (work @ work).sum().item()

    thread = threading.Thread(target=interfere)
    thread.start()
    try:
        assert all(torch.equal(lanefold.cumsum(ones, 0), right) for _ in range(repeats))
    finally:
        done.set()
        thread.join()
