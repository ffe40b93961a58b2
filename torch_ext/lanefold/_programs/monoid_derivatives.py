"""The derivatives of `scan` and `reduce`. A reduction is the last state of a scan.

With h[t] = combine(h[t - 1], x[t]), the tangent of h is a linear recurrence whose gains are the
slopes of `combine` in its left operand. The gradient of h is the adjoint of that recurrence.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.call import Call, Change, Fold, Operands
from lanefold._programs.chain_rule import elementwise, needs_no_care, times, total, with_care
from lanefold._programs.expressions import Expr, Function, slopes, widened
from lanefold._programs.recurrences import Route, solve
from lanefold._programs.source import rounded
from lanefold._programs.transforms import is_followed, split_duals
from lanefold._transfer import to_device

# The values of a slope, with its expression if they are that expression's. None is zero.
Slope = tuple[Tensor, Expr | None] | None
# Entry (k, i) is the slope of result i in input k.
Matrix = Callable[[int, int], Slope]


def _transposed(matrix: Matrix) -> Matrix:
    return lambda i, k: matrix(k, i)


def _wide(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


@cache
def _in_float32(combine: Function) -> Function:
    dtypes = tuple(map(widened, combine.dtypes))
    return replace(combine, inputs=dtypes * 2, dtypes=dtypes)


@cache
def _jacobian(function: Function) -> list[list[Expr | None]]:
    """Entry [k][i] is the slope of result i in input k."""
    return [slopes(function.results, k) for k in range(len(function.inputs))]


@cache
def _groups(combine: Function) -> list[list[int]]:
    """The floating fields, in groups that feed one another. Each comes after all that it feeds."""
    fields = [k for k, dtype in enumerate(combine.dtypes) if dtype.is_floating_point]
    feeds = {j: {j, *(i for i in fields if _jacobian(combine)[j][i])} for j in fields}
    for i in fields:
        for j in fields:
            if i in feeds[j]:
                feeds[j] |= feeds[i]
    reaches = sorted({*map(frozenset, feeds.values())}, key=lambda fed: (len(fed), sorted(fed)))
    return [[j for j in fields if feeds[j] == fed] for fed in reaches]


class MonoidDerivatives:
    """Its tensors have the folded dims as one. `careful` chooses a product from chain_rule.py."""

    def __init__(self, call: Call, operands: Operands, fold: Fold, careful: bool) -> None:
        assert call.combine is not None
        self.call, self.combine, self.fold = call, call.combine, fold
        self.careful, self.count, self.shape = careful, len(call.identity), operands.shape()
        self.device = operands.inputs[0].device
        rank = len(self.shape)
        self.dims = sorted(d % rank for d in call.dim or range(rank)) if rank > 0 else []
        self.tail = list(range(-len(self.dims), 0))

        self.sources = [_wide(x) for x in operands.inputs]
        masks = [self.sources.pop()] if call.is_masked(operands) else []
        fields = [*map(self._evaluate_map, rounded(call.map))] if call.map else self.sources
        if call.options.get("ignore_nan"):
            masks += [x == x for x in fields if x.is_floating_point()]
        self.fields = [self._lined(x.expand(self.shape)) for x in fields]
        self.kept = self._lined(reduce(torch.logical_and, masks)) if masks else None
        reset = None if operands.flags is None else self._lined(operands.flags)
        dim = self.dims[0] if len(self.dims) == 1 else rank - len(self.dims)
        self.route = Route(dim, call.options.get("reverse", False), reset, operands.offsets)
        self.lags = call.options.get("exclusive") or call.options.get("include_initial")

        self.end_shape = list(self.fields[0].shape)
        if operands.offsets is None:
            del self.end_shape[dim]
        else:
            self.end_shape[dim] = operands.offsets.shape[0] - 1
        self.given_end_shape = self.end_shape
        if call.keepdim and operands.offsets is None:
            self.given_end_shape = [
                1 if d in self.dims else size for d, size in enumerate(self.shape)
            ]
        self.initial = [
            self._as_end(x.to(f.dtype)) for x, f in zip(operands.initial, self.fields, strict=False)
        ]

    def _lined(self, x: Tensor) -> Tensor:
        if len(self.dims) == 1:
            x = x.reshape((1,) * (len(self.shape) - x.dim()) + x.shape)
            return x.expand([size if d in self.dims else -1 for d, size in enumerate(self.shape)])
        x = x.expand(self.shape).movedim(self.dims, self.tail)
        return x.unsqueeze(-1).flatten(-1 - len(self.dims))

    def _unlined(self, x: Tensor) -> Tensor:
        if len(self.dims) == 1:
            return x
        x = x.reshape([*x.shape[:-1], *(self.shape[d] for d in self.dims)])
        return x.movedim(self.tail, self.dims)

    def _as_end(self, x: Tensor) -> Tensor:
        return to_device(x, self.device).expand(self.given_end_shape).reshape(self.end_shape)

    def _evaluate_map(self, expr: Expr) -> Tensor:
        numbers = self.call.numbers[self.combine.numbers :]
        return elementwise(expr, self.sources.__getitem__, numbers, self.device)

    def _slope(self, function: Function, k: int, i: int, evaluate: Callable[..., Tensor]) -> Slope:
        if (expr := _jacobian(function)[k][i]) is None:
            return None
        return evaluate(with_care(expr, function.results) if self.careful else expr), expr

    def _row_times(self, matrix: Matrix, row: int, vector: Sequence[Change]) -> Change:
        def product(x: Tensor, factor: Tensor, expr: Expr | None) -> Tensor:
            if expr is not None and expr == expr.like(1):
                return x
            return times(factor, x) if self.careful and not needs_no_care(expr) else factor * x

        pairs = ((x, matrix(row, i)) for i, x in enumerate(vector) if x is not None)
        return total(product(x, *slope) for x, slope in pairs if slope)

    @cached_property
    def _has_before(self) -> Tensor | None:
        """Where `combine` was called, as something came before. None is everywhere."""
        if self.initial and self.route.reset is None:
            return None
        kept = self.kept
        if kept is None:
            kept = self._lined(torch.ones((), dtype=torch.bool, device=self.device))
        if self.route.reset is not None:
            kept = torch.broadcast_tensors(kept, self.route.reset)[0]
        has_initial = torch.ones((), dtype=torch.bool, device="cpu") if self.initial else None
        found: Tensor = ops.cummax.values(
            kept, initial=has_initial, exclusive=True, indices=False, **self.route._asdict()
        )
        return found

    @cached_property
    def _before(self) -> Sequence[Tensor]:
        (dim, reverse, reset, offsets), numbers = self.route, self.call.numbers
        combine, options = _in_float32(self.combine), {"reverse": reverse, "exclusive": True}
        call = Call("scan", combine, None, numbers, self.call.identity, [dim], False, options)
        inputs = self.fields if self.kept is None else [*self.fields, self.kept]
        before = self.fold(call, Operands(inputs, self.initial, reset, offsets))
        if self._has_before is None or not is_followed(before):
            return before
        # Slopes at the identity are not used, but a NaN among them would reach other derivatives.
        return [torch.where(self._has_before, *x) for x in zip(before, self.fields, strict=True)]

    def _evaluate_combine(self, expr: Expr) -> Tensor:
        def operand(k: int) -> Tensor:
            return self._before[k] if k < self.count else self.fields[k - self.count]

        return elementwise(expr, operand, self.call.numbers, self.device)

    def _gain(self, k: int, i: int) -> Slope:
        """The slope in the left operand. An element that is left out passes that on as it is."""
        slope = self._slope(self.combine, k, i, self._evaluate_combine)
        if self.kept is None or (slope is None and i != k):
            return slope
        values = slope[0] if slope else self.fields[k].new_zeros(())
        return torch.where(self.kept, values, float(i == k)), None

    def _in_element(self, k: int, i: int) -> Slope:
        return self._slope(self.combine, self.count + k, i, self._evaluate_combine)

    def _through_element(self, matrix: Matrix, row: int, vector: Sequence[Change]) -> Change:
        """An element with nothing before it becomes the state as it is."""
        found, direct = self._row_times(matrix, row, vector), vector[row]
        if (mask := self._has_before) is None or found is direct:
            return found
        return torch.where(mask, 0 if found is None else found, 0 if direct is None else direct)

    def _recur(
        self,
        gain: Matrix,
        groups: Iterable[list[int]],
        route: Route,
        terms: tuple[Sequence[Change], Sequence[Change], Sequence[Change]],
    ) -> tuple[list[Change], list[Change]]:
        """Solves h = gain (h + early) + late from `initial`, which are the three `terms`.

        It returns what the gain multiplies at each position, and the last h.
        """
        early, late, initial = terms
        states, last = list(early), list(initial)
        for group in groups:
            biases = [total([self._row_times(gain, j, states), late[j]]) for j in group]
            if all(x is None for x in (*biases, *(initial[j] for j in group))):
                continue
            dtype = reduce(torch.promote_types, (self.fields[j].dtype for j in group))
            zero = torch.zeros((), dtype=dtype, device=self.device)

            def filled(x: Change, zero: Tensor = zero) -> Tensor:
                return zero if x is None else x.to(zero.dtype)

            exprs = [_jacobian(self.combine)[j][i] for j in group for i in group]
            solution = solve(
                [[filled((gain(j, i) or [None])[0]) for i in group] for j in group],
                [filled(x).expand(self.fields[0].shape) for x in biases],
                [filled(initial[j]).expand(self.end_shape) for j in group],
                route,
                self.fold,
                self.careful and not all(map(needs_no_care, exprs)),
            )
            for j, before, end in zip(group, *solution, strict=True):
                states[j], last[j] = total([before, early[j]]), end
        return states, last

    def _sort(self, gradients: Sequence[Change]) -> tuple[list[Change], list[Change], list[Change]]:
        """The gradients of the states after and before each element, and of the last state."""
        none: list[Change] = [None] * self.count
        wide = [None if g is None else _wide(g) for g in gradients]
        if self.call.op == "reduce":
            return none, none, [None if g is None else self._as_end(g) for g in wide]
        shown, last = wide[: self.count], wide[self.count :] or list(none)
        for k, g in enumerate(shown):
            if g is not None and self.call.options.get("include_initial"):
                g, of_state = ops._split_off_state(g, *self.route[:2])
                last[k] = total([last[k], of_state])
            shown[k] = None if g is None else self._lined(g)
        return (none, shown, last) if self.lags else (shown, none, last)

    def gradients(self, gradients: Sequence[Change], wanted: Sequence[bool]) -> list[Change]:
        """Those of the inputs that are wanted, then of the initial values, to be summed."""
        (dim, reverse, reset, offsets), map = self.route, self.call.map
        resets = reset if reset is None else ops._adjoint_reset(reset, dim, reverse)
        back, groups = Route(dim, not reverse, resets, offsets), _groups(self.combine)
        of_states, of_initial = self._recur(cache(self._gain), groups, back, self._sort(gradients))
        found = [
            self._through_element(self._in_element, j, of_states) if map or wanted[j] else None
            for j in range(self.count)
        ]
        found = [None if g is None else self._unlined(g) for g in found]
        if map:

            def in_source(k: int, i: int) -> Slope:
                return self._slope(map, k, i, self._evaluate_map)

            sources = range(len(self.sources))
            found = [self._row_times(in_source, k, found) if wanted[k] else None for k in sources]
        kept = None if self.kept is None else self._unlined(self.kept)
        found = [g if g is None or kept is None else torch.where(kept, g, 0) for g in found]
        found += [None] * (len(wanted) - len(self.initial) - len(found))
        for g in of_initial[: len(self.initial)]:
            if g is not None and reset is not None:
                g = ops._unless_reset(g, reset, dim, reverse)
            found.append(None if g is None else g.reshape(self.given_end_shape))
        return found

    def tangents(self) -> list[Change]:
        """Those of the results and of the last state, for operands that are dual."""
        none: list[Change] = [None] * self.count
        self.fields, steps = split_duals(self.fields)
        self.initial, of_initial = split_duals(self.initial)
        gain, in_element = _transposed(cache(self._gain)), _transposed(self._in_element)
        steps = [self._through_element(in_element, i, steps) for i in range(self.count)]
        if self.kept is not None:
            steps = [None if x is None else torch.where(self.kept, x, 0) for x in steps]
        groups = reversed(_groups(self.combine))
        before, last = self._recur(gain, groups, self.route, (none, steps, of_initial or none))

        def shown(i: int) -> Change:
            if (x := before[i]) is None or (end := last[i]) is None:
                return None
            if self.call.options.get("include_initial"):
                parts = [x, end.unsqueeze(self.route.dim)]
                return torch.cat(parts[::-1] if self.route.reverse else parts, self.route.dim)
            x = x if self.lags else total([self._row_times(gain, i, before), steps[i]])
            return None if x is None else self._unlined(x)

        ends = [None if x is None else x.reshape(self.given_end_shape) for x in last]
        return ends if self.call.op == "reduce" else [*map(shown, range(self.count)), *ends]
