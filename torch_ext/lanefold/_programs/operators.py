"""What autograd and torch.compile see of a call."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._broadcasts import summed_to
from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.expressions import Number, loads, widened
from lanefold._programs.host_compiler import compile_library
from lanefold._programs.map_gradients import built_in, map_gradients
from lanefold._programs.monoid_gradients import MonoidGradients
from lanefold._programs.source import result_dtypes
from lanefold._programs.transforms import is_readable


def _operands(count: int, tensors: Sequence[Any]) -> Operands:
    return Operands(tensors[2 : 2 + count], tensors[2 + count :], *tensors[:2])


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(call.run(_operands(count, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, ctx.count, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        from lanefold._own import scan  # which is built on this

        call, operands = ctx.call, _operands(ctx.count, ctx.saved_tensors)
        if all(g is None for g in gradients):
            return (None,) * len(ctx.needs_input_grad)
        wanted, variables = ctx.needs_input_grad[4:], [*operands.inputs, *operands.initial]

        def find(careful: bool) -> list[Tensor | None]:
            if call.combine is None:
                found = map_gradients(call, operands, fold, gradients, wanted, careful)
            else:
                found = MonoidGradients(call, operands, fold, scan, careful)(gradients, wanted)
            return [
                summed_to(g, x.shape) if is_wanted and g is not None else None
                for g, x, is_wanted in zip(found, variables, wanted, strict=True)
            ]

        # Quick products differ from careful ones only by a NaN, which a CPU can look for.
        tries_quick = all(is_readable(g) for g in gradients if g is not None)
        found = find(careful=not tries_quick)
        if tries_quick and any(g is not None and g.detach().sum().isnan() for g in found):
            found = find(careful=True)
        return None, None, None, None, *found


_with_gradient: Any = _Fold.apply


def fold(call: Call, operands: Operands, outs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
    """The results and any states, with their gradients."""
    if torch.is_grad_enabled():
        for x in (*operands.inputs, *operands.initial, *(outs or ())):
            if not x.requires_grad:
                continue
            if outs is not None:
                raise RuntimeError("out= has no gradient, but one of the arguments requires grad")
            tensors = operands.flags, operands.offsets, *operands.inputs, *operands.initial
            results: Sequence[Tensor] = _with_gradient(call, len(operands.inputs), *tensors)
            return results
    return call.run(operands, outs)


def _traced(
    op: str,
    combine: str | None,
    map: str | None,
    identity: Sequence[Any],
    dim: Sequence[int] | None,
    keepdim: bool,
    inputs: Sequence[Tensor],
    initial: Sequence[Tensor],
    flags: Tensor | None,
    offsets: Tensor | None,
    **options: Any,
) -> list[Tensor]:
    (combining, numbers), (mapping, more) = (
        loads(text) if text else (None, []) for text in (combine, map)
    )
    fixed = [
        x if isinstance(x, Number) else int(x) if isinstance(x, torch.SymInt) else float(x)
        for x in identity
    ]
    given = {key: value for key, value in options.items() if value is not None}
    call = Call(op, combining, mapping, numbers + more, fixed, dim, keepdim, given)
    return list(fold(call, Operands(inputs, initial, flags, offsets)))


def _fake(
    op: str,
    program: str,
    inputs: Sequence[Tensor],
    numbers: Sequence[Number],
    dim: Sequence[int] | None,
    keepdim: bool,
    initial: Sequence[Tensor],
    flags: Tensor | None,
    offsets: Tensor | None,
    identity: Sequence[Number],
    **options: Any,
) -> list[Tensor]:
    """The built-in operators know the shapes."""
    shape, dtypes = torch.broadcast_tensors(*inputs)[0].shape, result_dtypes(program)
    if not identity:
        x, seed = inputs[0].new_empty(shape, dtype=dtypes[0]), next(iter(initial), None)
        return built_in(op, x, dim, keepdim, initial=seed, where=flags, offsets=offsets, **options)
    x, dtypes = inputs[0].new_empty(shape, dtype=torch.float32), dtypes[: len(identity)]
    if op == "reduce":
        [like] = built_in("sum", x, dim, keepdim, offsets=offsets)
        return [torch.empty_like(like, dtype=dtype) for dtype in dtypes]
    like, last = ops.cumsum.state(
        x, dim and dim[0], None, flags, offsets, **{**options, "return_state": True}
    )
    states = [
        torch.empty_like(last, dtype=widened(dtype))
        for dtype in dtypes
        if options.get("return_state")
    ]
    return [*(torch.empty_like(like, dtype=dtype) for dtype in dtypes), *states]


def _text_schema(op: Any) -> str:
    return str(op._schema).replace("(", ".text(", 1).replace("Scalar[]", "str")


def _reading_text(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel of `op`, for its overload `text`."""
    are_text = [str(x.type) == "List[number]" for x in op._schema.arguments]

    def read(*args: Any, **options: Any) -> Any:
        pairs = zip(args, are_text, strict=False)
        return kernel(*(json.loads(x) if is_text else x for x, is_text in pairs), **options)

    return read


_library = torch.library.Library("lanefold", "FRAGMENT")
_library.define("_compile(str source, str flags, str path) -> str?")
_library.impl("_compile", compile_library, "CompositeExplicitAutograd")
_library.define(
    "_traced(str op, str? combine, str? map, Scalar[] identity, int[]? dim, bool keepdim, "
    "Tensor[] inputs, Tensor[] initial, Tensor? flags, Tensor? offsets, *, bool? reverse=None, "
    "bool? exclusive=None, bool? include_initial=None, bool? return_state=None, "
    "bool? ignore_nan=None, ScalarType? dtype=None, float? correction=None, float? ord=None"
    ") -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("_traced", _traced, "CompositeImplicitAutograd")
torch.library.register_fake("lanefold::_run", _fake, lib=_library)

# torch.export cannot save a Scalar[] that is empty, or of several types. These take each as JSON.
_library.define(_text_schema(ops._traced.default), tags=[torch.Tag.pt2_compliant_tag])
_library.impl(
    "_traced.text", _reading_text(ops._traced.default, _traced), "CompositeImplicitAutograd"
)
_library.define(_text_schema(ops._run.default), tags=[torch.Tag.pt2_compliant_tag])
_library.impl(
    "_run.text", _reading_text(ops._run.default, ops._run.default), "CompositeExplicitAutograd"
)
_library.impl("_run.text", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(
    "lanefold::_run.text", _reading_text(ops._run.default, _fake), lib=_library
)
