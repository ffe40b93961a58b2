"""Options under autograd, vmap, opcheck and torch.compile."""

import lanefold
import pytest
import torch

from tests.support.inputs import DIFFERENTIABLE, REDUCTIONS
from tests.support.marks import on_cpu, on_hardware
from tests.support.reference import assert_same_bits
from tests.support.seeded_calls import ALL_SCANS, Drawer, call


def drawn(backend, op, seed, dtype=torch.float64, shape=(2, 5, 2)):
    """A call's tensors by name, and a function of those."""
    drawer = Drawer(seed, backend, op)
    if seed % 4 == 3 and op in ("cumsum", "cumprod", "linear_recurrence", "sum", "prod"):
        dtype = dtype.to_complex()
    # Ties and NaN have no finite differences.
    drawer.values = lambda shape, dtype: torch.randn(shape, dtype=dtype) / 4 + 1
    x, dim, options = (drawer.scan if op in ALL_SCANS else drawer.reduction)(list(shape), 1, dtype)
    if op in ALL_SCANS:
        options["return_state"] = drawer.chance(0.5)
    if op in ("cummax", "cummin"):
        options["indices"] = drawer.chance(0.5)
    tensors = {name: v for name, v in {"x": x, **options}.items() if torch.is_tensor(v)}
    others = {name: v for name, v in options.items() if name not in tensors}
    return tensors, lambda **given: call(op, dim=dim, **others, **given)


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def as_function_of_leaves(tensors, function):
    names = [name for name, x in tensors.items() if is_inexact(x)]

    def finite_results(*leaves):
        results = function(**{**tensors, **dict(zip(names, leaves, strict=True))})
        return tuple(r.where(r.isfinite(), 0) for r in results if is_inexact(r))

    return finite_results, [tensors[name].detach().requires_grad_() for name in names]


@on_cpu
@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if op in REDUCTIONS] + ALL_SCANS)
def test_gradcheck(backend, op):
    for seed in range(24 if op in ALL_SCANS else 8):
        function, leaves = as_function_of_leaves(*drawn(backend, op, seed))
        assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True), (
            seed
        )
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True), seed


@on_cpu
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("op", ALL_SCANS + REDUCTIONS)
def test_vmap_over_any_of_the_tensors(backend, op):
    for seed in range(16):
        tensors, function = drawn(backend, op, seed)
        names = [name for k, name in enumerate(tensors) if (seed * 5 + 1) >> k & 1] or ["x"]
        second = {
            n: x if n == "offsets" else ~x if x.dtype == torch.bool else x * 0.7
            for n, x in tensors.items()
        }

        def entry(*values, function=function, tensors=tensors, names=names):
            return function(**{**tensors, **dict(zip(names, values, strict=True))})

        batches = [torch.stack([tensors[name], second[name]], -1) for name in names]
        alone = [entry(*(batch[..., k] for batch in batches)) for k in range(2)]
        right = [torch.stack(results) for results in zip(*alone, strict=True)]
        torch.testing.assert_close(list(torch.vmap(entry, -1)(*batches)), right, equal_nan=True)


def test_per_sample_gradients_of_a_recurrence():
    def loss(a, b):
        return lanefold.linear_recurrence(a, b, 0, initial=b[0], reset=b > 0.8).square().sum()

    a, b = torch.rand(9, 1, requires_grad=True), torch.rand(4, 9, 2)
    right = torch.stack([torch.autograd.grad(loss(a, one), a)[0] for one in b])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), (None, 0))(a, b), right)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cumsum.default", "reverse exclusive reset initial"),
        ("cumprod.state", "include_initial initial return_state"),
        ("logcumsumexp.state", "offsets return_state"),
        ("cummax.values", "indices reset"),
        ("cummin.state", "reverse initial return_state"),
        ("linear_recurrence.default", "a offsets"),
        ("linear_recurrence.state", "a reverse reset initial return_state"),
        ("sum.default", "where initial"),
        ("max.dim", "offsets ignore_nan"),
        ("var_mean.default", "where offsets"),
    ],
)
def test_opcheck(name, options):
    packet, overload = name.split(".")
    given = {
        "reset": torch.rand(6) < 0.3,
        "where": torch.ones(3, 1).bool(),
        "offsets": torch.tensor([0, 2, 6]),
        "initial": torch.rand(3, requires_grad=True),
        "indices": False,
    }
    keywords = {key: given.get(key, True) for key in options.split()}
    x = torch.rand(3, 6, requires_grad=True)
    arguments = (torch.rand(6, requires_grad=True), x) if keywords.pop("a", False) else (x,)
    op = getattr(getattr(torch.ops.lanefold, packet), overload)
    results = torch.library.opcheck(
        op, arguments, {"dim": 1 if packet in ALL_SCANS else [1], **keywords}
    )
    assert set(results.values()) == {"SUCCESS"}


@on_hardware
@pytest.mark.slow
def test_compile_in_one_graph_for_any_size(backend):
    def function(x, offsets):
        return [
            *lanefold.linear_recurrence(x.sigmoid(), x, 1, initial=x[:, 0], return_state=True),
            lanefold.linear_recurrence(0.9, x, 1, reverse=True, reset=x > 1),
            lanefold.cumsum(x, 1, include_initial=True, initial=2),
            lanefold.cummax(x, indices=False),
            lanefold.mean(x, 1, offsets=offsets),
        ]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, rows, borders in [
        ("default", 4, [0, 2, 9]),
        ("fail_on_recompile", 7, [0, 1, 5, 8, 30]),
    ]:
        x = torch.randn(rows, borders[-1], device=backend.device, requires_grad=True)
        offsets = torch.tensor(borders, device=backend.device)
        with torch.compiler.set_stance(stance):
            results = compiled(x, offsets)
        expected = function(x, offsets)
        assert_same_bits(results, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(sum(r.sum() for r in rs), x) for rs in (results, expected))
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_vmap_promotes_two_numbers_as_one_call_does(dtype):
    gains, b = torch.tensor([0.3, 2], dtype=dtype), torch.tensor(1, dtype=torch.bfloat16)

    def entry(a):
        return lanefold.linear_recurrence(a, b, 0, initial=1.0)

    torch.testing.assert_close(torch.vmap(entry)(gains), gains + 1, rtol=0, atol=0)
