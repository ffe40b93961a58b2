"""Functions that users might write, and the loop that says what folding them gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch


@dataclass(frozen=True)
class Monoid:
    combine: Callable
    identity: tuple
    draw: Callable  # from a shape to the fields


def _join(a, b):
    """Intervals that are not adjacent give (-2, -1), and so does whatever that joins."""
    joined = (a[1] == b[0]) & (a[0] >= 0)
    begin, end = torch.where(joined, a[0], -2), torch.where(joined, b[1], -1)
    return tuple(
        torch.where(a[0] == a[1], b[k], torch.where(b[0] == b[1], a[k], x))
        for k, x in enumerate((begin, end))
    )


def _multiply(a, b):
    return tuple(a[i] * b[j] + a[i + 1] * b[2 + j] for i in (0, 2) for j in (0, 1))


def _unimodular(shape):
    """These have determinant 1, so a product that wraps never dies away."""
    p, q = torch.randint(-3, 4, (2, *shape), dtype=torch.int32)
    return 1 + p * q, p, q, torch.ones_like(p)


def _softmax(a, b):
    top = torch.maximum(a[0], b[0])
    return top, a[1] * (a[0] - top).exp() + b[1] * (b[0] - top).exp()


def _rotate(a, b):
    w, x, y, z = a
    return (
        w * b[0] - x * b[1] - y * b[2] - z * b[3],
        w * b[1] + x * b[0] + y * b[3] - z * b[2],
        w * b[2] - x * b[3] + y * b[0] + z * b[1],
        w * b[3] + x * b[2] - y * b[1] + z * b[0],
    )


def _mixed(a, b):
    """A recurrence, with a tag that the last true flag sets, a count that wraps, and that flag."""
    return a[0] * b[0], b[0] * a[1] + b[1], torch.where(b[4], b[2], a[2]), a[3] + b[3], a[4] | b[4]


def _draw_mixed(shape):
    flag = torch.rand(shape) < 0.2
    gain = torch.randint(-1, 2, shape).half()
    count = torch.randint(0, 256, shape, dtype=torch.uint8)
    return (
        gain,
        torch.randint(-4, 5, shape).float(),
        torch.randint(2**40, shape) * flag,
        count,
        flag,
    )


def _normal(count):
    return lambda shape: tuple(torch.randn(count, *shape) * 0.7)


INTERVALS = Monoid(_join, (0, 0), None)
MATRICES = Monoid(_multiply, (1, 0, 0, 1), _unimodular)
MIXED = Monoid(_mixed, (1, 0, 0, 0, False), _draw_mixed)
RECURRENCE = Monoid(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (1.0, 0.0), _normal(2))
REAL_MATRICES = Monoid(_multiply, (1, 0, 0, 1), _normal(4))
SOFTMAX = Monoid(_softmax, (-math.inf, 0.0), _normal(2))
QUATERNIONS = Monoid(_rotate, (1, 0, 0, 0), _normal(4))


def loop(monoid, xs, dim, *, reverse=False, initial=None, reset=None, where=None, offsets=None):
    """What is before each element, what is after it, and the last state of each line or segment."""
    if offsets is not None:
        parts = []
        for k, (begin, end) in enumerate(pairwise(offsets.tolist())):
            *fields, mask = (
                None if x is None else x.expand(xs[0].shape).narrow(dim, begin, end - begin)
                for x in (*xs, where)
            )
            seed = initial and [x.select(dim, k) for x in initial]
            parts.append(loop(monoid, fields, dim, reverse=reverse, initial=seed, where=mask))
        return [
            tuple(join([part[which][j] for part in parts], dim) for j in range(len(xs)))
            for which, join in enumerate((torch.cat, torch.cat, torch.stack))
        ]

    def select(mask, a, b):
        return [torch.where(mask, x, y) for x, y in zip(a, b, strict=True)]

    def at(mask, t, otherwise):
        return torch.tensor(otherwise) if mask is None else mask.expand(xs[0].shape).select(dim, t)

    shape = xs[0].sum(dim).shape
    empty = [x.new_full(shape, e) for x, e in zip(xs, monoid.identity, strict=True)]
    state = [
        torch.as_tensor(s).to(e.dtype).expand(shape)
        for s, e in zip(initial or empty, empty, strict=True)
    ]
    holds, before, after = torch.tensor(initial is not None), [], []
    for t in range(xs[0].shape[dim])[:: -1 if reverse else 1]:
        x, kept = [field.select(dim, t) for field in xs], at(where, t, True)
        state, holds = select(at(reset, t, False), empty, state), holds & ~at(reset, t, False)
        before.append(state)
        state = select(kept, select(holds, monoid.combine(select(holds, state, x), x), x), state)
        holds = holds | kept
        after.append(state)

    def stacked(states):
        fields = zip(*states[:: -1 if reverse else 1], strict=True)
        return tuple(torch.stack(field, dim) for field in fields) or tuple(xs)

    return stacked(before), stacked(after), tuple(state)


def moved(backend, value):
    """A tensor, or those of a tuple or dict, on a back end."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, backend.put, value)


def assert_same(actual, expected, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerance)
