"""Users' functions pass through torch.func, forward mode and torch.compile."""

from functools import partial

import lanefold
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.proxy import TraceError

from tests.support.marks import on_hardware
from tests.support.monoids import RECURRENCE, SOFTMAX, assert_same, loop
from tests.support.own_gradients import MONOIDS, compare, in_float64, leaves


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
