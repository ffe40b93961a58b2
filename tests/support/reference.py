"""What a result must be: stock's shapes and dtypes, and values within the documented bounds."""

import math
import warnings

import numpy as np
import torch

from tests.support.inputs import SCANS, SELECTIONS, SPREADS, exact_factors
from tests.support.inputs import stock as stock_function

NUMPY_FORMS = {
    "logcumsumexp": np.logaddexp.accumulate,
    "logsumexp": np.logaddexp.reduce,
    "vector_norm": np.linalg.norm,
}


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def bits(x):
    return torch.empty(x.numel(), dtype=x.dtype).copy_(x.detach().flatten()).view(torch.uint8)


def assert_same_bits(actual, expected):
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (a.dtype, a.numel()) == (b.dtype, b.numel())
        assert torch.equal(bits(a), bits(b))


def assert_equal(actual, expected):
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, check_device=False)


def _one_dim(op, x, dim):
    """`x` with its folded dims as one, which stock takes for every operator, and that dim."""
    if op in SCANS or x.dim() == 0:
        return x, dim if op in SCANS else 0
    given = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    folded = sorted(d % x.dim() for d in given)
    first = x.dim() - len(folded)
    return x.movedim(folded, list(range(first, x.dim()))).flatten(first), -1


def _extended(op, x, dim, correction):
    """The results in extended precision, each with the scale that its error is measured against."""
    wide = x.cdouble() if x.is_complex() else x.double()
    values = np.atleast_1d(wide.numpy()).astype(np.clongdouble if x.is_complex() else np.longdouble)
    if op not in SPREADS:
        fold = NUMPY_FORMS.get(op) or getattr(np, op)
        if op.startswith("log"):  # the largest element, plus the log of the sum against it
            largest = (np.maximum.accumulate if op in SCANS else np.max)(values, axis=dim)
            right = fold(values, axis=dim)
            return [(right, abs(largest) + (right - largest))]
        return [(fold(values, axis=dim), fold(np.abs(values), axis=dim))]
    # Even in extended precision, a common offset would round the mean too much.
    spread = getattr(np, op[:3])(values - values.take([0], dim), axis=dim, ddof=correction)
    mean = _extended("mean", x, dim, None) if op.endswith("mean") else []
    return [(spread, spread), *mean]


def _check_close(backend, op, actual, stock, right, scale, length):
    if actual.is_complex():
        # A complex factor rounds in both parts, so the modulus is the scale of each.
        for part in ("real", "imag"):
            parts = (getattr(value, part) for value in (actual, stock, right))
            _check_close(backend, op, *parts, scale, 2 * length)
        return
    kind = torch.finfo(actual.dtype)
    right, scale = (np.reshape(a, actual.shape) for a in (right, scale))
    rounded = torch.from_numpy(np.array(right, dtype=np.float64)).to(actual.dtype)
    finite = rounded.isfinite()
    assert_equal(actual[~finite], rounded[~finite])

    # In units of the last place of the scale.
    fraction, exponent = np.frexp(scale)
    unit = np.maximum(np.ldexp(np.ceil(fraction), exponent - 1), kind.tiny) * kind.eps

    def error(result):
        distance = np.abs(result.double().numpy() - right) / unit
        return np.max(np.asarray(distance)[finite.numpy()], initial=0)

    accumulator = min(kind.eps, torch.finfo(torch.float32).eps) / kind.eps
    if not backend.is_gpu:
        allowed = max(4, 2 * np.nan_to_num(error(stock), nan=0, posinf=0))
    else:
        # No tree here is shallower than log2(n), or than 4.
        steps = length if "prod" in op else max(math.log2(length + 1), 4)
        allowed = 0.5 + 2 * steps * accumulator
    assert error(actual) <= allowed


def check(backend, op, x, dim, *, keepdim=None, dtype=None, correction=None):
    """Runs `lanefold.op` and judges its results."""
    options = {"dtype": dtype, "correction": correction}
    options = {name: value for name, value in options.items() if value is not None}
    whole = op in ("max", "min") and dim is None
    where = {} if whole else {"dim": dim} if keepdim is None else {"dim": dim, "keepdim": keepdim}
    before = x.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of empty folds, and no degrees of freedom
        results = as_tuple(backend.run(op, x, **where, **options))
        assert_same_bits(x, before)

        cast = x if dtype is None else x.to(dtype)
        flat, flat_dim = _one_dim(op, cast, dim)
        stocks = as_tuple(stock_function(op)(flat, dim=flat_dim, **options))[: 1 if whole else 2]
        shape = x.shape if op in SCANS else x.sum(dim, keepdim=bool(keepdim) and not whole).shape
        assert [(r.shape, r.dtype) for r in results] == [(shape, s.dtype) for s in stocks]
        assert all(result.is_contiguous() for result in results)
        stocks = [stock.reshape(shape) for stock in stocks]

        inexact = results[0].is_floating_point() or results[0].is_complex()
        if not inexact or op in (*SELECTIONS, "cummax", "cummin") or x.numel() == 0:
            assert_equal(results, stocks)
            return
        length = flat.shape[flat_dim] if flat.dim() else 1
        flat = flat.to(results[0].dtype) if op == "logsumexp" else flat
        extended = _extended(op, flat, flat_dim, 1 if correction is None else correction)
        for result, stock, (right, scale) in zip(results, stocks, extended, strict=True):
            _check_close(backend, op, result, stock, right, scale, length)

        # The bound on a long product is so wide that a lost factor could hide in it.
        if "prod" in op and x.dtype == results[0].dtype:
            factors = exact_factors(x, length)
            right = _extended(op, *_one_dim(op, factors, dim), None)[0][0]
            right = torch.tensor(right.astype(complex if x.is_complex() else float))
            assert_equal(
                backend.run(op, factors, **where, **options), right.to(x.dtype).view(shape)
            )
