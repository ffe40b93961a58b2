"""torch.ops.lanefold under opcheck, vmap, autocast, torch.compile and torch.export."""

import lanefold
import pytest
import torch
from lanefold._table import PUBLIC, reduction, resolve
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.inputs import OPS, SCANS, stock
from tests.support.marks import on_hardware
from tests.support.reference import as_tuple, assert_equal, assert_same_bits


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_opcheck(op):
    packet = getattr(torch.ops.lanefold, op)
    x = torch.randn(3, 5, requires_grad=True)
    if op in ("max", "min"):
        torch.library.opcheck(packet.default, (x,))
    overload = packet.dim if op in ("max", "min") else packet.default
    results = torch.library.opcheck(overload, (x,), {"dim": 1 if op in SCANS else [1]})
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OPS)
def test_meta_tensors(op):
    function, x = getattr(lanefold, op), torch.randn(4, 0, 3)
    for meta, real in zip(
        as_tuple(function(x.to("meta"), dim=2)), as_tuple(function(x, dim=2)), strict=True
    ):
        assert (meta.device.type, meta.shape, meta.dtype) == ("meta", real.shape, real.dtype)
    with pytest.raises(IndexError):
        function(x.to("meta"), dim=3)


@pytest.mark.parametrize("op", OPS)
def test_resolving_a_call_foretells_its_results_and_errors(op):
    row = PUBLIC[op] if op in SCANS else reduction(op, -2)
    for dtype in (torch.bfloat16, torch.uint8):
        x = torch.ones(2, 3, 4, dtype=dtype)
        try:
            results = as_tuple(row.plain(x, dim=-2))
        except NotImplementedError:
            with pytest.raises(NotImplementedError, match="needs a floating point dtype"):
                resolve(row.plain, x, dim=-2)
            continue
        call = resolve(row.plain, x, dim=-2)
        assert (call.dims, call.end_shape) == ([1], [2, 4])
        assert [(list(y.shape), y.dtype) for y in results] == [(call.shape, t) for t in call.dtypes]
        assert type(row.packed(results)) is type(getattr(lanefold, op)(x, dim=-2))
        with pytest.raises(IndexError, match="out of range"):
            resolve(row.plain, x, dim=3)


@pytest.mark.slow
def test_resolving_a_call_keeps_sizes_symbolic_and_leaves_no_trace():
    def state(x):
        call = resolve(torch.ops.lanefold.cumsum.default, x, -1)
        return x.new_zeros(call.end_shape, dtype=call.accumulator)

    graph = make_fx(state, tracing_mode="symbolic")(torch.ones(2, 3))
    x = torch.ones(5, 7)
    assert "lanefold" not in graph.code
    assert_equal(graph(x), lanefold.cumsum(x * 0, -1, return_state=True)[1])
    assert_equal(torch.compile(state, backend="eager")(x), graph(x))


def test_vmap_refuses_what_one_entry_would():
    x = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match=r"shape \[3, 4\], which does not broadcast to \[4\]"):
        torch.vmap(lambda entry: lanefold.sum(entry, where=x > 0))(x)
    with pytest.raises(ValueError, match="include_initial needs a dim"):
        torch.vmap(lambda entry: lanefold.cumsum(entry, include_initial=True))(x)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("op", OPS)
def test_vmap(op):
    x = torch.randint(-3, 4, (3, 4, 5)).float()
    cases = [(x, 1, {"dim": -1}), (x[0, 0], 0, {"dim": 0})]
    if op not in SCANS:
        cases += [(x, 2, {}), (x, 0, {"dim": (0, 1), "keepdim": True})]
    for batch, in_dim, keywords in cases:

        def function(one, keywords=keywords):
            return as_tuple(getattr(lanefold, op)(one, **keywords))

        right = [torch.stack(r) for r in zip(*map(function, batch.unbind(in_dim)), strict=True)]
        torch.testing.assert_close(list(torch.vmap(function, in_dim)(batch)), right, equal_nan=True)


@on_hardware
@pytest.mark.parametrize("op", OPS)
def test_autocast_gives_stocks_dtypes(backend, op):
    x = torch.randn(3, 5, device=backend.device).bfloat16()
    with torch.autocast(backend.device, torch.bfloat16):
        ours, theirs = getattr(lanefold, op)(x, dim=1), stock(op)(x, dim=1)
    assert [r.dtype for r in as_tuple(ours)] == [r.dtype for r in as_tuple(theirs)]


def every_operator(x):
    results = [getattr(lanefold, op)(x, dim=1) for op in OPS]
    return [tensor for result in results for tensor in as_tuple(result)]


@on_hardware
@pytest.mark.slow
def test_compile_in_one_graph_for_any_size(backend):
    def gradient(results, x):
        return torch.autograd.grad(sum(r.sum() for r in results if r.requires_grad), x)

    compiled = torch.compile(every_operator, fullgraph=True, dynamic=True)
    for stance, shape in [("default", (4, 9)), ("fail_on_recompile", (7, 30))]:
        x = torch.randn(shape, device=backend.device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = compiled(x)
        expected = every_operator(x)
        assert_same_bits(results, expected)
        torch.testing.assert_close(gradient(results, x), gradient(expected, x))


@pytest.mark.slow
def test_compile_with_out():
    def function(x, out):
        lanefold.cumsum(x, 0, out=out)
        return out + 1

    out = torch.zeros(3, dtype=torch.int32)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(3), out)
    assert (out.tolist(), result.tolist()) == ([1, 2, 3], [2, 3, 4])


@pytest.mark.slow
def test_export():
    class Everything(torch.nn.Module):
        def forward(self, x):
            return every_operator(x)

    sizes = {"x": {0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}}
    program = torch.export.export(Everything(), (torch.randn(4, 9),), dynamic_shapes=sizes)
    x = torch.randn(2, 50)
    assert "lanefold.cumsum" in program.graph_module.code
    assert_equal(program.run_decompositions().module()(x), every_operator(x))
