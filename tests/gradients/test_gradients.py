"""Derivatives of `lanefold.X`: backward, double backward, forward mode, and under torch.func."""

import math

import lanefold
import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from tests.support.inputs import DIFFERENTIABLE, SCANS, TAKE_DTYPE, stock
from tests.support.marks import on_cpu
from tests.support.reference import as_tuple, assert_equal
from tests.support.seeded_calls import Drawer


def inexact(op, **keywords):
    """The operator as a function with only its differentiable results."""

    def function(x):
        results = as_tuple(getattr(lanefold, op)(x, **keywords))
        return tuple(result for result in results if result.dtype != torch.int64)

    return function


def with_derivative(op):
    """An operator with the same first result that every supported torch can differentiate."""
    return "amin" if op == "aminmax" else op


def check_derivatives(function, x):
    x.requires_grad_()
    assert torch.autograd.gradcheck(
        function, x, check_forward_ad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@on_cpu
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_against_finite_differences(backend, op):
    x = torch.randn(2, 3, 2, dtype=torch.float64)
    check_derivatives(inexact(op, dim=1), x)
    if op not in SCANS:
        check_derivatives(inexact(op, dim=(0, -1), keepdim=True), x)
        check_derivatives(inexact(op), x)
    if "var" not in op and "std" not in op:
        check_derivatives(inexact(op, dim=0), torch.tensor(0.7, dtype=torch.float64))


@on_cpu
@pytest.mark.parametrize("op", TAKE_DTYPE)
def test_complex_numbers_and_zeros(backend, op):
    check_derivatives(inexact(op, dim=1), torch.randn(2, 5, dtype=torch.complex128))
    check_derivatives(inexact(op, dim=0, dtype=torch.complex128), torch.randn(3).double())
    check_derivatives(inexact(op, dim=1), torch.tensor([[3, 0, 5, 0], [2, 4, 0, 7]]).double())


@on_cpu
@pytest.mark.parametrize("order", [0, 1, 2, 3.5, -1, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_norms(backend, order, dtype):
    check_derivatives(inexact("vector_norm", ord=order, dim=1), torch.randn(2, 4, dtype=dtype))


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.either_emulator
def test_gradients_are_stocks_in_float64(backend, op, dtype):
    x = (torch.randperm(3 * 80).view(3, 80) / 256 + 0.5).to(dtype)
    wide = x.double().requires_grad_()
    ours = backend.put(x).requires_grad_()
    result = inexact(op, dim=1)(ours)[0]
    right = as_tuple(stock(with_derivative(op))(wide, dim=1))[0]
    weights = torch.rand(right.shape).to(dtype)
    result.backward(backend.put(weights))
    right.backward(weights.double())
    assert ours.grad.dtype == dtype
    tolerance = (2 if dtype == torch.bfloat16 else 32) * torch.finfo(dtype).eps
    assert (ours.grad.cpu().double() - wide.grad).abs().max() <= tolerance * wide.grad.abs().max()


@pytest.mark.parametrize(
    ("function", "x", "right"),
    [
        (lambda x: lanefold.logcumsumexp(x, 0)[-1], [-math.inf, 0, 0], [0, 0.5, 0.5]),
        (lambda x: lanefold.logsumexp(x, 0), [-math.inf, -math.inf], [0, 0]),
        (lanefold.prod, [1e-30, 1e-30], [1e-30, 1e-30]),
        (lambda x: lanefold.cumprod(x, 0).sum(), [3, 0, 5, 0], [1, 18, 0, 0]),
        (lanefold.amax, [1, 4, 4, 2], [0, 0.5, 0.5, 0]),
        (lanefold.nansum, [1, math.nan], [1, 0]),
        (lanefold.std, [3, 3, 3], [0, 0, 0]),
        (lanefold.vector_norm, [0, 0], [0, 0]),
    ],
)
def test_hard_gradients(backend, function, x, right):
    x = torch.tensor(x, dtype=torch.float32, device=backend.device, requires_grad=True)
    function(x).backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor(right).float(), rtol=2e-7, atol=0)


@on_cpu
def test_a_long_reign_of_one_maximum_loses_no_gradient(backend):
    x = torch.arange(5000.0, 0, -1, requires_grad=True)
    g = torch.ones(5000).index_fill(0, torch.tensor(0), 2**24)
    [found] = torch.autograd.grad(lanefold.cummax(x, 0).values, x, g)
    assert found[0] == 2**24 + 5000  # as 2^24 + 4999 rounds
    assert not found[1:].any()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.either_emulator
def test_a_running_extreme_passes_on_each_change_alone(backend, seed):
    """Each result copies a source, which its value names. An infinity must reach no other."""
    drawer = Drawer(seed, backend, "cummax")
    names = iter(torch.randperm(200).float() + 1)
    drawer.values = lambda shape, dtype: torch.tensor(
        [next(names) for _ in range(math.prod(shape))]
    ).view(shape)
    x, dim, options = drawer.scan([2, 9, 2], 1, torch.float32)
    options |= {"return_state": drawer.chance(0.5), "indices": drawer.chance(0.5)}
    options = {k: backend.put(v) if torch.is_tensor(v) else v for k, v in options.items()}
    leaves = [backend.put(x)]
    if torch.is_tensor(options.get("initial")):
        leaves.append(options.pop("initial"))

    def function(x, *initial):
        given = {"initial": initial[0]} if initial else {}
        results = as_tuple(lanefold.cummax(x, dim, **options, **given))
        return torch.cat([r.flatten() for r in results if r.is_floating_point()])

    def spiked(x):
        small = torch.randint_like(x, 1, 9)
        return small.masked_fill(torch.rand_like(x) < 0.2, math.inf)

    results, pull = vjp(function, *leaves)
    copies = results[:, None] == torch.cat([x.flatten() for x in leaves])
    g, tangents = spiked(results), tuple(map(spiked, leaves))
    right = g[:, None].where(copies, 0).sum(0)
    assert_equal(torch.cat([x.flatten() for x in pull(g)]), right)
    live = [x.clone().requires_grad_() for x in leaves]
    assert_equal(
        torch.cat([x.flatten() for x in torch.autograd.grad(function(*live), live, g)]), right
    )
    changes = torch.cat([x.flatten() for x in tangents]).where(copies, 0).sum(1)
    assert_equal(jvp(function, tuple(leaves), tangents)[1], changes)


@on_cpu
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_function_transforms_compose(backend, op):
    def scalar(function):
        return lambda x: as_tuple(function(x, dim=-1))[0].square().sum()

    ours, theirs = scalar(getattr(lanefold, op)), scalar(stock(with_derivative(op)))
    x = torch.randn(3, 2, 4, dtype=torch.float64)
    right = torch.stack([torch.autograd.functional.jacobian(theirs, one) for one in x])
    torch.testing.assert_close(vmap(grad(ours))(x), right)
    torch.testing.assert_close(jvp(ours, (x[0],), (x[1],))[1], (right[0] * x[1]).sum())
    hessian = torch.autograd.functional.hessian(theirs, x[0])
    torch.testing.assert_close(jacfwd(jacrev(ours))(x[0]), hessian)


def test_a_sum_keeps_no_tensor_and_others_notice_changes():
    leaf = torch.ones(3, requires_grad=True)
    x = leaf * 2
    total, product = lanefold.cumsum(x, 0), lanefold.prod(x)
    x.add_(1)
    total.mul_(2).sum().backward(retain_graph=True)
    assert_equal(leaf.grad, torch.tensor([12.0, 8, 4]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_out_has_no_gradient():
    with pytest.raises(RuntimeError, match=r"out=|not implemented"):
        lanefold.sum(torch.ones(3, requires_grad=True), out=torch.empty(())).backward()


def test_a_batch_of_gradients_of_an_extreme_state():
    x = torch.tensor([2.0, 1.0], requires_grad=True)
    state = lanefold.cummax(x, 0, return_state=True)[-1]
    (found,) = torch.autograd.grad(state, x, torch.tensor([1.0, 3.0]), is_grads_batched=True)
    assert found.tolist() == [[1, 0], [3, 0]]


@pytest.mark.parametrize("op", ["cumprod", "logcumsumexp"])
def test_a_bool_initial_value_counts_as_a_number(op):
    x = torch.rand(5000, requires_grad=True)
    found, expected = (
        torch.autograd.grad(getattr(lanefold, op)(x, 0, initial=one, exclusive=True).sum(), x)
        for one in (torch.tensor(True), 1.0)
    )
    torch.testing.assert_close(found, expected)


def test_an_exclusive_product_keeps_a_tiny_gradient_of_its_state():
    x = torch.tensor([1e30, 1.0], requires_grad=True)
    state = lanefold.cumprod(x, 0, exclusive=True, return_state=True)[1]
    (found,) = torch.autograd.grad(state, x, state.new_tensor(1e-60))
    assert found[1] == pytest.approx(1e-30, rel=1e-6, abs=0)
