"""Gradients of users' functions match a plain loop's, and they pass through torch's transforms."""

import io
import math
from functools import partial

import lanefold
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.proxy import TraceError

from tests.support.marks import on, on_hardware
from tests.support.monoids import QUATERNIONS, REAL_MATRICES, RECURRENCE, SOFTMAX, assert_same, loop

MONOIDS = {
    "triangular": RECURRENCE,
    "plane": REAL_MATRICES,
    "space": QUATERNIONS,
    "softmax": SOFTMAX,
}
OFFSETS = torch.tensor([0, 0, 1, 5, 5, 9])
in_float64 = on(lambda backend: backend.device != "mps" and not backend.emulated)


def leaves(fields, backend):
    return tuple(x.to(backend.device, backend.widest).requires_grad_() for x in fields)


def compare(found, expected, variables, **tolerance):
    weights = [torch.randn_like(x) for x in found]
    found, expected = (
        torch.autograd.grad(
            sum((x * w).sum() for x, w in zip(results, weights, strict=True)),
            variables,
            materialize_grads=True,
        )
        for results in (found, expected)
    )
    assert_same(found, expected, **tolerance or {"rtol": 1e-9, "atol": 1e-9})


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


def model(a, b, power):
    h = lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=(1.0, 0.0))[1]
    top = lanefold.reduce(
        lambda x, y: torch.where(x > y, x, y), h, 1, identity=-torch.inf, keepdim=True
    )
    return lanefold.map_reduce(lambda p, q: power * (p - q) ** 2, "sum", h, top, dim=1)


@on_hardware
def test_torch_func_grad(backend):
    a, b = leaves(RECURRENCE.draw((2, 9)), backend)
    found = torch.func.grad(lambda a, b: model(a, b, 3.0).sum(), (0, 1))(a.detach(), b.detach())
    assert_same(found, torch.autograd.grad(model(a, b, 3.0).sum(), (a, b)))


@on_hardware
@pytest.mark.slow
def test_torch_compile(backend):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, power in [(9, 3.0), (12, 3.0), (12, 0.25)]:
        a, b = leaves(RECURRENCE.draw((2, length)), backend)
        found, expected = compiled(a, b, power), model(a, b, power)
        assert_same(found, expected)
        compare([found], [expected], [a, b])


@on_hardware
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_out(backend, strict):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            out = torch.empty_like(a), torch.empty_like(b)
            lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=(1.0, 0.0), out=out)
            return out[1] + 1

    xs = tuple(x.detach() for x in leaves(RECURRENCE.draw((2, 9)), backend))
    assert_same(torch.export.export(Model(), xs, strict=strict).module()(*xs), Model()(*xs))


@on_hardware
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(backend, strict):
    """Its lists of numbers are empty, or mix integers with floats."""
    scale, step = 0.375, 2**53 + 1

    def best(a, b):
        return torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return (
                lanefold.map_reduce(lambda v: v * v, "sum", a, dim=1),
                lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=(1, 0.0))[1],
                *lanefold.reduce(
                    best,
                    a,
                    1,
                    identity=(-math.inf, 2**63 - 1),
                    map=lambda v: (v * scale, (v > 0).long() + step),
                ),
            )

    def reloaded(program):
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        return torch.export.load(file).module()

    variables = leaves(RECURRENCE.draw((2, 9)), backend)
    xs = tuple(x.detach() for x in variables)
    program = torch.export.export(Model(), xs, strict=strict)
    found, expected = reloaded(program)(*variables), Model()(*variables)
    assert_same(found, expected)
    compare(found[1:2], expected[1:2], variables)
    assert_same(reloaded(program.run_decompositions())(*xs), Model()(*xs))


def forward_over_backward(f, x):
    """With no graph of the gradient, which only its tangent differentiates."""
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(f(dual).sum(), dual)[0]).tangent


jacfwd, jacrev = torch.func.jacfwd, torch.func.jacrev
NESTINGS = {
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "jacrev": lambda f, x: jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "jacfwd of jacfwd": lambda f, x: jacfwd(jacfwd(f))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(f))(x),
    "vmap of jacrev": lambda f, x: torch.vmap(jacrev(f))(torch.stack([x, x / 2])),
    "forward_ad over backward": forward_over_backward,
}


@in_float64
@pytest.mark.parametrize("nesting", NESTINGS)
def test_transforms_nest(backend, nesting):
    def ours(x):
        h = lanefold.scan(SOFTMAX.combine, x.unbind(), 0, identity=SOFTMAX.identity)[1]
        return lanefold.map_reduce(torch.mul, "logsumexp", h[None], x[0, 0], dim=1)

    def serial(x):
        return (loop(SOFTMAX, x.unbind(), 0)[1][1][None] * x[0, 0]).logsumexp(1)

    x = torch.randn(2, 5, dtype=torch.float64, device=backend.device)
    assert_same(*(NESTINGS[nesting](f, x) for f in (ours, serial)), rtol=1e-9, atol=1e-9)


@in_float64
@pytest.mark.parametrize("name", ["triangular", "space"])
def test_gradients_that_autograd_batches(backend, name):
    monoid, jacobian = MONOIDS[name], torch.autograd.functional.jacobian
    xs = leaves(monoid.draw((5,)), backend)
    ours = partial(lanefold.scan, monoid.combine, dim=0, identity=monoid.identity)
    found = jacobian(lambda *xs: ours(xs), xs, vectorize=True)
    assert_same(found, jacobian(lambda *xs: loop(monoid, xs, 0)[1], xs), rtol=1e-9, atol=1e-9)


@on_hardware
@pytest.mark.slow
def test_transforms_inside_a_compiled_function(backend):
    def pushed(x):
        return torch.func.jvp(lambda x: lanefold.scan(torch.add, x, identity=0), (x,), (2 * x,))[1]

    x = backend.put(torch.arange(6.0).view(2, 3))
    compiled = torch.compile(torch.vmap(pushed), fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), 2 * x.cumsum(1))


@on_hardware
def test_a_batch_of_options(backend):
    x, reset = backend.put(torch.arange(1.0, 7).view(2, 3)), backend.put(torch.rand(4, 3) < 0.5)
    offsets = backend.put(torch.tensor([[0, 1, 3], [0, 3, 3]]))
    for call, batch in (
        (lambda f, reset: f(x, reset=reset), reset),
        (lambda f, reset: f(x, 1, reset=reset, reverse=True), reset),
        (lambda f, offsets: f(x, 1, offsets=offsets), offsets),
        (lambda f, scalar: f(scalar, initial=scalar, return_state=True)[1].float(), x[0]),
    ):
        found = torch.vmap(partial(call, partial(lanefold.scan, torch.add, identity=0)))(batch)
        assert_same(found, torch.stack([call(lanefold.cumsum, entry) for entry in batch]))


def test_a_batch_hides_no_bad_argument():
    x, add = torch.ones(2, 3), partial(lanefold.scan, torch.add, identity=0)
    for error, cause, options in (
        (IndexError, "out of range", {"dim": -2}),
        (RuntimeError, "does not broadcast", {"dim": 0, "initial": x[:, 0]}),
        (RuntimeError, "does not broadcast", {"dim": 0, "reset": x > 0}),
        (ValueError, "include_initial needs a dim", {"include_initial": True}),
    ):
        with pytest.raises(error, match=cause):
            torch.vmap(partial(add, **options))(x)


# A map as a decomposed export held it, before its dtypes were arguments of the operator.
SAVED_SOURCE = """struct UserProgram {
  using Inputs = Types<float>;
  using Numbers = Types<>;
  using Fields = Types<float>;
  LF_CONST int kResults = 0;
  LF_CONST bool kCommutes = false;
  LF_CONST bool kWide = false;
  template <class L>
  static LF_FN Values<L, Fields> map(Values<L, Inputs> x, Values<L, Numbers> n) {
    const auto v0 = Math<L, float>::mul(at<0>(x), at<0>(x));
    return tuple_of(v0);
  }
};
"""


def test_programs_of_earlier_exports_still_run():
    x, run = torch.tensor([1.0, 2, 3]), torch.ops.lanefold._run
    for overload, none in ((run.default, []), (run.text, "[]")):
        assert overload("sum", SAVED_SOURCE, [x], none, None, False, [], None, None, none) == [14]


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


CAPTURES = {
    "fn": lambda x, s: lanefold.map_reduce(lambda a: a * s, "sum", x),
    "combine": lambda x, s: lanefold.scan(lambda a, b: a + b + s * a * b, x, identity=0)[-1],
    "map": lambda x, s: lanefold.reduce(torch.add, x, identity=0, map=lambda a: a * s),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_captured_tensor_that_a_transform_follows_is_refused(name):
    x, s, one = torch.tensor([1.0, 2, 3]), torch.tensor(2.0), torch.tensor(1.0)
    f = partial(CAPTURES[name], x)

    def with_a_dual():
        with forward_ad.dual_level():
            return f(forward_ad.make_dual(s, one))

    def within_grad(s):
        return torch.func.grad(lambda x: CAPTURES[name](x, s * 1))(x).sum()

    for call in (
        with_a_dual,
        lambda: torch.func.jvp(f, (s,), (one,)),
        lambda: torch.func.jacfwd(f)(s),
        lambda: torch.func.grad(f)(s),
        lambda: torch.vmap(f)(x),
        lambda: torch.func.jvp(within_grad, (s,), (one,)),
        lambda: torch.func.grad(within_grad)(s),
        lambda: within_grad(s.clone().requires_grad_()),
    ):
        with pytest.raises(TraceError, match="captures a tensor"):
            call()


def test_a_constant_that_is_made_under_a_transform_may_be_captured():
    found = torch.func.grad(lambda x: CAPTURES["fn"](x, torch.tensor(2.0) + 1))(torch.ones(2))
    assert found.tolist() == [3, 3]


def test_no_tangent_of_an_argument_is_dropped():
    x, one = torch.ones(3), torch.tensor(1.0)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(one, one)
        for options in ({"xs": x * dual}, {"xs": x, "initial": dual}):
            found = lanefold.scan(torch.add, identity=0, **options)
            expected = [1, 1, 1] if "initial" in options else [1, 2, 3]
            assert forward_ad.unpack_dual(found).tangent.tolist() == expected
            with pytest.raises(NotImplementedError, match="forward AD"):
                lanefold.scan(torch.add, identity=0, out=torch.empty(3), **options)
        with pytest.raises(TypeError, match="Python numbers"):
            lanefold.scan(torch.add, x, identity=dual)
