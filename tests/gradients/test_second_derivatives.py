"""A second derivative that fits its dtype is found, even where the first does not fit."""

import math
from functools import partial

import lanefold
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from tests.options.test_under_transforms import as_function_of_leaves, drawn
from tests.support.backends import BACKENDS
from tests.support.marks import on_cpu
from tests.support.reference import assert_same_bits
from tests.support.seeded_calls import ALL_SCANS

HESSIANS = {
    "double backward": lambda f: partial(torch.autograd.functional.hessian, f),
    "vectorized": lambda f: partial(torch.autograd.functional.hessian, f, vectorize=True),
    "reverse over reverse": lambda f: jacrev(jacrev(f)),
    "forward over reverse": lambda f: jacfwd(jacrev(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
    "forward over forward": lambda f: jacfwd(jacfwd(f)),
}
PRODUCTS = [
    lanefold.prod,
    lambda x: lanefold.prod(x[1:], initial=x[0]),
    lambda x: lanefold.cumprod(x, 0)[-1],
    lambda x: lanefold.cumprod(x[1:], 0, initial=x[0], reverse=True, include_initial=True)[0],
    lambda x: lanefold.linear_recurrence(x, torch.zeros_like(x), 0, initial=1.0)[-1],
    lambda x: lanefold.linear_recurrence(x, x * x.new_tensor([1, 0, 0]), 0)[-1],
]
# Each dtype costs an emulator kernels of its own.
both_widths = pytest.mark.parametrize(
    ("backend", "dtype"),
    [(b, d) for b in BACKENDS for d in [torch.float32, torch.float64][: 1 if b.is_gpu else 2]],
    indirect=["backend"],
    ids=lambda value: getattr(value, "name", str(value)),
)


@pytest.mark.either_emulator
@both_widths
@pytest.mark.parametrize("way", HESSIANS)
def test_the_hessian_of_three_factors_holds_the_third(backend, dtype, way):
    large = 1e20 if dtype == torch.float32 else 1e200
    for a, b, c in [(0, large, large), (1 / large, 1e-5 / large, 5), (large, large**-1.5, large)]:
        x = torch.tensor([a, b, c], dtype=dtype, device=backend.device)
        right = x.new_tensor([[0, c, b], [c, 0, a], [b, a, 0]])
        for function in PRODUCTS:
            torch.testing.assert_close(HESSIANS[way](function)(x), right, rtol=5e-7, atol=0)


def second_derivatives(function, x, g, v):
    """Of sum(g * function(x)), along v: for x in three ways, and for g."""

    def gradient(x, g):
        return vjp(function, x)[1](g)[0]

    of_x, of_g = vjp(gradient, x, g)[1](v)
    forward = jvp(lambda x: gradient(x, g), (x,), (v,))[1]
    of_tangent = vjp(lambda x: jvp(function, (x,), (v,))[1], x)[1](g)[0]
    return of_x, forward, of_tangent, of_g


def norm(library, order):
    return partial(library.vector_norm, ord=order)


# Each is ours, stock's, and the power of x in proportion to which it grows.
HOMOGENEOUS = {
    "prod": (lanefold.prod, torch.prod, 4),
    "var": (lanefold.var, torch.var, 2),
    "std": (lanefold.std, torch.std, 1),
    **{f"{p}-norm": (norm(lanefold, p), norm(torch.linalg, p), 1) for p in (2, 3, 0.5, -2)},
}


@pytest.mark.either_emulator
@both_widths
@pytest.mark.parametrize("name", [*HOMOGENEOUS, "logsumexp"])
def test_powers_of_two_only_scale_a_second_derivative(backend, dtype, name):
    ours, stock, degree = HOMOGENEOUS.get(name, (lanefold.logsumexp, torch.logsumexp, None))
    reach = 100 if dtype == torch.float32 else 900
    exponents = torch.cartesian_prod(*[torch.arange(-1, 2.0).double() * reach] * 3)
    ex, eg, ev = exponents[:, :, None].unbind(1)
    ex, degree = (ex * 0, 0) if degree is None else (ex / max(degree - 2, 1), degree)
    scales = [(degree - 2) * ex + eg + ev] * 3 + [((degree - 1) * ex + ev)[:, 0]]
    takes_complex = name in ("prod", "2-norm", "3-norm") and not backend.is_gpu
    for kind in [dtype, dtype.to_complex()][: 1 + takes_complex]:
        wide = torch.promote_types(kind, torch.float64)
        x, v = torch.tensor([[1.5, -0.75, 2, 1], [1, 0.5, -2, 3]], dtype=wide)[:, None].repeat(
            1, len(ex), 1
        )
        if kind.is_complex:
            x, v = x + v * 0.5j, v - x * 1j
        g = torch.ones_like(stock(x, dim=1))
        rights = second_derivatives(partial(stock, dim=1), x, g, v)
        point = (x * ex.exp2(), g * eg[:, 0].exp2(), v * ev.exp2())
        point = [backend.put(t.to(kind if t.is_complex() else dtype)) for t in point]
        founds = second_derivatives(partial(ours, dim=1), *point)
        for found, right, scale in zip(founds, rights, scales, strict=True):
            fits = (scale.abs() <= reach).view(-1)
            found, tolerance = found.cpu()[fits] / scale[fits].exp2(), 16 * torch.finfo(dtype).eps
            torch.testing.assert_close(
                found, right[fits], rtol=0, atol=tolerance * right.abs().max().item()
            )


@pytest.mark.either_emulator
def test_a_running_log_sum_takes_changes_of_any_size(backend):
    x, g, v = torch.tensor([[1.5, -0.75, 2, 1], [1, 2, -1, 3], [1, 0.5, -2, 3]]).double()

    def stock(x):
        return x.exp().cumsum(0).log()

    rights = second_derivatives(stock, x, g, v)
    for eg, ev in [(100, -100), (-100, 100), (0, 120), (120, 0), (0, -100)]:
        point = (backend.put(t.float()) for t in (x, g * 2.0**eg, v * 2.0**ev))
        founds = second_derivatives(partial(lanefold.logcumsumexp, dim=0), *point)
        for found, right, scale in zip(founds, rights, [eg + ev] * 3 + [ev], strict=True):
            torch.testing.assert_close(found.cpu().double() / 2.0**scale, right, rtol=0, atol=2e-6)


@pytest.mark.either_emulator
def test_a_variance_has_no_curve_along_a_common_step(backend):
    x = torch.tensor([1e20, -1e20, 3e20], device=backend.device)
    along = partial(torch.autograd.functional.hvp, lanefold.var, x)
    assert along(torch.full_like(x, 1e20))[1].tolist() == [0, 0, 0]
    torch.testing.assert_close(along(x)[1], x.new_tensor([0, -2e20, 2e20]), rtol=0, atol=4e13)


@pytest.mark.either_emulator
def test_one_dominant_element_keeps_its_small_curvature(backend):
    for ours, stock, x in [
        (lanefold.logsumexp, partial(torch.logsumexp, dim=0), [1, -13, -15]),
        (norm(lanefold, 2), norm(torch.linalg, 2), [3, 2**-10, 2**-11]),
        (norm(lanefold, 3), norm(torch.linalg, 3), [3, 2**-6, 2**-7]),
    ]:
        x = torch.tensor(x, dtype=torch.float32)
        right = jacrev(grad(stock))(x.double()).float()
        found = jacrev(grad(ours))(backend.put(x)).cpu()
        torch.testing.assert_close(found, right, rtol=2e-6, atol=0)


CURVED = ["cumprod", "linear_recurrence", "prod", "logsumexp", "var_mean", "std", "vector_norm"]


@on_cpu
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("op", [*CURVED, "sum", "amax"])
def test_every_way_agrees_with_any_options(backend, op):
    for seed in range(12 if op in ALL_SCANS else 4):
        function, leaves = as_function_of_leaves(*drawn(backend, op, seed, shape=(2, 3, 1)))
        parts = [torch.view_as_real(x) if x.is_complex() else x for x in leaves]

        def loss(flat, function=function, leaves=leaves, parts=parts):
            pieces = flat.split([part.numel() for part in parts])
            values = [
                (torch.complex(piece[::2], piece[1::2]) if x.is_complex() else piece).view(x.shape)
                for x, piece in zip(leaves, pieces, strict=True)
            ]
            return sum(torch.real((y * (y.conj() + 1)).sum()) for y in function(*values))

        flat = torch.cat([part.detach().flatten() for part in parts])
        steps = torch.eye(len(flat)).double() * 1e-6
        right = (vmap(grad(loss))(flat + steps) - vmap(grad(loss))(flat - steps)) / 2e-6
        for way in list(HESSIANS.values())[2:]:
            torch.testing.assert_close(way(loss)(flat), right, rtol=1e-5, atol=1e-5)


@on_cpu
@pytest.mark.parametrize("op", CURVED)
def test_third_derivatives(backend, op):
    for seed in (0, 1, 3):
        function, leaves = as_function_of_leaves(*drawn(backend, op, seed))

        def gradients(*leaves, function=function):
            results = function(*leaves)
            return torch.autograd.grad(results, leaves, results, create_graph=True)

        assert torch.autograd.gradgradcheck(gradients, leaves, fast_mode=True)


@on_cpu
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)], ids=str)
def test_batched_gradients_of_whole_tensors(backend, shape):
    def loss(a, b, initial):
        h = lanefold.linear_recurrence(a, b, None, initial=initial)
        return lanefold.prod(h, initial=initial) + lanefold.cumprod(b).sum()

    gradients = grad(loss, (0, 1, 2))
    batches = torch.rand(2).double(), torch.rand(2, *shape), torch.rand(2)
    for k, batch in enumerate(batches):
        points = [[x[n if j == k else 0] for j, x in enumerate(batches)] for n in range(2)]
        right = [torch.stack(xs) for xs in zip(*(gradients(*p) for p in points), strict=True)]
        in_dims = tuple(0 if j == k else None for j in range(3))
        found = vmap(gradients, in_dims)(*points[0][:k], batch, *points[0][k + 1 :])
        torch.testing.assert_close(list(found), right, rtol=1e-5, atol=0)


@on_cpu
@pytest.mark.parametrize("op", ["sum", "mean", "var", "logsumexp", "linear_recurrence"])
def test_double_backward_has_the_same_bits_on_any_threads(backend, op):
    x, v = torch.randn(2, 200000)
    a = torch.tensor(0.5, requires_grad=True)
    x.requires_grad_()
    found = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        y = lanefold.linear_recurrence(a, x, 0) if op in ALL_SCANS else getattr(lanefold, op)(x)
        g = torch.ones_like(y, requires_grad=True)
        [gradient] = torch.autograd.grad(y, x, g, create_graph=True)
        found.append(torch.autograd.grad(gradient, a if op in ALL_SCANS else g, v))
    assert_same_bits(found[1], found[0])
    assert_same_bits(found[2], found[0])


@on_cpu
def test_a_broadcast_start_of_log_sums_has_the_same_bits_on_any_threads(backend):
    x, initial = torch.randn(100000, 2), torch.tensor(0.5)
    hessian = HESSIANS["double backward"](lambda h: lanefold.logcumsumexp(x, 1, initial=h).sum())
    torch.set_num_threads(1)
    alone = hessian(initial)
    torch.set_num_threads(3)
    assert_same_bits(hessian(initial), alone)


@on_cpu
def test_a_result_may_be_overwritten_before_its_tangent_is_differentiated(backend):
    x = torch.tensor([2.0, 3, 5], requires_grad=True)
    with forward_ad.dual_level():
        y = lanefold.cumprod(forward_ad.make_dual(x, torch.ones(3)), 0).add_(1)
        tangent = forward_ad.unpack_dual(y).tangent
    assert torch.autograd.grad(tangent[-1], x)[0].tolist() == [8, 7, 5]


@on_cpu
@pytest.mark.slow
def test_a_compiled_hessian_keeps_the_range(backend):
    def function(x):
        return lanefold.prod(x) + lanefold.cumprod(x, 0)[-1]

    compiled = torch.compile(jacrev(grad(function)), fullgraph=True, backend="aot_eager")
    assert math.isclose(compiled(torch.tensor([0, 1e20, 1e20]))[0, 1], 2e20, rel_tol=5e-7)


# The gradients of these do not vary with x.
FLAT = {
    "sum": lanefold.sum,
    "nansum": lanefold.nansum,
    "amax": lanefold.amax,
    "max": lambda x: lanefold.max(x, 0).values,
    "var_mean": lambda x: lanefold.var_mean(x)[1] * 3,
    "recurrence": lambda x: lanefold.linear_recurrence(0.0, x, 0).sum(),
    "prod": lambda x: lanefold.prod(torch.ones(2), initial=x[0]),
    "cumprod": lambda x: lanefold.cumprod(torch.ones(2), 0, initial=x[0])[-1],
}


@pytest.mark.parametrize("name", FLAT)
def test_a_constant_gradient_has_no_edge_to_the_input(name):
    p, w = torch.tensor([0.0, 4, 16], requires_grad=True), torch.tensor(3.0, requires_grad=True)
    x = p.sqrt()
    (g,) = torch.autograd.grad(w * FLAT[name](x), x, create_graph=True)
    g.square().sum().backward()
    assert p.grad is None
    assert w.grad == 2 * g.square().sum() / w


@pytest.mark.parametrize("order", [1, math.inf, -math.inf])
def test_the_signs_of_a_norm_pass_on_no_nan(order):
    p, w = torch.tensor([0.0, 4, 16], requires_grad=True), torch.tensor(3.0, requires_grad=True)
    x = p.sqrt()
    (g,) = torch.autograd.grad(w * lanefold.vector_norm(x, order), x, create_graph=True)
    g.square().sum().backward()
    assert (p.grad == 0).all()


@pytest.mark.parametrize("name", ["sum", "nansum", "amax", "max"])
def test_small_slopes_outlive_changes_in_place(name):
    x, w = torch.tensor([1.0, 2, 4], requires_grad=True), torch.tensor(3.0, requires_grad=True)
    given = w.clone()
    (g,) = torch.autograd.grad(FLAT[name](x), x, given, create_graph=True)
    with torch.no_grad():
        x.neg_()
        given.zero_()
    (g * torch.tensor([1, 10, 100])).sum().backward()
    assert w.grad == (111 if "sum" in name else 100)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_hessian_over_several_dims(strategy):
    x = torch.tensor([[1.0, 2], [3, 4]])
    hessian = partial(torch.autograd.functional.hessian, inputs=x, vectorize=True)
    found = hessian(lanefold.prod, outer_jacobian_strategy=strategy)
    assert torch.equal(found, hessian(torch.prod))
