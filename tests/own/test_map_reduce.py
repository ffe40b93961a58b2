"""lanefold.map_reduce gives what the built-in reduction gives on the mapped tensor."""

import lanefold
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.marks import on_cpu, on_emulators
from tests.support.monoids import assert_same, moved


def distance(p, q):
    return (p - q) ** 2


def whole(*shape, dtype=torch.float32):
    """Small integers, so that no grouping rounds."""
    return torch.randint(-3, 4, shape).to(dtype)


def check(backend, fn, op, xs, **options):
    expected = getattr(lanefold, op)(backend.put(fn(*xs)), **moved(backend, options))
    found = lanefold.map_reduce(fn, op, *moved(backend, xs), **moved(backend, options))
    assert type(found) is type(expected)
    assert_same(found, expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("left", "right", "dim"),
    [
        ((5, 1, 64), (7, 64), -1),
        ((5, 1, 3), (7, 3), -1),
        ((5, 1, 32), (70, 1), 1),
        ((1,), (5003,), 0),
        ((900, 3), (900, 1), 0),
        ((4, 1, 12), (6, 12), (0, 2)),
        ((4, 3, 1), (3, 5), (0, 2)),
    ],
)
@pytest.mark.either_emulator
def test_inputs_broadcast(backend, left, right, dim):
    check(backend, distance, "sum", (whole(*left), whole(*right)), dim=dim)


@on_cpu
def test_any_layout(backend):
    for _ in range(300):
        shape = [
            int(torch.randint(1, size, ()))
            for size in torch.tensor([3, 6, 40, 70])[torch.randperm(4)]
        ]

        def draw(shape=shape):
            sizes = [size if torch.rand(()) < 0.7 else 1 for size in shape]
            order, step = torch.randperm(4).tolist(), int(torch.randint(1, 3, ()))
            x = whole(*(sizes[d] * (step if d == order[-1] else 1) for d in order))[..., ::step]
            return x.permute([order.index(d) for d in range(4)])

        dims = torch.randperm(4)[: torch.randint(1, 4, ())].tolist()
        check(backend, distance, "sum", (draw(), draw()), dim=dims)


CASES = {
    "mean": {"where": torch.arange(40) % 3 > 0},
    "prod": {"initial": 2},
    "max": {"offsets": torch.tensor([0, 0, 7, 40])},
    "aminmax": {"keepdim": True},
    "argmin": {},
    "var_mean": {"correction": 0},
    "logsumexp": {},
    "vector_norm": {"ord": 3},
    "nansum": {"dtype": torch.bfloat16},
    "all": {"ignore_nan": True},
}


@pytest.mark.parametrize("op", CASES)
@pytest.mark.either_emulator
def test_reductions_and_their_options(backend, op):
    """Some take the CPU's 64-bit lanes for the sake of their monoid, and some for an input's."""
    gate = whole(40, dtype=torch.int64 if len(op) % 2 else torch.int8)
    x = whole(6, 40, dtype=torch.float16) / (4 if op == "prod" else 1)
    if op in ("nansum", "all"):
        x[1::2, 3] = torch.nan
    check(
        backend,
        lambda x, gate: torch.where(gate > 1, x, x.float() + 1),
        op,
        (x, gate),
        dim=1,
        **CASES[op],
    )


def test_integers_promote_and_wrap_as_in_torch(backend):
    x, y = whole(50, dtype=torch.int8) * 40, torch.randint(256, (3, 1), dtype=torch.uint8)
    check(backend, lambda x, y: x * x + y, "sum", (x, y))


@on_cpu
def test_out(backend):
    x, y, out = whole(5, 1, 8), whole(7, 8), torch.empty(7, 5).T
    assert lanefold.map_reduce(distance, "sum", x, y, dim=2, out=out) is out
    assert_same(out, distance(x, y).sum(2))


@on_cpu
def test_the_mapped_tensor_is_never_stored(backend):
    x, y = (torch.randn(shape, requires_grad=True) for shape in [(200, 1, 300), (100, 300)])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        lanefold.map_reduce(distance, "sum", x, y, dim=-1).sum().backward()
    assert (
        200 * 100 * 4
        <= max(event.cpu_memory_usage for event in profiler.events())
        < 2 * (x.nbytes + y.nbytes)
    )


@on_emulators
def test_a_gpu_reads_each_input_once(backend):
    x, mask = whole(64, 2048), torch.rand(64, 2048) < 0.5
    with backend.context(shrunk=False, counts_traffic=True, checks_kernels=False) as gpu:
        lanefold.map_reduce(torch.mul, "sum", x, mask, dim=1)
    [launch] = gpu.launches
    assert launch.scratch_bytes == 0
    assert x.nbytes + mask.nbytes <= launch.sectors * 32 <= 1.02 * (x.nbytes + mask.nbytes)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_0d_input_promotes_as_in_torch(compiled):
    def totals(x, scale):
        return (
            lanefold.map_reduce(torch.mul, "sum", x, scale),
            lanefold.reduce(torch.add, (x, scale), identity=0, map=torch.mul),
        )

    x, scale = torch.tensor([1, 2, 3], dtype=torch.float16), torch.tensor(0.5)
    run = torch.compile(totals, backend="aot_eager", fullgraph=True) if compiled else totals
    torch.testing.assert_close(run(x, scale), [(x * scale).sum()] * 2)
