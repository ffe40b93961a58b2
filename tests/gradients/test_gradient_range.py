"""A derivative that fits its dtype is found, whatever leaves the range on the way to it."""

import math
from functools import partial

import lanefold
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap

from tests.options.test_under_transforms import as_function_of_leaves
from tests.options.test_under_transforms import drawn as drawn_call
from tests.support import exact
from tests.support.backends import BACKENDS
from tests.support.exact import assert_near, numbers
from tests.support.marks import on_cpu
from tests.support.reference import assert_same_bits

INF, NAN = math.inf, math.nan


def last(scan, **options):
    return lambda x: scan(x, 0, **options)[-1]


def gains_of(b, **options):
    return last(lambda a, dim: lanefold.linear_recurrence(a, a.new_tensor(b), dim, **options))


def norm(order):
    return partial(lanefold.vector_norm, ord=order)


def times(factor, function):
    return lambda x: factor * function(x)


SEESAW, OF_SEESAW = [1e-25, 1e-25, 1e25, 1e25], [1e25, 1e25, 1e-25, 1e-25]
CASES = {
    "prod with zeros": (lanefold.prod, [0, 0, 1e20, 1e20], [0, 0, 0, 0]),
    "prod": (lanefold.prod, SEESAW, OF_SEESAW),
    "prod that overflows": (times(1e-30, lanefold.prod), [1e20] * 4, [1e30] * 4),
    "prod from initial": (
        partial(lanefold.prod, initial=1e-30),
        [1e20, 1e20, 1e20, 0],
        [0, 0, 0, 1e30],
    ),
    "summed cumprod": (lambda x: lanefold.cumprod(x, 0).sum(), [0, 0, 1e20, 1e20], [1, 0, 0, 0]),
    "cumprod": (last(lanefold.cumprod), SEESAW, OF_SEESAW),
    "cumprod down": (last(lanefold.cumprod), SEESAW[::-1], OF_SEESAW[::-1]),
    "unused cumprod": (lambda x: lanefold.cumprod(x, 0)[1], [2, 3, INF, NAN], [3, 2, 0, 0]),
    "recurrence": (gains_of([0, 0, 0, 0], initial=1.0), SEESAW, OF_SEESAW),
    "recurrence up": (gains_of([1e25, 0, 0, 0]), [5, 1e25, 1e-25, 1e-25], [0, 1e-25, 1e25, 1e25]),
    "logsumexp": (lanefold.logsumexp, [-1e9] * 4, [0.25] * 4),
    "logsumexp from initial": (
        partial(lanefold.logsumexp, initial=-1e30),
        [-1e30, -1e30, -INF, -1e30],
        [0.25, 0.25, 0, 0.25],
    ),
    "small share": (
        times(2.0**100, lanefold.logsumexp),
        [0, 0, -120, -INF],
        [2.0**99, 2.0**99, 2.0**99 * math.exp(-120), 0],
    ),
    "small running share": (
        times(2.0**100, last(lanefold.logcumsumexp)),
        [-120, 0, -120, 0],
        [2.0**99 * math.exp(-120), 2.0**99] * 2,
    ),
    "logcumsumexp": (last(lanefold.logcumsumexp), [-1e9] * 4, [0.25] * 4),
    "logcumsumexp from initial": (
        last(lanefold.logcumsumexp, initial=2.0**100, exclusive=True),
        [2.0**100] * 4,
        [0.25, 0.25, 0.25, 0],
    ),
    "unused logcumsumexp": (
        lambda x: lanefold.logcumsumexp(x, 0)[1],
        [1, 1, INF, NAN],
        [0.5, 0.5, 0, 0],
    ),
    "std": (lanefold.std, [1e38, 1e38, 1e38, 3e38], [-1 / 6, -1 / 6, -1 / 6, 0.5]),
    "var": (lanefold.var, [-3e38, -3e38, 3e38, 3e38], [-2e38, -2e38, 2e38, 2e38]),
    "root of no variance": (lambda x: lanefold.var(x).sqrt(), [2e38] * 4, [0] * 4),
    "mean": (lambda x: lanefold.var_mean(x)[1], [3e38] * 4, [0.25] * 4),
    "large norm": (norm(2), [3e19, 4e19, 0, 0], [0.6, 0.8, 0, 0]),
    "small norm": (norm(2), [3e-25, 4e-25, 0, 0], [0.6, 0.8, 0, 0]),
    "norm that overflows": (norm(2), [3e38] * 4, [0.5] * 4),
    "100-norm": (norm(100), [3, 1, 0, -3], [2**-0.99, 0, 0, -(2**-0.99)]),
    "1.5-norm": (norm(1.5), [1e30, 1e-30, 0, 0], [1, 1e-30, 0, 0]),
    "root of no norm": (lambda x: norm(1)(x).sqrt(), [0] * 4, [0] * 4),
}


@pytest.mark.parametrize("case", CASES)
def test_known_gradients_and_tangents(backend, case):
    function, x, right = CASES[case]
    x = torch.tensor(x, dtype=torch.float32, device=backend.device)
    close = partial(torch.testing.assert_close, rtol=5e-7, atol=0, check_device=False)
    right, leaf = torch.tensor(right, dtype=torch.float32), x.clone().requires_grad_()
    close(torch.autograd.grad(function(leaf), leaf)[0], right)
    close(grad(function)(x), right)
    # A factor outside the operator would meet a tangent that has already left the range.
    if case != "prod that overflows" and "share" not in case and "root" not in case:
        steps = torch.eye(4, device=backend.device)
        close(torch.stack([jvp(function, (x,), (step,))[1] for step in steps]), right)


@on_cpu
def test_known_gradients_when_batched_and_traced(backend):
    def everything(x):
        return sum(function(row) for (function, _, _), row in zip(CASES.values(), x, strict=True))

    x, right = (torch.tensor([case[k] for case in CASES.values()]) for k in (1, 2))
    close = partial(torch.testing.assert_close, rtol=5e-7, atol=0)
    close(vmap(grad(everything))(torch.stack([x, x])), torch.stack([right, right]))
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x: torch.autograd.grad(everything(x), x)[0], tracing_mode="fake"
    )(torch.ones_like(x, requires_grad=True))
    close(graph(x), right)


def gradient_at(function, x, g=1):
    x.requires_grad_()
    result = function(x)
    return torch.autograd.grad(result, x, torch.full_like(result, g))[0].cpu()


@on_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_subnormal_elements_meet_a_huge_gradient(backend, dtype):
    limits = torch.finfo(dtype)
    least, g = limits.tiny * limits.eps, limits.max / 2
    for function, x, slopes in [
        (norm(2), [4 * least] * 4, [0.5] * 4),
        (norm(3), [4 * least] * 8, [0.25] * 8),
        (lanefold.std, [least, least, least, 3 * least], [-1 / 6, -1 / 6, -1 / 6, 0.5]),
    ]:
        found = gradient_at(function, torch.tensor(x, dtype=dtype), g)
        torch.testing.assert_close(found, torch.tensor(slopes, dtype=dtype) * g)


@on_cpu
@pytest.mark.parametrize("order", [0.002, -0.002])
def test_with_an_order_near_zero_the_farthest_element_counts(backend, order):
    x = [1e308, 1e-323] if order > 0 else [1e-323, 1e308]
    right = (1 + x[1] ** order / x[0] ** order) ** (1 / order - 1)
    found = gradient_at(norm(order), torch.tensor(x, dtype=torch.float64))
    assert found[0].item() == pytest.approx(right, rel=1e-12, abs=0)


def test_an_infinite_factor_outweighs_small_ones(backend):
    x = torch.tensor([INF, 1e-30, 1e-30, 1e-30, 1e-30, 1], device=backend.device)
    for function in (lanefold.prod, last(lanefold.cumprod)):
        assert gradient_at(function, x).tolist() == [0, *[INF] * 5]


@on_cpu
def test_an_infinite_part_spoils_only_its_own_gradient(backend):
    x = torch.tensor([1 + 1j, complex(INF, 0)], requires_grad=True)
    assert torch.autograd.grad(lanefold.vector_norm(x), x)[0][0] == 0


def test_second_derivatives(backend):
    x = torch.tensor([1e-15, 1e-15, 1e-15, 1e15, 1e15, 1e15], device=backend.device)
    right = (1 / x[:, None] / x).fill_diagonal_(0)
    for function in (lanefold.prod, last(lanefold.cumprod)):
        torch.testing.assert_close(
            torch.autograd.functional.hessian(function, x), right, rtol=1e-6, atol=0
        )
    found = torch.autograd.functional.hessian(lanefold.logsumexp, x.new_full([4], -1e9))
    torch.testing.assert_close(found.cpu(), torch.eye(4) / 4 - 1 / 16)


def test_tangents_of_means_do_not_overflow(backend):
    x = torch.ones(4, device=backend.device)
    for function in (lanefold.mean, lanefold.amax, lanefold.logsumexp, last(lanefold.logcumsumexp)):
        assert jvp(function, (x * -1e9,), (x * 2.0**127,))[1] == 2.0**127


def pulled(function, x, g):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, g)[0]


@pytest.mark.either_emulator
@pytest.mark.parametrize("order", [1, 2, 3, -1, INF, -INF])
def test_a_complex_magnitude_may_leave_the_range(backend, order):
    """A norm's slopes do not change with the scale of x."""
    x = torch.tensor([[7 + 7j, 6 - 7j, -7 + 5j]], dtype=torch.complex128)
    step = torch.tensor([[1 + 2j, 3, -1j]], dtype=torch.complex128)
    stock, ours = (partial(f.vector_norm, ord=order, dim=1) for f in (torch.linalg, lanefold))
    right = pulled(stock, x, torch.ones(1).double())
    for dtype, exponents in [(torch.complex64, [125, -148]), (torch.complex128, [1021, -1073])][
        : 1 if backend.is_gpu else 2
    ]:
        for exponent in exponents[: 1 if backend.is_metal else 2]:  # which may flush subnormals
            close = partial(torch.testing.assert_close, rtol=8 * torch.finfo(dtype).eps, atol=0)
            far, along = (backend.put(t.to(dtype)) for t in (x * 2.0**exponent, step))
            close(pulled(ours, far, far.real.new_ones(1)).cpu(), right.to(dtype))
            tangent = jvp(ours, (far,), (along,))[1].cpu()
            close(tangent, (right.conj() * step).real.sum(1).to(tangent))


@pytest.mark.either_emulator
@pytest.mark.parametrize("length", [3, 300])
def test_gradients_may_overflow_before_they_cancel(backend, length):
    signs = torch.tensor([[1, 1, -1], [1, -1, 1], [-1, 1, 1]])
    for dtype, large in [(torch.float32, 3e38), (torch.float64, 1.7e308)][: 2 - backend.is_gpu]:
        g = backend.put(torch.nn.functional.pad(signs.to(dtype), (0, length - 3)) * large)
        x = -5000 * torch.arange(length).to(g).expand(3, -1)
        for function in (partial(lanefold.cummax, indices=False), lanefold.logcumsumexp):
            found = pulled(partial(function, dim=1), x, g).cpu()
            torch.testing.assert_close(found[:, 0], found.new_full([3], large), rtol=2e-7, atol=0)
            assert not found[:, 1:].any()


@pytest.mark.either_emulator
def test_a_running_share_scales_down_a_sum_that_overflows(backend):
    x, g = torch.tensor([-3, 0, -1, -2.0]), torch.full([4], 1e38)
    g[1:] = 3e38
    right = pulled(partial(torch.logcumsumexp, dim=0), x.double(), g.double()).float()
    found = pulled(partial(lanefold.logcumsumexp, dim=0), backend.put(x), backend.put(g))
    torch.testing.assert_close(found.cpu(), right, rtol=5e-7, atol=0)


@pytest.mark.either_emulator
def test_terms_of_a_tangent_may_overflow_before_they_cancel(backend):
    big, top = 2.0**70, 2.0**127
    for function, x, step, right in [
        (lanefold.var, [1e20, -1e20, 1e20, -1e20], [1e20] * 4, 0),
        (lanefold.var, [1e20, 2e20, 4e20, -7e20], [1e20] * 4, 0),
        (lanefold.var, [big, -big, 0], [big + 2.0**50, big, -big], 2.0**120),
        (lanefold.prod, [big, big, 1], [big, 2.0**50 - big, 0], 2.0**120),
        (lambda x: lanefold.prod(x[1:], initial=x[0]), [big, big], [big, 2.0**50 - big], 2.0**120),
        (norm(0.5), [1, 1], [top, -top / 2], top),
        (norm(1), [1, 1, 1, 1], [top, -top / 2, top, -top / 2], top),
    ]:
        x, step = (torch.tensor(t, dtype=torch.float32, device=backend.device) for t in (x, step))
        assert jvp(function, (x,), (step,))[1].item() == pytest.approx(right, rel=5e-7, abs=0)


@pytest.mark.either_emulator
def test_a_float16_result_does_not_limit_a_gradient(backend):
    def gradient(function, x, dtype, g=1.0):
        leaf = torch.tensor(x, dtype=dtype, device=backend.device, requires_grad=True)
        result = function(leaf)
        return torch.autograd.grad(result, leaf, torch.full_like(result, g))[0].tolist()

    assert gradient(lanefold.std, [-6e4, 6e4], torch.half) == [-0.70703125, 0.70703125]
    assert gradient(norm(2), [6e4] * 4, torch.half) == [0.5] * 4
    halved = gains_of([2.0**15, 0, 0])
    assert gradient(halved, [1, 4, 0.5], torch.half, 0.25) == [0, 2**12, 2**15]
    assert gradient(partial(lanefold.mean, dtype=torch.half), [1] * 4, torch.float, 2**-24) == (
        [2**-26] * 4
    )
    assert gradient(partial(lanefold.cumsum, dtype=torch.half), [1] * 2, torch.float, 6e4) == (
        [12e4, 6e4]
    )


@pytest.mark.parametrize("rises", [False, True])
def test_a_long_log_sum_does_not_drift(backend, rises):
    length = backend.long if backend.emulated else 10**6
    x = torch.linspace(0, 20, length) if rises else torch.randn(length)
    leaf = backend.put(x).requires_grad_()
    [found] = torch.autograd.grad(lanefold.logcumsumexp(leaf, 0).sum(), leaf)
    weights = x.detach().double().exp()
    right = weights * (1 / weights.cumsum(0)).flip(0).cumsum(0).flip(0)
    torch.testing.assert_close(found.cpu().double(), right, rtol=9e-7, atol=0)


@on_cpu
@pytest.mark.parametrize("shape", [(), (64, 1), (20000,)], ids=str)
def test_a_broadcast_gradient_has_the_same_bits_on_any_threads(backend, shape):
    a, b = torch.rand(shape, requires_grad=True), torch.randn(64, 20000)
    initial = torch.tensor(0.5, requires_grad=True)
    found = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        h = lanefold.linear_recurrence(a, b, 1)
        sums = lanefold.sum(b.view(-1, 2), 1, initial=initial)
        found.append(torch.autograd.grad((h, sums), (a, initial), (b, b.view(-1, 2)[:, 0])))
    assert_same_bits(found[1], found[0])
    assert_same_bits(found[2], found[0])


def test_a_broadcast_gradient_is_rounded_once(backend):
    a = torch.ones((), dtype=torch.half, device=backend.device, requires_grad=True)
    b = a.new_tensor([[512, 0], [-512, 0], [1, 0]])
    h = lanefold.linear_recurrence(a, b, 1)
    assert torch.autograd.grad(h, a, torch.full_like(h, 512))[0] == 512


ROWS, LENGTH = 10, 4


@st.composite
def lines(draw, dtype):
    """Rows over all the exponents: each is scattered, or has a large common offset, or is tame."""
    limits = torch.finfo(dtype)
    reach = int(math.log2(limits.max) - 0.5)
    exponents = st.integers(-reach + 2, reach)
    torch.manual_seed(draw(st.integers(0, 10**6)))
    rows = []
    for _ in range(ROWS):
        row = (torch.rand(LENGTH).double() * 0.9 + 1) * (torch.randint(2, [LENGTH]) * 2 - 1)
        kind = draw(st.sampled_from(["scattered", "offset", "tame"]))
        if kind == "scattered":
            row *= torch.randint(-reach + 2, reach + 1, [LENGTH]).double().exp2()
        elif kind == "offset":
            row = (1.5 + row * limits.eps * draw(st.integers(0, 40))) * 2.0 ** draw(exponents)
            row *= draw(st.sampled_from([-1, 1]))
        row[
            draw(st.lists(st.integers(0, LENGTH - 1), max_size=3)) if draw(st.booleans()) else []
        ] = 0
        rows.append(row)
    return torch.stack(rows).clamp(-limits.max, limits.max).to(dtype)


OPERATORS = {
    **{op: {} for op in ("prod", "cumprod", "logsumexp", "logcumsumexp", "var", "std")},
    **{f"vector_norm {order}": {"ord": order} for order in (2, 3, 0.5, -2)},
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Each dtype costs an emulator kernels of its own.
every_dtype = pytest.mark.parametrize(
    ("backend", "dtype"),
    [(b, dtype) for b in BACKENDS for dtype in (DTYPES[:1] if b.emulated else DTYPES)],
    indirect=["backend"],
    ids=lambda value: getattr(value, "name", str(value)),
)


def examples(backend, dtype, count):
    return lambda run: settings(max_examples=2 if backend.is_gpu else 4, phases=[Phase.generate])(
        given(st.tuples(*[lines(dtype)] * count))(run)
    )


def check_tangent(tangent, gradient_of, steps, flushes):
    """Each result's tangent is the sum of its slopes times the steps."""
    right, sizes = [], []
    for t in range(len(tangent)):
        slopes = gradient_of([int(k == t) for k in range(len(tangent))])
        pairs = [
            (s, size, v)
            for (exact, sizes), step in zip(slopes, steps, strict=True)
            for s, size, v in zip(exact, sizes, step, strict=True)
        ]
        right.append(sum(s * v for s, _, v in pairs))
        sizes.append(sum(size * abs(v) for _, size, v in pairs))
    assert_near(tangent, right, sizes, flushes=flushes)


@pytest.mark.either_emulator
@every_dtype
@pytest.mark.parametrize("name", OPERATORS)
def test_any_gradient_and_tangent(backend, name, dtype):
    op, options = name.split()[0], OPERATORS[name]
    reference = partial(getattr(exact, op), **options)

    def function(x):
        return getattr(lanefold, op)(x, dim=1, **options).view(len(x), -1)

    def gradient(x, g):
        leaf = backend.put(x).clone().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, backend.put(g))[0].cpu()

    @examples(backend, dtype, 2)
    def run(drawn):
        x, steps = drawn
        tangents = jvp(function, (backend.put(x),), (backend.put(steps),))[1].cpu()
        g = steps[:, : tangents.shape[1]]
        found = gradient(x, g)
        for k in range(ROWS):
            row = numbers(x[k])
            assert_near(found[k], *reference(row, numbers(g[k])), flushes=backend.is_metal)
            check_tangent(
                tangents[k],
                lambda unit, row=row: [reference(row, unit)],
                [numbers(steps[k])],
                backend.is_metal,
            )
            if not backend.is_gpu:
                assert_same_bits(gradient(x[k : k + 1], g[k : k + 1])[0], found[k])

    run()


@pytest.mark.either_emulator
@every_dtype
def test_any_derivative_of_a_recurrence(backend, dtype):
    def function(a, b, initial):
        return lanefold.linear_recurrence(a, b, 1, initial=initial)

    @examples(backend, dtype, 4)
    def run(drawn):
        a, b, g, other = drawn
        point, steps = (a, b, other[:, 0]), (g, other, b[:, 1])
        leaves = [backend.put(x).clone().requires_grad_() for x in point]
        found = torch.autograd.grad(function(*leaves), leaves, backend.put(g))
        tangents = jvp(function, *(tuple(map(backend.put, xs)) for xs in (point, steps)))[1].cpu()
        for k in range(ROWS):
            reference = partial(
                exact.recurrence, numbers(a[k]), numbers(b[k]), numbers(other[k])[0]
            )
            for gradient, right in zip(found, reference(numbers(g[k])), strict=True):
                assert_near(gradient[k].view(-1).cpu(), *right, flushes=backend.is_metal)
            along = [numbers(step[k].view(-1)) for step in steps]
            check_tangent(tangents[k], reference, along, backend.is_metal)

    run()


@pytest.mark.either_emulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("op", ["cumprod", "linear_recurrence", "prod"])
def test_options_keep_the_range(backend, op, dtype):
    """Scaling gains by powers of two that cancel scales their gradients by the opposite ones."""
    scales = torch.tensor([-90, -90, 90, 90, 90, 90, -90, -90.0]).exp2()
    offsets, heads = backend.put(torch.tensor([0, 4, 4, 8])), backend.put(torch.arange(8) == 4)
    if op == "prod":
        choices = [{"offsets": offsets}, {"where": heads | ~heads}]
    else:
        choices = [{"offsets": offsets}, {"reset": heads}, {"reverse": True}, {}]
    x = torch.randn(3, 8, dtype=dtype)
    for options in choices:

        def gradient(x, options=options):
            a = backend.put(x).clone().requires_grad_()
            others = [torch.zeros_like(a)] if op == "linear_recurrence" else []
            h = getattr(lanefold, op)(a, *others, dim=1, initial=1.5, **options)
            ends = h if op == "prod" else h[:, [0, 4] if "reverse" in options else [3, 7]]
            return torch.autograd.grad(ends, a, torch.ones_like(ends))[0].cpu()

        torch.testing.assert_close(gradient(x * scales) * scales, gradient(x))


@pytest.mark.parametrize("shape", [(2, 1500, 1), (1, 701, 3), (2, 96, 32), (40, 8, 1)], ids=str)
@pytest.mark.either_emulator
def test_the_fused_backward_pass_is_the_transpose_of_the_tangent(backend, shape):
    def terms(xs, ys):
        return torch.cat([(x.conj() * y).real.flatten() for x, y in zip(xs, ys, strict=True)])

    for seed in range(2 if backend.is_gpu else 8):
        call = drawn_call(backend, "linear_recurrence", seed + sum(shape), torch.float32, shape)
        tensors = {name: x.to(backend.device) for name, x in call[0].items()}
        function, leaves = as_function_of_leaves(tensors, call[1])
        steps = tuple(map(torch.randn_like, leaves))
        results, tangents = jvp(function, tuple(leaves), steps)
        weights = list(map(torch.randn_like, results))
        backward = terms(torch.autograd.grad(function(*leaves), leaves, weights), steps)
        forward = terms(weights, tangents)
        assert (backward.sum() - forward.sum()).abs() <= 1e-5 * forward.abs().sum()
