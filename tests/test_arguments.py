"""`out=`, aliasing, and what bad input raises."""

import lanefold
import pytest
import torch

from tests.inputs import OPS, stock
from tests.marks import on_cpu
from tests.reference import as_tuple, assert_equal, assert_same_bits

WITH_OUT = [op for op in OPS if not op.endswith("_mean")]


def out_argument(tensors):
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


@pytest.mark.parametrize("op", WITH_OUT)
@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.either_emulator
def test_out_is_resized_or_written_through_its_strides(backend, op, dim):
    x = backend.put(torch.randn(12, 5, 32))
    expected = as_tuple(getattr(lanefold, op)(x, dim=dim))

    outs = [result.new_empty(0) for result in expected]
    returned = getattr(lanefold, op)(x, dim=dim, out=out_argument(outs))
    assert all(a is b for a, b in zip(as_tuple(returned), outs, strict=True))
    assert_same_bits(outs, expected)

    wide = [result.new_full((*result.shape, 3), 7) for result in expected]
    getattr(lanefold, op)(x, dim=dim, out=out_argument([w[..., 1] for w in wide]))
    assert_same_bits([w[..., 1] for w in wide], expected)
    assert all((w[..., ::2] == w.new_full((), 7)).all() for w in wide)


def test_scan_in_place(backend):
    x = backend.put(torch.randn(2, backend.long + 1))
    expected, version = lanefold.cumsum(x, 1), x._version
    assert lanefold.cumsum(x, 1, out=x) is x
    assert_same_bits(x, expected)
    assert x._version > version


def test_out_sets_the_dtype(backend):
    out = backend.put(torch.zeros(3, dtype=torch.int64))
    lanefold.cumsum(backend.put(torch.tensor([5, 6], dtype=torch.int32)), 0, out=out[1:])
    assert out.tolist() == [0, 5, 11]
    x = backend.put(torch.tensor([1.9, 2.9]))
    assert lanefold.sum(x, 0, out=out[0]) == 3


def test_out_that_overlaps_the_input(backend):
    values = torch.randint(9, (40, 40)).float()
    x = backend.put(values.clone())
    assert_equal(lanefold.sum(x, 1, out=x[-1]), values.sum(1))
    x = backend.put(values.clone())
    lanefold.cumsum(x[:-1, ::2], 0, out=x[1:, ::2])
    assert_equal(x[1:, ::2], values[:-1, ::2].cumsum(0))


def test_a_lazy_copy_keeps_its_values(backend):
    x = backend.put(torch.ones(5))
    copy = x._lazy_clone()
    lanefold.cumsum(x, 0, out=x)
    assert (x.tolist(), copy.tolist()) == ([1, 2, 3, 4, 5], [1] * 5)


BAD_CALLS = {
    "dim too large": lambda t, new: t.cumsum(new(2, 3), 2),
    "dim too small": lambda t, new: t.sum(new(2, 3), (0, -3)),
    "dim of a scalar": lambda t, new: t.cummax(new(), 1),
    "repeated dim": lambda t, new: t.sum(new(2, 3), (1, -1)),
    "repeated dim of var": lambda t, new: t.var(new(2, 3), (0, 0)),
    "empty max": lambda t, new: t.max(new(2, 0)),
    "empty max over a dim": lambda t, new: t.max(new(2, 0), 1),
    "empty amin": lambda t, new: t.amin(new(0)),
    "empty amax of an empty batch": lambda t, new: t.amax(new(0, 0), 1),
    "empty argmax": lambda t, new: t.argmax(new(0)),
    "empty argmin over a dim": lambda t, new: t.argmin(new(0, 2), 0),
    "integer mean": lambda t, new: t.mean(new(3).int()),
    "mean into integers": lambda t, new: t.mean(new(3), dtype=torch.int64),
    "integer std": lambda t, new: t.std(new(3).long()),
    "argmax of bool": lambda t, new: t.argmax(new(3).bool()),
    "cumsum into bool": lambda t, new: t.cumsum(new(3), 0, dtype=torch.bool),
    "integer logcumsumexp": lambda t, new: t.logcumsumexp(new(3).int(), 0),
    "empty aminmax": lambda t, new: t.aminmax(new(0)),
    "any into floats": lambda t, new: t.any(new(3), 0, out=new()),
    "complex amax": lambda t, new: t.amax(new(3).cfloat()),
    "out of another dtype": lambda t, new: t.sum(new(3), 0, dtype=torch.half, out=new()),
    "float indices": lambda t, new: t.argmax(new(3), 0, out=new()),
    "var into integers": lambda t, new: t.var(new(3), 0, out=new().long()),
    "out overlaps itself": lambda t, new: t.cumsum(new(3), 0, out=new(1).expand(3)),
    "dim of a wrong type": lambda t, new: t.cumsum(new(3), 0.5),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_raises_what_stock_raises_and_writes_nothing(backend, name):
    made = []

    def new(*shape):
        made.append(torch.full(shape, 3.0, device=backend.device))
        return made[-1]

    with pytest.raises((RuntimeError, IndexError, TypeError)) as raised:
        BAD_CALLS[name](torch, new)
    with pytest.raises(raised.type):
        BAD_CALLS[name](lanefold, new)
    with lanefold.enabled(), pytest.raises(raised.type) as swapped:
        BAD_CALLS[name](torch, new)
    assert str(swapped.value) == str(raised.value)
    assert all((tensor == 3).all() for tensor in made)


def test_a_cumsum_refuses_an_out_that_overlaps_its_input(backend):
    """So does stock on the CPU. On CUDA it does not look."""
    x = torch.ones(4, device=backend.device)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        lanefold.cumsum(x[1:], 0, out=x[:-1])
    assert (x == 1).all()


@pytest.mark.parametrize("op", WITH_OUT)
def test_no_operator_writes_an_out_that_overlaps_itself(backend, op):
    x = backend.put(torch.randn(4, 3))
    cells = [result.new_zeros(1) for result in as_tuple(stock(op)(x, dim=0))]
    outs = [
        cell.expand(getattr(torch, "cumsum" if "cum" in op else "sum")(x, 0).shape)
        for cell in cells
    ]
    with pytest.raises(RuntimeError, match="more than one element"):
        getattr(lanefold, op)(x, dim=0, out=out_argument(outs))
    assert not any(cells)


@on_cpu
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lanefold.sum(x.to(torch.uint16)), NotImplementedError, "dtype UInt16"),
        (lambda x: lanefold.sum(x.view([1] * 64 + [3])), RuntimeError, "up to 64 dims"),
        (lambda x: lanefold.vector_norm(x[:0], -1), RuntimeError, "norm of no elements"),
        (lambda x: lanefold.aminmax(x, out=(x[0], x[0])), ValueError, "must not overlap"),
        (lambda x: lanefold.vector_norm(x, dtype=torch.half), RuntimeError, "narrowed"),
        (lambda x: lanefold.max(x, x), TypeError, "torch.maximum"),
        (lambda x: lanefold.cummax(x, 0, out=x), TypeError, "two tensors"),
        (lambda x: lanefold.var(x, 0, True, correction=0), TypeError, "not both"),
    ],
)
def test_errors_name_their_cause(backend, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))
