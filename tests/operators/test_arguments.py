"""`out=`, aliasing, and what bad input raises."""

from functools import partial

import lanefold
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tests.support.inputs import DIFFERENTIABLE, OPS, SCANS, TAKE_DTYPE, stock
from tests.support.marks import on_cpu
from tests.support.reference import as_tuple, assert_equal, assert_same_bits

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


def shrunk(x, keep):
    """A copy of `x` whose storage has lost all its bytes, or only the last."""
    x = x.clone()
    x.untyped_storage().resize_(x.nbytes - 1 if keep else 0)
    return x


@pytest.mark.parametrize("keep", [False, True])
def test_a_tensor_that_reaches_past_its_storage_is_an_error(backend, keep):
    x = backend.put(torch.ones(3, 4))
    gone, mask, offsets = shrunk(x, keep), x > 0, backend.put(torch.tensor([0, 4]))
    calls = [partial(getattr(lanefold, op), gone, dim=1) for op in OPS]
    calls += [partial(stock(op), gone, dim=1) for op in OPS]
    calls += [
        lambda: lanefold.cumsum(x, 1, out=gone),
        lambda: torch.cummax(x, 1, out=(x.clone(), shrunk(x.long(), keep))),
        lambda: lanefold.sum(shrunk(x.t(), keep), 1),
        lambda: lanefold.linear_recurrence(gone, x, 1),
        lambda: lanefold.linear_recurrence(shrunk(x[0, 0], keep), x, 1),
        lambda: lanefold.cumsum(x, 0, initial=shrunk(x[0], keep)),
        lambda: lanefold.cumsum(x, 1, reset=shrunk(mask, keep)),
        lambda: lanefold.sum(x, 1, where=shrunk(mask, keep)),
        lambda: lanefold.sum(x, 1, offsets=shrunk(offsets, keep)),
        lambda: lanefold.map_reduce(torch.mul, "sum", x, gone),
        lambda: lanefold.scan(torch.add, gone, 1, identity=0),
        lambda: lanefold.reduce(torch.add, x, 0, identity=0, initial=shrunk(x[0], keep)),
    ]
    for call in calls:
        with lanefold.enabled(), pytest.raises(RuntimeError, match="bytes of storage"):
            call()
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        lanefold.cumsum(x, 1, return_state=True, out=gone)


@on_cpu
@pytest.mark.parametrize("op", OPS)
def test_takes_numpys_names_and_numbers(backend, op):
    x = torch.randn(3, 4)
    ours = getattr(lanefold, op)
    right = ours(x, dim=1)
    for name in ("input", "x", "a", "x1"):
        assert_same_bits(ours(**{name: x}, axis=1), right)
    for dim in (np.int64(1), np.uint8(1), torch.tensor(-1), torch.tensor(1, dtype=torch.int16)):
        assert_same_bits(ours(x, dim=dim), right)
        assert_same_bits(ours(x, axis=dim), right)
    if op not in SCANS:
        assert_same_bits(ours(x, axis=1, keepdims=True), ours(x, dim=1, keepdim=True))
        assert_same_bits(ours(x, dim=(np.int32(0), torch.tensor(1))), ours(x, dim=(0, 1)))
    if op not in ("aminmax", "vector_norm"):
        assert_same_bits(ours(x, np.int64(1)), right)
    for bad in ({"dim": 1, "axis": 1}, {"dim": torch.tensor(1.0)}, {"dim": np.float32(1)}):
        with pytest.raises(TypeError):
            ours(x, **bad)


@on_cpu
@pytest.mark.parametrize(
    "number",
    [np.float16(0.5), np.float32(1.5), np.longdouble(0.5), np.int8(3), np.uint64(3), np.True_],
)
def test_a_numpy_number_is_the_python_number(backend, number):
    x = torch.randn(5, dtype=torch.float64)
    for call in (
        lambda n: lanefold.vector_norm(x, n),
        lambda n: lanefold.vector_norm(x, ord=n),
        lambda n: lanefold.std_mean(x, correction=n),
        lambda n: lanefold.linear_recurrence(n, x, 0, initial=n),
    ):
        assert_same_bits(call(number), call(float(number)))


def test_numpy_numbers_keep_their_kind(backend):
    ones = backend.put(torch.ones(3, dtype=torch.complex64))
    assert lanefold.linear_recurrence(np.complex64(1j), ones, 0).tolist() == [1, 1 + 1j, 1j]
    assert lanefold.sum(ones, initial=np.complex64(1j)) == 3 + 1j
    assert lanefold.sum(ones.real.long(), initial=np.True_) == 4


@on_cpu
def test_numpys_names_and_numbers_under_compile(backend):
    x, dim, gain = torch.randn(3, 4), np.int64(1), np.complex64(1j)

    def calls(x, dim_tensor, dim_that_varies):
        return (
            lanefold.sum(a=x, axis=dim, keepdims=True),
            lanefold.cumsum(x, np.int32(1), initial=np.float32(2)),
            lanefold.amax(x, (dim_tensor,)),
            lanefold.amin(x, dim_that_varies),
            lanefold.vector_norm(input=x, ord=np.float32(3)),
            lanefold.var(x, correction=np.int64(2)),
            lanefold.linear_recurrence(gain, x, axis=0),
        )

    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    for k in range(2):
        assert_same_bits(compiled(x, torch.tensor(k), k), calls(x, torch.tensor(k), k))


@on_cpu
def test_each_function_has_its_own_limit_of_compiled_graphs(backend):
    x = torch.randn(3)
    for op in ("sum", "mean"):
        with torch._dynamo.config.patch(recompile_limit=1):
            compiled = torch.compile(getattr(lanefold, op), fullgraph=True, backend="eager")
            assert_same_bits(compiled(x), getattr(lanefold, op)(x))
    torch._dynamo.reset()


NOT_DENSE = {
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "sparse_coo": torch.Tensor.to_sparse,
    "sparse_csr": torch.Tensor.to_sparse_csr,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8),
}


@on_cpu
@pytest.mark.parametrize("kind", NOT_DENSE)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_that_is_not_dense_is_named(backend, kind):
    x = torch.ones(2, 3)
    odd = NOT_DENSE[kind](x)
    for call in (
        *(partial(getattr(lanefold, op), odd, dim=1) for op in OPS),
        lambda: lanefold.linear_recurrence(odd, x, 1),
        lambda: lanefold.cumsum(x, 1, out=odd),
    ):
        with pytest.raises(NotImplementedError, match=f"takes no .*{kind}"):
            call()


@on_cpu
@pytest.mark.parametrize("op", WITH_OUT)
def test_out_refuses_a_derivative_where_stock_does(backend, op):
    x = torch.randn(2, 3, requires_grad=True)
    for function in (stock(op), getattr(lanefold, op)):
        outs = [torch.zeros_like(result) for result in as_tuple(function(x, dim=1))]
        call = partial(function, dim=1, out=out_argument(outs))
        if op not in DIFFERENTIABLE:
            assert_equal(call(x), function(x, dim=1))
            continue
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            call(x)
        assert not any(out.any() for out in outs)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
            call(forward_ad.make_dual(x.detach(), x.detach()))
    with torch.no_grad():
        assert_same_bits(call(x), function(x, dim=1))


@on_cpu
def test_out_refuses_a_derivative_of_any_argument(backend):
    x, leaf = torch.ones(3), torch.ones((), requires_grad=True)
    for call in (
        lambda: lanefold.sum(x, out=leaf),
        lambda: lanefold.sum(x, initial=leaf, out=torch.empty(0)),
        lambda: lanefold.linear_recurrence(leaf, x, 0, out=torch.empty(0)),
        lambda: lanefold.cumsum(x * leaf, 0, return_state=True, out=torch.empty(0)),
    ):
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            call()


@on_cpu
@pytest.mark.parametrize("op", WITH_OUT)
def test_a_traced_out_takes_the_dtypes_that_an_eager_one_does(backend, op):
    def outcome(x, dtype, options):
        outs = [y.new_empty(0) for y in as_tuple(getattr(lanefold, op)(x, dim=1))]
        outs[-1] = outs[-1].to(dtype)
        try:
            return as_tuple(getattr(lanefold, op)(x, dim=1, out=out_argument(outs), **options))[
                -1
            ].dtype
        except RuntimeError as error:
            return str(error)

    x = torch.ones(2, 3)
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64):
        for options in [{}, {"dtype": torch.float32}] if op in TAKE_DTYPE else [{}]:
            assert outcome(x.to("meta"), dtype, options) == outcome(x, dtype, options)


@on_cpu
def test_a_compiled_out_of_a_wrong_dtype_raises(backend):
    x = torch.ones(2, 3)
    compiled = torch.compile(lambda x, out: lanefold.amax(x, 1, out=out), backend="aot_eager")
    with pytest.raises(RuntimeError, match="Expected out tensor to have dtype"):
        compiled(x, torch.zeros(2, dtype=torch.int64))
    assert compiled(x, torch.zeros(2)).tolist() == [1, 1]
