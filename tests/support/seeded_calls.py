"""Seeded calls with options, and their judgement against the serial loops."""

import math
import random

import lanefold
import numpy as np
import torch

from tests.support import serial
from tests.support.inputs import (
    COMPLEXES,
    DTYPES,
    FLOATS,
    SCANS,
    accepts,
    draw,
    exact_factors,
    refilled,
)
from tests.support.reference import as_tuple

ALL_SCANS = [*SCANS, "linear_recurrence"]
UNSEEDED = ["mean", "var", "std", "var_mean", "std_mean", "vector_norm", "any", "all"]
UNSEEDED += ["count_nonzero"]


def takes(op, dtype):
    if op == "linear_recurrence":
        return dtype in FLOATS + COMPLEXES
    return dtype in FLOATS if op == "logsumexp" else accepts(op, dtype)


class Drawer(random.Random):
    """Draws the parts of a call. Its seed decides them all."""

    def __init__(self, seed, backend, op):
        super().__init__(f"{op} {seed}")
        torch.manual_seed(seed)
        self.backend, self.op = backend, op
        self.dtypes = [
            dtype
            for dtype in DTYPES + FLOATS + COMPLEXES
            if backend.has(dtype) and takes(op, dtype)
        ]

    def chance(self, probability):
        return self.random() < probability

    def shape(self):
        """A shape and its long dim: rows or columns, of one tile or chunk or of many."""
        longest = self.choice([6, 70, 700, 3000 if self.backend.emulated else 40_000])
        length = self.randint(1, longest) * self.choice([1, 1, 16]) % (longest + 1) or 16
        few = longest > 700
        outer = self.choice([[], [2], [3, 1]] + [[2, 3], [37]] * (not few))
        inner = self.choice([[], [], [], [2], [3]] + [[4, 2], [32], [67], [96]] * (not few))
        return [*outer, length, *inner], len(outer)

    def strided(self, x):
        """The same values, often in another layout."""
        if x.dim() == 0 or self.chance(0.6):
            return x
        if self.chance(0.5):
            order = self.sample(range(x.dim()), x.dim())
            return x.permute(order).contiguous().movedim(list(range(x.dim())), order)
        return torch.cat([x[..., :1], x], -1)[..., 1:]

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        if self.chance(0.5):
            return list(shape)
        return [size if self.chance(0.6) else 1 for size in shape][self.randint(0, 1) :]

    def values(self, shape, dtype):
        x = draw(self.op, shape, dtype)
        if "prod" in self.op and x.is_floating_point():  # so that none leaves the range
            return x.sign() * x.abs() ** 0.1
        return x

    def mask(self, shape, shares):
        return self.strided(torch.rand(self.broadcast(shape)) < self.choice(shares))

    def offsets(self, length):
        count = self.choice([1, 2, 5, min(length, 300)])
        cuts = [round(length * self.random() ** self.choice([1, 4])) for _ in range(count - 1)]
        borders = sorted([0, length, *cuts, *self.choice([[], [0], [length] * 2])])
        return torch.tensor(borders, dtype=self.choice([torch.int32, torch.int64]))

    def initial(self, shape, dtype):
        if self.chance(0.3):
            return self.values((), dtype).item()
        return self.strided(self.values(self.broadcast(shape), dtype))

    def gain(self, shape, dtype):
        if self.chance(0.2):
            return self.uniform(-1, 1)
        sizes = self.broadcast(shape)
        a = torch.where(torch.rand(sizes) < 0.01, 0, 1 - torch.rand(sizes) ** 8 * 2)
        if dtype.is_complex and self.chance(0.7):
            return self.strided(torch.polar(a, torch.rand(sizes)).to(dtype))
        return self.strided(a.to(dtype.to_real()))

    def scan(self, shape=None, dim=None, dtype=None):
        """The input, the dim and the options."""
        shape, dim = self.shape() if shape is None else (shape, dim)
        dtype = dtype or self.choice(self.dtypes)
        if self.chance(0.15) and math.prod(shape) < 40_000:
            dim = None
        length = math.prod(shape) if dim is None else shape[dim]
        ends = [] if dim is None else shape[:dim] + shape[dim + 1 :]
        options = {"reverse": self.chance(0.5)}
        segments = self.choice([None, "reset", "offsets"])
        if segments == "reset":
            options["reset"] = self.mask(shape, [2 / length, 0.05, 0.5])
        elif segments == "offsets":
            options["offsets"] = self.offsets(length)
            ends.insert(dim or 0, len(options["offsets"]) - 1)
        if self.chance(0.5):
            whole = segments is None and dim is not None and self.chance(0.6)
            options["include_initial" if whole else "exclusive"] = True
        if self.chance(0.5):
            options["initial"] = self.initial(ends, dtype)
        if self.op == "linear_recurrence":
            options["a"] = self.gain(shape, dtype)
        return self.strided(self.values(shape, dtype)), dim, options

    def reduction(self, shape=None, dim=None, dtype=None):
        """The input, the dims and the options."""
        shape, dim = self.shape() if shape is None else (shape, dim)
        dtype = dtype or self.choice(self.dtypes)
        x, dims, options = self.values(shape, dtype), [dim], {"keepdim": self.chance(0.3)}
        if self.chance(0.4):
            options["offsets"] = self.offsets(shape[dim])
            if math.prod(shape) // shape[dim] * len(options["offsets"]) > 3000:
                options["offsets"] = torch.tensor([0, 0, shape[dim] // 3, shape[dim]])
        else:
            dims += [d for d in range(len(shape)) if d != dim and self.chance(0.3)]
        if self.chance(0.6):
            options["where"] = self.mask(shape, [1 / shape[dim], 0.5, 0.95])
        if dtype.is_floating_point and self.chance(0.4):
            options["ignore_nan"] = True
            x = x.masked_fill(torch.rand(shape) < 0.2, torch.nan)
        if self.op not in UNSEEDED and self.chance(0.5):
            ends = list(
                torch.empty(shape).sum(dims, options["keepdim"] or "offsets" in options).shape
            )
            if "offsets" in options:
                ends[dim] = len(options["offsets"]) - 1
            options["initial"] = self.initial(ends, dtype)
        return self.strided(x), dims, options


def call(op, x, dim, a=None, **options):
    """`lanefold.op`, with the gain as a keyword."""
    arguments = (x,) if a is None else (a, x)
    return as_tuple(getattr(lanefold, op)(*arguments, dim=dim, **options))


def run(backend, op, x, dim, **options):
    def put(value):
        return (
            backend.put(value) if torch.is_tensor(value) and value.is_cpu and value.dim() else value
        )

    moved = {name: put(value) for name, value in options.items()}
    if torch.is_tensor(mask := moved.get("reset", moved.get("where"))) and mask.dim() == 0:
        moved["reset" if "reset" in moved else "where"] = mask.to(backend.device)
    return tuple(result.cpu() for result in call(op, backend.put(x), dim, **moved))


def magnitudes(options):
    return {k: abs(v) if k in ("a", "initial") else v for k, v in options.items()}


def assert_within(actual, right, scale, steps):
    """One rounding to the result's type, and `steps` of the accumulator's, relative to `scale`."""
    assert tuple(actual.shape) == np.shape(right)
    result = serial.to_array(actual)
    if not (actual.is_floating_point() or actual.is_complex()) or steps == 0:
        np.testing.assert_array_equal(result, right)
        return
    kind = torch.finfo(actual.dtype)
    relative = kind.eps + steps * min(kind.eps, torch.finfo(torch.float32).eps)
    finite = np.isfinite(right)
    np.testing.assert_array_equal(result[~finite], np.asarray(right)[~finite])
    assert (np.abs(result - right) <= relative * np.abs(scale) + kind.tiny)[finite].all()


def steps_of(op, length, dtype):
    """How many roundings add up. Each factor rounds, and so does each step of a float64 loop."""
    if "max" in op or "min" in op:
        return 0
    serial_too = (
        "prod" in op or op == "linear_recurrence" or dtype in (torch.float64, torch.complex128)
    )
    return 8 + (2 * length if serial_too else 2 * math.log2(length + 1))


def with_exact_twin(op, x, options, length):
    """A call with its steps. Many steps could hide a lost factor, so it recurs with exact ones."""
    yield x, options, steps_of(op, length, x.dtype)
    if ("prod" in op or op == "linear_recurrence") and x.dtype in FLOATS + COMPLEXES:

        def signs(like):
            if not torch.is_tensor(like):
                return -1.0
            return refilled(like, lambda count: torch.randint(2, (count,)) * 2 - 1)

        exact = {k: signs(v) if k in ("a", "initial") else v for k, v in options.items()}
        yield exact_factors(x, length) if "prod" in op else signs(x), exact, 1


def check_scan(backend, op, x, dim, options, **further):
    for trial in with_exact_twin(op, x, options, x.numel() if dim is None else x.shape[dim]):
        _check_scan(backend, op, dim, *trial, further)


def check_reduction(backend, op, x, dims, options):
    for trial in with_exact_twin(op, x, options, math.prod(x.shape[d] for d in dims)):
        _check_reduction(backend, op, dims, *trial)


@np.errstate(all="ignore")
def _check_scan(backend, op, dim, x, options, steps, further):
    results = list(run(backend, op, x, dim, **options, **further))
    values, positions, state = serial.scan(op, x, dim, **options)
    scales = values, None, state
    if op == "logcumsumexp":
        scales = [
            np.maximum(abs(scale), 1) + abs(serial.to_array(x)).max(initial=0)
            for scale in (values, values, state)
        ]
    elif x.is_floating_point() or x.is_complex():
        scales = serial.scan(op, x.abs(), dim, **magnitudes(options))
    assert_within(results[0], values, scales[0], steps)
    if further.get("return_state"):
        last = results.pop()
        if last.itemsize > x.itemsize >= 4 and results[0].dtype != torch.int64:
            last = last.to(x.dtype)  # the CPU's float64, which is judged as float32 is
        assert_within(last, state, scales[2], steps)
    assert len(results) == (2 if "cumm" in op and further.get("indices", True) else 1)
    if len(results) == 2:
        assert_within(results[1], positions, None, 0)


@np.errstate(all="ignore")
def _check_reduction(backend, op, dims, x, options, steps):
    results = run(backend, op, x, dims, **options)
    rights = scales = serial.reduce(op, x, dims, **options)
    if op in ("sum", "nansum", "mean", "var_mean", "std_mean") and results[0].dtype != torch.int64:
        scales = [*rights[:-1], serial.reduce(op, x.abs(), dims, **magnitudes(options))[-1]]
    elif op == "logsumexp":
        scales = [np.maximum(abs(rights[0]), 1)]
    for result, right, scale in zip(results, rights, scales, strict=True):
        assert_within(result, right, scale, steps)
