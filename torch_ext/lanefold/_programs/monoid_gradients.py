"""The gradients of `scan` and `reduce`. A reduction is a scan of which only the last state is used.

With h[t] = combine(h[t - 1], x[t]), the gradient of h is a linear recurrence from the other end,
whose gains are the slopes of `combine` in its left operand.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.chain_rule import elementwise, needs_no_care, times, with_care
from lanefold._programs.expressions import Expr, Function, slopes, widened
from lanefold._programs.recurrences import Path, solve
from lanefold._programs.source import rounded
from lanefold._transfer import to_device

Gradient = Tensor | None


def _total(terms: Sequence[Gradient]) -> Gradient:
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def _wide(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


@cache
def _in_float32(combine: Function) -> Function:
    return replace(
        combine,
        inputs=tuple(map(widened, combine.inputs)),
        dtypes=tuple(map(widened, combine.dtypes)),
    )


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
    reaches = sorted(
        {frozenset(fed) for fed in feeds.values()}, key=lambda fed: (len(fed), sorted(fed))
    )
    return [[j for j in fields if feeds[j] == fed] for fed in reaches]


class MonoidGradients:
    """Its tensors have the folded dims as one. `fold` and `scan` are the differentiable calls.

    `careful` chooses between the two kinds of product in chain_rule.py.
    """

    def __init__(
        self,
        call: Call,
        operands: Operands,
        fold: Callable[[Call, Operands], Sequence[Tensor]],
        scan: Callable[..., Any],
        careful: bool,
    ) -> None:
        assert call.combine is not None
        self.call, self.combine, self.fold, self.scan = call, call.combine, fold, scan
        self.careful, self.count = careful, len(self.combine.results)
        self.shape = torch.broadcast_tensors(*operands.inputs)[0].shape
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
        dim = self.dims[0] - rank if len(self.dims) == 1 else -1
        self.path = Path(dim, call.options.get("reverse", False), reset, operands.offsets)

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
            x = x[(None,) * (len(self.shape) - x.dim())]
            return x.expand([size if d in self.dims else -1 for d, size in enumerate(self.shape)])
        return (
            x.expand(self.shape)
            .movedim(self.dims, self.tail)
            .unsqueeze(-1)
            .flatten(-1 - len(self.dims))
        )

    def _unlined(self, x: Tensor) -> Tensor:
        if len(self.dims) == 1:
            return x
        return x.reshape([*x.shape[:-1], *(self.shape[d] for d in self.dims)]).movedim(
            self.tail, self.dims
        )

    def _as_end(self, x: Tensor) -> Tensor:
        return to_device(x, self.device).expand(self.given_end_shape).reshape(self.end_shape)

    def _evaluate_map(self, expr: Expr) -> Tensor:
        numbers = self.call.numbers[self.combine.numbers :]
        return elementwise(expr, self.sources.__getitem__, numbers, self.device)

    def _in_kind(self, slope: Expr, function: Function) -> Expr:
        """A slope of `function`, with the kind of product that was asked for."""
        return with_care(slope, function.results) if self.careful else slope

    def _product(self, slope: Expr | None, factor: Tensor, gradient: Tensor) -> Tensor:
        """`factor` has the values of `slope`."""
        if factor.dim() == 0 and slope is not None and slope == slope.like(1):
            return gradient
        if self.careful and not (factor.dim() == 0 and needs_no_care(slope)):
            return times(factor, gradient)
        return factor * gradient

    @cached_property
    def _has_before(self) -> Tensor | None:
        """Where `combine` was called, as something came before. None is everywhere."""
        if self.initial and self.path.reset is None:
            return None
        kept = self.kept
        if kept is None:
            kept = self._lined(torch.ones((), dtype=torch.bool, device=self.device))
        if self.path.reset is not None:
            kept = torch.broadcast_tensors(kept, self.path.reset)[0]
        seed = torch.ones((), dtype=torch.bool, device="cpu") if self.initial else None
        found: Tensor = ops.cummax.values(
            kept, initial=seed, exclusive=True, indices=False, **self.path.keywords()
        )
        return found

    @cached_property
    def _before(self) -> Sequence[Tensor]:
        options = {"reverse": self.path.reverse, "exclusive": True}
        call = Call(
            "scan",
            _in_float32(self.combine),
            None,
            self.call.numbers,
            self.call.identity,
            [self.path.dim],
            False,
            options,
        )
        inputs = self.fields if self.kept is None else [*self.fields, self.kept]
        before = self.fold(call, Operands(inputs, self.initial, self.path.reset, self.path.offsets))
        if self._has_before is None or not torch.is_grad_enabled():
            return before
        # Slopes at the identity are not used, but a NaN among them would reach a second derivative.
        return [
            torch.where(self._has_before, a, x) for a, x in zip(before, self.fields, strict=True)
        ]

    def _slope(self, k: int, i: int) -> Tensor | None:
        """Of field i of `combine`, in its input k."""
        expr = _jacobian(self.combine)[k][i]
        if expr is None:
            return None

        def operand(k: int) -> Tensor:
            return self._before[k] if k < self.count else self.fields[k - self.count]

        return elementwise(
            self._in_kind(expr, self.combine), operand, self.call.numbers, self.device
        )

    def _gain(self, j: int, i: int) -> Tensor | None:
        """An element that is left out passes each field on as it is."""
        slope = self._slope(j, i)
        if self.kept is None or (slope is None and i != j):
            return slope
        return torch.where(
            self.kept, self.fields[j].new_zeros(()) if slope is None else slope, float(i == j)
        )

    def _times(
        self, slope: Callable[[int, int], Tensor | None], k: int, g: Sequence[Gradient]
    ) -> Gradient:
        terms: list[Gradient] = []
        for i, gradient in enumerate(g):
            if gradient is not None and (factor := slope(k, i)) is not None:
                terms.append(self._product(_jacobian(self.combine)[k][i], factor, gradient))
        return _total(terms)

    def _sort(
        self, gradients: Sequence[Gradient]
    ) -> tuple[list[Gradient], list[Gradient], list[Gradient]]:
        """The gradients of what is after each element and before it, and of the last state."""
        none: list[Gradient] = [None] * self.count
        wide = [None if g is None else _wide(g) for g in gradients]
        if self.call.op == "reduce":
            return none, none, [None if g is None else self._as_end(g) for g in wide]
        shown, last = wide[: self.count], wide[self.count :] or list(none)
        if self.call.options.get("include_initial"):
            for k, g in enumerate(shown):
                if g is not None:
                    total, shown[k] = self.path.back().split_first(g)
                    last[k] = _total([last[k], total.squeeze(self.path.dim)])
        shown = [None if g is None else self._lined(g) for g in shown]
        lags = self.call.options.get("exclusive") or self.call.options.get("include_initial")
        return (none, shown, last) if lags else (shown, none, last)

    def _of_states(self, gradients: Sequence[Gradient]) -> tuple[list[Gradient], list[Gradient]]:
        """The whole gradient of the state after each element, and that of the initial value."""
        of_after, of_before, of_last = self._sort(gradients)
        of_states, back = list(of_after), self.path.back()
        of_initial: list[Gradient] = [None] * self.count
        gain = cache(self._gain)
        for group in _groups(self.combine):
            pushes = [_total([self._times(gain, j, of_states), of_before[j]]) for j in group]
            lasts = [of_last[j] for j in group]
            if all(g is None for g in (*pushes, *lasts)):
                continue
            zero = self.fields[group[0]].new_zeros(
                (), dtype=reduce(torch.promote_types, (self.fields[j].dtype for j in group))
            )

            def filled(
                x: Gradient, shape: Sequence[int] | None = None, zero: Tensor = zero
            ) -> Tensor:
                x = zero if x is None else x.to(zero.dtype)
                return x if shape is None else x.expand(shape)

            gains = [_jacobian(self.combine)[j][i] for j in group for i in group]
            later, first = solve(
                [[filled(gain(j, i)) for i in group] for j in group],
                [filled(push, self.fields[0].shape) for push in pushes],
                [filled(last, self.end_shape) for last in lasts],
                back,
                self.scan,
                self.careful and not all(map(needs_no_care, gains)),
            )
            for j, g, of_start in zip(group, later, first, strict=True):
                of_states[j], of_initial[j] = _total([g, of_after[j]]), of_start
        return of_states, of_initial

    def _through_map(self, k: int, of_fields: Sequence[Gradient]) -> Gradient:
        """The gradient of input k of the map."""
        assert self.call.map is not None
        return _total(
            [
                self._product(slope, self._evaluate_map(self._in_kind(slope, self.call.map)), g)
                for slope, g in zip(_jacobian(self.call.map)[k], of_fields, strict=True)
                if slope and g is not None
            ]
        )

    def __call__(self, gradients: Sequence[Gradient], wanted: Sequence[bool]) -> list[Gradient]:
        """Those of the inputs that are wanted, then of the initial values, to be summed."""
        of_states, of_initial = self._of_states(gradients)
        of_fields: list[Gradient] = []
        for j, g in enumerate(of_states):
            if not (self.call.map or wanted[j]):
                of_fields.append(None)
                continue
            found = self._times(self._slope, self.count + j, of_states)
            if self._has_before is not None and found is not g:
                found = torch.where(
                    self._has_before, 0 if found is None else found, 0 if g is None else g
                )
            of_fields.append(found)

        kept = None if self.kept is None else self._unlined(self.kept)
        of_inputs = [None if g is None else self._unlined(g) for g in of_fields]
        if self.call.map:
            of_inputs = [
                self._through_map(k, of_inputs) if wanted[k] else None
                for k in range(len(self.sources))
            ]
        result = [g if g is None or kept is None else torch.where(kept, g, 0) for g in of_inputs]
        result += [None] * (len(wanted) - len(self.initial) - len(result))
        for g in of_initial[: len(self.initial)]:
            if g is not None and self.path.reset is not None:
                g = torch.where(self.path.split_first(self.path.reset)[0].any(self.path.dim), 0, g)
            result.append(None if g is None else g.reshape(self.given_end_shape))
        return result
