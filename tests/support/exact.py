"""Derivatives in extended precision and with no end to the range, as plain loops over one line.

Each gives the gradient of sum(g * result), and the same over magnitudes, which bounds the error.
"""

import torch
from mpmath import MPContext

mp = MPContext()
mp.prec = 200


def numbers(x):
    return [mp.convert(value) for value in x.tolist()]


def _adjoint(a, b, initial, g):
    h, later = [initial], 0
    for gain, bias in zip(a, b, strict=True):
        h.append(gain * h[-1] + bias)
    of_a, of_b = [], []
    for t in reversed(range(len(a))):
        of_b.insert(0, later + g[t])
        of_a.insert(0, of_b[0] * mp.conj(h[t]))
        later = mp.conj(a[t]) * of_b[0]
    return of_a, of_b, [later]


def recurrence(a, b, initial, g):
    """For a, for b and for the initial value."""
    sizes = _adjoint([*map(abs, a)], [*map(abs, b)], abs(initial), [*map(abs, g)])
    return list(zip(_adjoint(a, b, initial, g), sizes, strict=True))


def cumprod(x, g):
    return recurrence(x, [0] * len(x), 1, g)[0]


def prod(x, g):
    return cumprod(x, [0] * (len(x) - 1) + g)


def logsumexp(x, g):
    """The error of an exponential grows with its argument."""
    gaps = [value - max(x) for value in x]
    weights = [mp.exp(gap) if gap > -5000 else 0 for gap in gaps]
    slopes = [g[0] * weight / sum(weights) for weight in weights]
    return slopes, [abs(s) * (1 - gap / 8) if s else 0 for s, gap in zip(slopes, gaps, strict=True)]


def logcumsumexp(x, g):
    parts = [logsumexp(x[: t + 1], [g[t]]) for t in range(len(x))]
    return [[sum(part[k][i] for part in parts[i:]) for i in range(len(x))] for k in range(2)]


def _spread(x, g, root):
    centred = [mp.fsum(value - other for other in x) / len(x) for value in x]
    variance = sum(value**2 for value in centred) / (len(x) - 1)
    scale = 2 if not root else 1 / mp.sqrt(variance) if variance else 0
    slopes = [g[0] * scale * value / (len(x) - 1) for value in centred]
    return slopes, [max(map(abs, slopes))] * len(x)


def var(x, g):
    return _spread(x, g, root=False)


def std(x, g):
    return _spread(x, g, root=True)


def vector_norm(x, g, ord=2):
    if not any(x) or (ord < 0 and not all(x)):
        return [0] * len(x), [0] * len(x)
    power = mp.mpf(ord)
    norm = sum(abs(value) ** power for value in x) ** (1 / power)
    slopes = [g[0] * mp.sign(v) * (abs(v) / norm) ** (power - 1) if v else 0 for v in x]
    return slopes, [abs(slope) * max(1, abs(power) / 2) for slope in slopes]


def assert_near(found, right, sizes, ulps=8, flushes=False):
    """Within `ulps` of the sum over magnitudes, wherever that fits the dtype."""
    limits = torch.finfo(found.dtype)
    ulps = 1 if limits.bits == 16 else ulps
    least = limits.tiny * (4 if flushes else ulps * limits.eps)
    for k, (value, exact, size) in enumerate(zip(found.tolist(), right, sizes, strict=True)):
        if size < limits.max * (1 - ulps * limits.eps):
            allowed = ulps * limits.eps * size + least
            assert abs(value - exact) <= allowed, (k, found, mp.nstr(exact, 17))
