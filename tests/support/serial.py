"""Plain serial loops that say what the options of scans and reductions mean."""

import math
from itertools import pairwise

import numpy as np
import torch

from tests.support.inputs import SPREADS
from tests.support.reference import NUMPY_FORMS


def to_array(x):
    """A number or tensor in NumPy, with floats as float64 and all else exact."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    wide = torch.complex128 if x.is_complex() else torch.float64
    return x.detach().cpu().to(wide if x.is_floating_point() or x.is_complex() else int).numpy()


def identity(op, dtype):
    if "max" not in op and "min" not in op:
        return 1 if "prod" in op or op == "all" else -math.inf if "log" in op else 0
    if dtype.is_floating_point:
        return math.inf if "min" in op else -math.inf
    if dtype == torch.bool:
        return int("min" in op)
    return torch.iinfo(dtype).max if "min" in op else torch.iinfo(dtype).min


def _step(op, state, where, x, gain, position):
    """The state and the position that it came from, after one more element."""
    if op in ("cummax", "cummin"):
        takes = (x >= state if op == "cummax" else x <= state) | (x != x)
        return np.where(takes, x, state), np.where(takes, position, where)
    if op == "linear_recurrence":
        return gain * state + x, where
    step = {"cumsum": np.add, "cumprod": np.multiply, "logcumsumexp": np.logaddexp}[op]
    return step(state, x), where


def scan(
    op,
    x,
    dim,
    *,
    a=1,
    reverse=False,
    exclusive=False,
    include_initial=False,
    initial=None,
    reset=None,
    offsets=None,
):
    """The values, their positions and the last state."""
    blank = identity(op, x.dtype)
    seed = to_array(blank if initial is None else initial)
    arrays = np.broadcast_arrays(to_array(x), to_array(a), to_array(0 if reset is None else reset))
    elements, gains, resets = (
        array.reshape(-1) if dim is None else np.moveaxis(array, dim, 0) for array in arrays
    )
    kind = np.result_type(elements, gains, seed)
    if offsets is None:
        borders, seeds = [0, len(elements)], [np.broadcast_to(seed, elements.shape[1:])]
    else:
        borders = offsets.tolist()
        ends = np.empty((len(borders) - 1, *elements.shape[1:]))
        ends_shape = np.moveaxis(ends, 0, dim or 0).shape
        seeds = np.moveaxis(np.broadcast_to(seed, ends_shape), dim or 0, 0)

    values, positions = np.zeros(elements.shape, kind), np.zeros(elements.shape, int)
    gains = np.where(resets, 0, gains)
    any_reset = resets.any(axis=tuple(range(1, resets.ndim))).tolist()
    states = np.zeros((len(seeds), *elements.shape[1:]), kind)
    for segment, (begin, end) in enumerate(pairwise(borders)):
        state, where = seeds[segment].astype(kind), -1
        for t in range(begin, end)[:: -1 if reverse else 1]:
            if any_reset[t]:
                state, where = np.where(resets[t], blank, state), np.where(resets[t], -1, where)
            before = state, where
            state, where = _step(op, state, where, elements[t], gains[t], t)
            values[t], positions[t] = before if exclusive else (state, where)
        states[segment] = state
    if include_initial:
        place = len(values) if reverse else 0
        values = np.insert(values, place, seeds[0][None], axis=0)
        positions = np.insert(positions, place, -1, axis=0)
    results = (
        array.reshape(x.shape) if dim is None else np.moveaxis(array, 0, dim)
        for array in (values, positions)
    )
    return *results, states[0] if offsets is None else np.moveaxis(states, 0, dim or 0)


def _fold(op, values, positions, dtype, correction):
    """One result, or two, from the elements that count."""
    if op in ("max", "min", "argmax", "argmin"):
        if len(values) == 0:
            return identity(op, dtype), -1
        chosen = (np.argmax if "max" in op else np.argmin)(values)
        return values[chosen], positions[chosen]
    if op in ("amax", "amin", "aminmax"):
        names = ["min", "max"] if op == "aminmax" else [op[1:]]
        return [getattr(np, name)(values, initial=identity(name, dtype)) for name in names]
    mean = values.sum() / len(values) if len(values) else math.nan
    if op in SPREADS:
        spread = np.square(values - mean).sum() / max(len(values) - correction, 0)
        return spread**0.5 if "std" in op else spread, mean
    return [mean if op == "mean" else (NUMPY_FORMS.get(op) or getattr(np, op))(values)]


def reduce(op, x, dims, *, keepdim=False, initial=None, where=None, ignore_nan=False, offsets=None):
    """The results, as `lanefold.op` orders them."""
    dims = sorted(d % x.dim() for d in dims)
    kept = [d for d in range(x.dim()) if d not in dims]
    borders = offsets.tolist() if offsets is not None else [0, math.prod(x.shape[d] for d in dims)]
    sizes = [len(borders) - 1 if d in dims else size for d, size in enumerate(x.shape)]
    shape = sizes if keepdim or offsets is not None else [sizes[d] for d in kept]
    elements, counts = np.broadcast_arrays(to_array(x), to_array(1 if where is None else where))
    counts = (counts != 0) & ~(ignore_nan & (elements != elements))
    seeds = None if initial is None else np.broadcast_to(to_array(initial), shape).reshape(sizes)

    results = []
    for index in np.ndindex(*sizes):
        line = tuple(slice(None) if d in dims else k for d, k in enumerate(index))
        begin, end = borders[index[dims[0]]], borders[index[dims[0]] + 1]
        positions = begin + np.flatnonzero(counts[line].reshape(-1)[begin:end])
        values = elements[line].reshape(-1)[positions]
        if seeds is not None:
            values, positions = np.append(seeds[index], values), np.append(-1, positions)
        results.append(_fold(op, values, positions, x.dtype, 1))
    columns = [np.array([result[k] for result in results]) for k in range(len(results[0]))]
    wanted = (
        columns[1:] if op.startswith("arg") else columns[:1] if op in ("var", "std") else columns
    )
    return [column.reshape(shape) for column in wanted]
