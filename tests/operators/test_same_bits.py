"""A result does not depend on the run, the threads, the schedule, the address or the batch."""

import pytest
import torch

from tests.support.inputs import FLOATS, LAYOUTS, SEVERAL_DIMS, draw, lay_out
from tests.support.marks import on_cpu, on_emulators
from tests.support.reference import as_tuple, assert_same_bits

ROUNDING = ["cumsum", "cumprod", "sum", "prod", "var_mean", "logcumsumexp", "logsumexp"]


def line_shapes(long):
    """Each is the shape of one batch entry, and the dims that are folded in it."""
    return [
        ((2,), 0),
        ((8,), 0),
        ((49,), 0),
        ((256,), 0),
        ((long + 1,), 0),
        ((long // 16 * 16,), 0),
        ((5, 3), 0),
        ((long // 2, 2), 0),
        ((long // 4, 4), 0),
        ((40, 2), 0),
        ((long // 40, 96), 0),
        ((long // 100, 3, 20), (0, 2)),
        ((4, 2, 3), (0, 2)),
    ]


@pytest.mark.parametrize("op", ROUNDING)
@pytest.mark.parametrize("number", range(len(line_shapes(0))))
@pytest.mark.either_emulator
def test_alone_as_in_any_batch_and_at_any_address(backend, op, number):
    shape, dim = line_shapes(backend.long)[number]
    if "cum" in op:
        dim = 0
    batch_dim = dim + 1 if isinstance(dim, int) else [d + 1 for d in dim]
    size = 3 if shape[0] > 1000 or backend.emulated else 700
    batch = draw(op, (size, *shape), backend.widest if number % 3 == 2 else torch.float32)
    together = as_tuple(backend.run(op, batch, batch_dim))
    for index in (0, size - 1):
        expected = [result[index] for result in together]
        assert_same_bits(backend.run(op, batch[index].clone(), dim), expected)
    moved = torch.cat([batch.new_zeros(1), batch.flatten()])[1:].view_as(batch)
    assert_same_bits(backend.run(op, moved, batch_dim), together)


@on_cpu
@pytest.mark.parametrize("op", [*ROUNDING, "amax"])
@pytest.mark.parametrize("layout", [*LAYOUTS, *SEVERAL_DIMS])
def test_with_any_number_of_threads(backend, op, layout):
    x, dim = lay_out(layout, op, FLOATS[2 + len(layout) % 2], backend.long)
    if "cum" in op and not isinstance(dim, int):
        dim = 0
    torch.set_num_threads(1)
    expected = backend.run(op, x, dim)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        assert_same_bits(backend.run(op, x, dim), expected)


@on_cpu
@pytest.mark.parametrize("length", [4, 8, 29, 300])
@pytest.mark.parametrize("extreme", [1e300, 1e-310, 2.0**65, torch.inf])
def test_a_product_does_not_depend_on_the_range_of_its_neighbours(backend, length, extreme):
    x = torch.randn(length, 40, dtype=torch.float64)
    x[1, 4], x[2, 6], x[:4, 8] = 0, 2.0**-64, 2.0**63
    mixed = x.clone()
    mixed[:, 1::2] = extreme
    assert_same_bits(backend.run("prod", mixed, 0)[::2], backend.run("prod", x, 0)[::2])


@on_cpu
@pytest.mark.parametrize("length", [2, 7, 20, 513, 4096])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumprod_of_float64_rows_has_the_bits_of_a_serial_loop(backend, length, reverse):
    x = draw("cumprod", (7, length), torch.float64)
    expected = x.flip(1).cumprod(1).flip(1) if reverse else x.cumprod(1)
    assert_same_bits(backend.run("cumprod", x, 1, reverse=reverse), expected)


def test_sum_of_69990_values(backend):
    x = torch.randn(4, 69990)
    together = backend.run("sum", x, 1)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert_same_bits(backend.run("sum", x[1]), together[1])


@on_emulators
@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummax", "logcumsumexp"])
@pytest.mark.parametrize("shape", [(16, 5000), (16, 2600, 2), (1, 700, 128)])
def test_under_every_schedule(backend, op, shape):
    x = draw(op, shape, torch.float32)
    results = {}
    for settings in [
        {"multiprocessors": 1},
        {"forward_progress": False},
        {"resident_blocks": 1},
        {"resident_blocks": 40},
    ]:
        with backend.context(**settings) as gpu:
            result = backend.run(op, x, 1)
        assert int(gpu.launches[-1].constant("Levels")) >= 3
        assert_same_bits(result, results.setdefault("first", result))
        results[gpu.launches[-1].constant("Schedule")] = result
    assert set(results) == {
        "first",
        "kStream",
        "kRescan",
        *["kSinglePass"] * (not backend.is_metal),
    }
