"""The derivatives of `map_reduce`. Those in the mapped tensor come from the built-in reduction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lanefold._programs.call import Call, Change, Fold, Operands, shard_step
from lanefold._programs.chain_rule import elementwise, total, with_care
from lanefold._programs.expressions import Expr, Function, leaves, slopes, substitute, widened
from lanefold._programs.source import rounded
from lanefold._programs.transforms import split_duals
from lanefold._table import OPERATORS
from lanefold._transfer import to_device

# How many mapped elements a shard's forward pass stores at once, if it has lines enough to cut.
_MOST_STORED = 1 << 18


def built_in(
    op: str, x: Tensor, dim: Sequence[int] | None, keepdim: bool, **options: Any
) -> list[Tensor]:
    given = {key: value for key, value in options.items() if value is not None}
    results = OPERATORS[op].plain(x, dim=dim, keepdim=keepdim, **given)
    return [results] if isinstance(results, Tensor) else list(results)


@cache
def _term(
    function: Function, k: int, dtype: torch.dtype, careful: bool
) -> tuple[Function, list[int]] | None:
    """The slope in input k, times a new first input. The list has the others that it reads."""
    [slope] = slopes(function.results, k)
    if slope is None:
        return None
    weight = Expr("input", widened(dtype), value=-1)
    term = slope * weight.to(slope.dtype)
    if careful:
        term = with_care(term, function.results)
    used = [leaf.value for leaf in leaves([slope], "input")]
    order = [weight.value, *used]
    [term] = substitute(
        [term], lambda x: replace(x, value=order.index(x.value)) if x.op == "input" else x
    )
    inputs = dtype, *(function.inputs[j] for j in used)
    return Function(inputs, (term,), (term.dtype,), function.numbers), used


def _pulled_back(
    function: Callable[..., list[Tensor]], xs: Sequence[Tensor], gradients: list[Tensor]
) -> Any:
    """The gradients of `xs` through `function` alone. No hook of theirs runs."""
    if torch._C._are_functorch_transforms_active():  # These allow no requires_grad_().
        return torch.func.vjp(function, *xs)[1](gradients)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        views = [x.view_as(x).requires_grad_() for x in xs]
        return torch.autograd.grad(function(*views), views, gradients, create_graph=create_graph)


class MapDerivatives:
    """`careful` chooses between the two kinds of product in chain_rule.py."""

    def __init__(self, call: Call, operands: Operands, fold: Fold, careful: bool) -> None:
        assert call.map is not None
        self.call, self.map, self.operands, self.fold = call, call.map, operands, fold
        self.careful, self.shape, self.device = careful, operands.shape(), operands.inputs[0].device
        self.row = OPERATORS[call.op]
        # The derivatives of a sum do not depend on what was summed, which is then never stored.
        self.linear = self.row.fold == "Total" and not call.options.get("ignore_nan")
        # The gradient of one element may be too small for 16 bits, where that of an input is not.
        # An extreme, though, must compare the elements with the initial value in their own dtype.
        self.dtype = call.map.dtypes[0] if self.row.selects else widened(call.map.dtypes[0])
        self.options = {k: widened(x) if k == "dtype" else x for k, x in call.options.items()}
        self.options.pop("gathered", None)

    def _mapped(self, xs: Sequence[Tensor]) -> Tensor:
        [expr] = rounded(self.map)
        return elementwise(
            expr, lambda k: xs[k].to(widened(xs[k].dtype)), self.call.numbers, self.device
        )

    def _reduced(self, mapped: Tensor, initial: Tensor | None = None) -> list[Tensor]:
        options = {"where": self.operands.flags, "offsets": self.operands.offsets, **self.options}
        call = self.call
        if call.merge is None:
            return built_in(call.op, mapped, call.dim, call.keepdim, initial=initial, **options)
        given = {} if initial is None else {"initial": initial}
        return self._step("merge", mapped, **given, **options, **call.merge)[:-1]

    def _step(self, step: str, mapped: Tensor, **options: Any) -> list[Tensor]:
        dims = {"dim": self.call.dim, "keepdim": self.call.keepdim}
        return list(shard_step(step, self.row)(mapped, **dims, **options))

    def _elements(self, xs: Sequence[Tensor], result: torch.dtype) -> Tensor:
        """What the built-in reduction is differentiated at, before it is broadcast."""
        # If the mapped tensor is not floating, only the initial value has a gradient.
        dtype = self.dtype if self.dtype.is_floating_point else widened(result)
        return (torch.zeros((), device=self.device) if self.linear else self._mapped(xs)).to(dtype)

    @torch.no_grad()
    def fold_shard(self, dims: Sequence[int], result: torch.dtype) -> list[Tensor]:
        """What the ranks must gather for `Call.merge`. `dims` are the folded ones, rising from 0.

        A kernel may round the map otherwise than torch does, and the slopes need the states of the
        very elements that `gradients` will have. So this maps those too, a few lines at a time.
        """
        kept = [d for d in range(len(self.shape)) if d not in dims]
        cut = max(kept, key=self.shape.__getitem__, default=0)
        count = 1 if self.linear or not kept else 1 + self.shape.numel() // _MOST_STORED
        masks = [] if self.operands.flags is None else [self.operands.flags]
        tensors = torch.broadcast_tensors(*self.operands.inputs, *masks)
        pieces = []
        for xs in zip(*(x.chunk(count, cut) for x in tensors), strict=True):
            mapped = self._elements(xs, result).expand(xs[0].shape)
            where = xs[-1] if masks else None
            pieces.append(self._step("fold", mapped, where=where, summarises=True, **self.options))
        if len(pieces) == 1:
            return pieces[0]
        states, lengths, *summaries = zip(*pieces, strict=True)
        state = torch.cat(states, cut if self.call.keepdim else kept.index(cut))
        return [state, lengths[0], *(torch.cat(parts, cut) for parts in summaries)]

    def gradients(self, gradients: Sequence[Change], wanted: Sequence[bool]) -> list[Change]:
        """Those of the inputs that are wanted, then that of any initial value, to be summed."""
        inputs, initial, shape = self.operands.inputs, self.operands.initial, self.shape
        given = {k: g for k, g in enumerate(gradients) if g is not None}
        like = next(iter(given.values()))
        mapped = self._elements(inputs, like.dtype)
        variables = [mapped.expand(shape)]
        if any(wanted[len(inputs) :]):
            first = to_device(initial[0].to(widened(like.dtype)), self.device)
            variables, initial = [*variables, first.expand(like.shape)], ()
        weight, *of_initial = _pulled_back(
            lambda *xs: [y for k, y in enumerate(self._reduced(*xs, *initial)) if k in given],
            variables,
            [*given.values()],
        )

        kept = self.operands.flags
        if self.row.fold == "Nansum" or self.call.options.get("ignore_nan"):
            kept = mapped == mapped if kept is None else (mapped == mapped) & kept

        def of_input(k: int) -> Change:
            if not wanted[k] or (found := _term(self.map, k, weight.dtype, self.careful)) is None:
                return None
            xs, flags = [weight, *(inputs[j] for j in found[1])], kept
            padded = (1,) * (len(shape) - inputs[k].dim()) + inputs[k].shape
            dims = [d for d, size in enumerate(shape) if padded[d] != size]
            if not dims:  # A sum of one element each is still a single pass.
                dims, xs = [-1], [x[..., None] for x in xs]
                flags = None if flags is None else flags[..., None]
            summed = Call("sum", None, found[0], self.call.numbers, (), dims, False, {})
            return self.fold(summed, Operands(xs, flags=flags))[0].reshape(inputs[k].shape)

        return [*map(of_input, range(len(inputs))), *of_initial, *[None] * len(initial)]

    def tangents(self) -> list[Change]:
        """Those of the results, for operands that are dual."""
        if not self.linear:
            mapped = self._mapped(self.operands.inputs).to(self.dtype).expand(self.shape)
            return split_duals(self._reduced(mapped, *self.operands.initial))[1]
        inputs, steps = split_duals(self.operands.inputs)
        terms = split_duals(self.operands.initial)[1]
        for k, step in enumerate(steps):
            if step is not None and (found := _term(self.map, k, step.dtype, self.careful)):
                xs = [step.expand(self.shape), *(inputs[j] for j in found[1])]
                call = replace(self.call, map=found[0], options=self.options)
                terms += self.fold(call, replace(self.operands, inputs=xs, initial=()))
        # The mean of no elements is NaN whatever the inputs, so its tangent is 0.
        [of_zeros] = self._reduced(torch.zeros((), device=self.device).expand(self.shape))
        return [None if (x := total(terms)) is None else torch.where(of_zeros.isnan(), 0, x)]
