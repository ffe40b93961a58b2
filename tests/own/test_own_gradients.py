"""The derivatives of users' functions match those of a plain loop."""

from functools import partial

import lanefold
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tests.support.marks import on_hardware
from tests.support.monoids import QUATERNIONS, RECURRENCE, SOFTMAX, assert_same, loop
from tests.support.own_gradients import MONOIDS, compare, in_float64, leaves

OFFSETS = torch.tensor([0, 0, 1, 5, 5, 9])


def compare_transforms(ours, serial, *variables):
    """Tangents, then a batch of all the variables, then a batch of the last one alone."""
    xs, tolerance = tuple(x.detach() for x in variables), {"rtol": 1e-9, "atol": 1e-9}
    steps = tuple(map(torch.randn_like, xs))
    results, tangents = torch.func.jvp(serial, xs, steps)
    assert_same(torch.func.jvp(ours, xs, steps)[1], tangents, **tolerance)
    for first in (0, len(xs) - 1):
        shared, rest = xs[:first], xs[first:]
        batch = [torch.stack([x, x / 2]).movedim(0, -1) for x in rest]
        others = serial(*shared, *(x / 2 for x in rest))
        expected = [*map(torch.stack, zip(results, others, strict=True))]
        assert_same(torch.vmap(partial(ours, *shared), -1)(*batch), expected, **tolerance)


@in_float64
@pytest.mark.parametrize("name", MONOIDS)
@pytest.mark.parametrize(
    "names",
    [
        "",
        "reverse initial",
        "exclusive reset initial",
        "reverse reset",
        "offsets initial",
        "reverse exclusive offsets",
        "include_initial reverse initial",
    ],
)
@pytest.mark.either_emulator
def test_scan(backend, name, names):
    monoid, names = MONOIDS[name], names.split()
    xs = leaves(monoid.draw((2, 9, 3)), backend)
    initial = leaves(monoid.draw((2, 5, 3) if "offsets" in names else (3,)), backend)
    reset = torch.tensor([[k in (0, 4, 5), k in (2, 8), False] for k in range(9)])
    given = {
        "reverse": True,
        "initial": initial,
        "reset": reset.to(backend.device),
        "offsets": OFFSETS.to(backend.device),
    }
    options = {key: given[key] for key in names if key in given}
    switches = {key: True for key in names if key not in given}

    def split(variables):
        seeds = {"initial": variables[len(xs) :]} if "initial" in names else {}
        return variables[: len(xs)], options | seeds

    def serial(*variables):
        fields, options = split(variables)
        before, after, last = loop(monoid, fields, 1, **options)
        if "include_initial" in names:
            after = [torch.cat([a, b[:, -1:]], 1) for b, a in zip(before, after, strict=True)]
        return [*(before if "exclusive" in names else after), *last]

    def ours(*variables):
        fields, options = split(variables)
        options |= switches | {"identity": monoid.identity, "return_state": True}
        return [x for part in lanefold.scan(monoid.combine, fields, 1, **options) for x in part]

    compare(ours(*xs, *initial), serial(*xs, *initial), [*xs, *initial])
    if "initial" in names:  # These cases have every option between them.
        compare_transforms(ours, serial, *xs, *initial)


def test_every_back_end(backend):
    a, b = leaves(RECURRENCE.draw((2, 300)), backend)
    _, h = lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=RECURRENCE.identity)
    compare([h], [lanefold.linear_recurrence(a, b, 1)], [a, b], rtol=1e-4, atol=1e-4)
    tangents = (
        torch.func.jvp(f, (a.detach(), b.detach()), (b.detach(), a.detach()))[1]
        for f in (
            lambda *xs: lanefold.scan(RECURRENCE.combine, xs, 1, identity=RECURRENCE.identity)[1],
            partial(lanefold.linear_recurrence, dim=1),
        )
    )
    assert_same(*tangents, rtol=1e-4, atol=1e-4)


@in_float64
@pytest.mark.parametrize("name", ["triangular", "softmax"])
def test_reduce_with_a_map_and_a_mask(backend, name):
    monoid = MONOIDS[name]
    x, y, *initial = leaves([torch.randn(3, 2, 4), torch.randn(4), *monoid.draw((2, 1))], backend)
    where = torch.rand(3, 2, 4, device=backend.device) < 0.6

    def fields(x, y):
        return x * y, x.tanh()

    def flat(x):
        return x.movedim(1, 0).flatten(1)

    def ours(x, y, *seed):
        options = {"map": fields, "where": where, "keepdim": True, "initial": seed or None}
        found = lanefold.reduce(monoid.combine, (x, y), (0, 2), identity=monoid.identity, **options)
        return [f.flatten() for f in found]

    def serial(x, y, *seed):
        options = {"where": flat(where), "initial": [s[:, 0] for s in seed] or None}
        return [*loop(monoid, [*map(flat, fields(x, y))], 1, **options)[2]]

    for seed in ((), initial):
        compare(ours(x, y, *seed), serial(x, y, *seed), [x, y, *initial])
    compare_transforms(ours, serial, x, y, *initial)


@in_float64
def test_second_derivatives(backend):
    xs = leaves(SOFTMAX.draw((5,)), backend)
    assert gradgradcheck(
        lambda *xs: lanefold.scan(SOFTMAX.combine, xs, 0, identity=SOFTMAX.identity), xs
    )
    xs = leaves([torch.randn(3, 1, 2), torch.randn(4, 2)], backend)

    def distances(x, y):
        return lanefold.map_reduce(lambda p, q: (p - q) ** 2, "sum", x, y, dim=-1)

    assert gradcheck(distances, xs)
    assert gradgradcheck(distances, xs)


@in_float64
@pytest.mark.parametrize("op", ["mean", "logsumexp", "max"])
def test_map_reduce(backend, op):
    """The log of a masked element is NaN, and must not reach the gradient."""
    x, y, initial = leaves([torch.randn(4, 9), torch.rand(9), torch.randn(4, 5)], backend)
    options = {"dim": 1, "where": x > 0, "offsets": OFFSETS.to(backend.device)}

    def call(reduction, x, y, initial):
        result = reduction(x, y, **options, **{} if op == "mean" else {"initial": initial})
        return [result[0] if op == "max" else result]

    ours = partial(call, partial(lanefold.map_reduce, lambda x, y: x.log() * y, op))
    stored = partial(call, lambda x, y, **rest: getattr(lanefold, op)(x.abs().log() * y, **rest))
    compare(ours(x, y, initial), stored(x, y, initial), [x, y, initial])
    compare_transforms(ours, stored, x, y, initial)


@on_hardware
def test_an_ignored_nan_does_not_reach_a_gradient(backend):
    x, y = leaves([torch.tensor([1, torch.nan, 2]), torch.tensor(3.0)], backend)
    assert (
        torch.autograd.grad(lanefold.map_reduce(torch.mul, "sum", x, y, ignore_nan=True), y)[0] == 3
    )


@on_hardware
def test_autocast_costs_no_precision(backend):
    xs = [x.to(backend.device).requires_grad_() for x in QUATERNIONS.draw((9,))]
    expected = loop(QUATERNIONS, xs, 0)[1]
    with torch.autocast(backend.device):
        found = lanefold.scan(QUATERNIONS.combine, xs, 0, identity=QUATERNIONS.identity)
        compare(found, expected, xs, rtol=1e-5, atol=1e-4)


def square(a):
    return a * a


WAYS = {
    "backward": lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x)[0],
    "create_graph": lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True)[
        0
    ],
    "func.grad": lambda f, x: torch.func.grad(f)(x),
    "func.vjp": lambda f, x: torch.func.vjp(f, x)[1](x.new_ones(()))[0],
    "compiled": lambda f, x: WAYS["backward"](
        torch.compile(f, fullgraph=True, backend="aot_eager"), x
    ),
}


@on_hardware
@pytest.mark.parametrize("way", WAYS)
def test_arguments_may_depend_on_each_other(backend, way):
    x = backend.put(torch.tensor([1.0, 2, 3]))

    def total(i):
        return (
            lanefold.map_reduce(square, "amax", x + i, initial=i)
            + lanefold.map_reduce(square, "amax", i, initial=10 * i)
            + lanefold.map_reduce(square, "amax", x, initial=10 * i)
            + lanefold.scan(torch.add, x * i, identity=0, initial=i)[-1]
        )

    assert WAYS[way](total, backend.put(torch.tensor(1.5))) == 9 + 10 + 10 + 7


@pytest.mark.parametrize("op", ["amax", "sum"])
def test_hooks_run_once(backend, op):
    i = backend.put(torch.tensor(1.5)).requires_grad_()
    x, seen = backend.put(torch.tensor([1.0, 2, 3])) + i, []
    for tensor in (x, i):
        tensor.register_hook(lambda g: seen.append(g.sum().item()))
    lanefold.map_reduce(square, op, x, initial=i).backward()
    assert seen == ([9, 9] if op == "amax" else [21, 22])


@in_float64
def test_second_derivatives_of_arguments_that_depend_on_each_other(backend):
    def total(x, i):
        return lanefold.map_reduce(torch.mul, "logsumexp", x + i, i, dim=1, initial=i)

    xs = leaves([torch.randn(2, 3), torch.randn(())], backend)
    assert gradcheck(total, xs)
    assert gradgradcheck(total, xs)
