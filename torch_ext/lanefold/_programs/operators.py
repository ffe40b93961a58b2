"""What autograd and torch.compile see of a call."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from lanefold._library import ops
from lanefold._programs.batching import fold_batch
from lanefold._programs.call import Call, Change, Operands
from lanefold._programs.expressions import Number, loads, widened
from lanefold._programs.host_compiler import compile_library
from lanefold._programs.map_derivatives import MapDerivatives, built_in
from lanefold._programs.monoid_derivatives import MonoidDerivatives
from lanefold._programs.source import TYPES
from lanefold._programs.transforms import is_followed, readable


def _operands(count: int, tensors: Sequence[Any]) -> Operands:
    return Operands(tensors[2 : 2 + count], tensors[2 + count :], *tensors[:2])


def _derive(
    ctx: Any, tensors: Any, given: Sequence[Change], find: Callable[[Any], list[Change]]
) -> list[Change]:
    """Finds derivatives with quick products, and again with careful ones if there may be a NaN."""
    kind = MapDerivatives if ctx.call.combine is None else MonoidDerivatives
    derivatives = partial(kind, ctx.call, _operands(ctx.count, tensors), fold)
    if all(readable(x) is not None for x in given if x is not None):
        found = find(derivatives(careful=False))
        values = (readable(x) for x in found if x is not None)
        if not any(x is None or x.detach().sum().isnan() for x in values):
            return found
    return find(derivatives(careful=True))


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(call.run(_operands(count, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, ctx.count, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if all(g is None for g in gradients):
            return (None,) * len(ctx.needs_input_grad)
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]

        def find(derivatives: Any) -> list[Change]:
            found = zip(derivatives.gradients(gradients, wanted), tensors[2:], wanted, strict=True)
            return [ops._conformed(g, x) if w and g is not None else None for g, x, w in found]

        return None, None, None, None, *_derive(ctx, tensors, gradients, find)

    @staticmethod
    def jvp(ctx: Any, *steps: Any) -> Any:
        tensors, results = ctx.saved_tensors[: len(steps) - 2], ctx.saved_tensors[len(steps) - 2 :]
        # The saved operands are dual, and carry their own tangents through any map.
        with _set_fwd_grad_enabled(True):
            found = _derive(ctx, tensors, steps, lambda derivatives: derivatives.tangents())
            zeros = (torch.zeros_like(y) if y.is_floating_point() else None for y in results)
            pairs = zip(zeros, found, strict=False)
            return tuple(z if z is None or x is None else (z + x).to(z.dtype) for z, x in pairs)

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: Call, count: int, *tensors: Any) -> Any:
        dims, size = _operands(count, in_dims[2:]), info.batch_size
        # Entries run one by one if each has its own offsets. So they do for `dim=()`, whose meaning
        # depends on the operator, and for `include_initial` with no dim, which is an error.
        unusual = not call.dim and (call.dim is not None or call.options.get("include_initial"))
        if dims.offsets is None and not unusual:
            return tuple(fold_batch(call, _operands(count, tensors), dims, size, fold)), 0
        pairs = list(zip(tensors, in_dims[2:], strict=True))
        entries = ([x if d is None else x.select(d, k) for x, d in pairs] for k in range(size))
        results = [fold(call, _operands(count, entry)) for entry in entries]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def fold(call: Call, operands: Operands, outs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
    """The results and any states, with their derivatives."""
    variables = *operands.inputs, *operands.initial
    if outs is None and is_followed(variables):
        tensors = operands.flags, operands.offsets, *variables
        results: Sequence[Tensor] = _Fold.apply(call, len(operands.inputs), *tensors)
        return results
    if outs and torch.is_grad_enabled() and any(x.requires_grad for x in (*variables, *outs)):
        raise RuntimeError("out= has no gradient, but one of the arguments requires grad")
    return call.run(operands, outs)


def _traced(
    op: str, combine: str | None, map: str | None, identity: Any, *args: Any, **options: Any
) -> list[Tensor]:
    (combining, numbers), (mapping, more) = (loads(x) if x else (None, []) for x in (combine, map))
    dim, keepdim, *operands = args
    fixed = [int(x) if isinstance(x, torch.SymInt) else x for x in identity]
    fixed = [x if isinstance(x, Number) else float(x) for x in fixed]
    given = {key: value for key, value in options.items() if value is not None}
    call = Call(op, combining, mapping, numbers + more, fixed, dim, keepdim, given)
    return list(fold(call, Operands(*operands)))


def _fake(op: str, source: str, form: str, *args: Any, **options: Any) -> list[Tensor]:
    """The built-in operators know the shapes."""
    inputs, _, dim, keepdim, initial, flags, offsets, identity = args
    by_name = {name: dtype for dtype, name in TYPES.items()}
    shape, dtypes = Operands(inputs).shape(), [by_name[name] for name in form.split("/")[2].split()]
    if not identity:
        x, first = inputs[0].new_empty(shape, dtype=dtypes[0]), next(iter(initial), None)
        return built_in(op, x, dim, keepdim, initial=first, where=flags, offsets=offsets, **options)
    x, dtypes = inputs[0].new_empty(shape, dtype=torch.float32), dtypes[: len(identity)]
    if op == "reduce":
        [like] = built_in("sum", x, dim, keepdim, offsets=offsets)
        return [torch.empty_like(like, dtype=dtype) for dtype in dtypes]
    with_state = options | {"return_state": True}
    like, last = ops.cumsum.state(x, dim and dim[0], None, flags, offsets, **with_state)
    results = [torch.empty_like(like, dtype=dtype) for dtype in dtypes]
    states = [torch.empty_like(last, dtype=widened(dtype)) for dtype in dtypes]
    return results + states if options.get("return_state") else results


def _run_saved(run: Any, op: str, source: str, *args: Any, **options: Any) -> Any:
    """Programs that earlier releases exported hold nothing but the source of their functions."""
    lists = re.findall(r"using \w+ = \w+<(.*)>;", source.replace(",", ""))
    constants = re.findall(r"LF_CONST \w+ \w+ = (\w+);", source)
    return run(op, source, " / ".join([*lists, " ".join(constants)]), *args, **options)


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
_run = ops._run_program.default
_run_schema = str(_run._schema).removeprefix("lanefold::")
_traced_schema = (
    "_traced(str op, str? combine, str? map, Scalar[] identity, int[]? dim, bool keepdim, "
    "Tensor[] inputs, Tensor[] initial, Tensor? flags, Tensor? offsets, *, bool? reverse=None, "
    "bool? exclusive=None, bool? include_initial=None, bool? return_state=None, "
    "bool? ignore_nan=None, ScalarType? dtype=None, float? correction=None, float? ord=None"
    ") -> Tensor[]"
)
_saved_schema = _run_schema.replace("_program(str op, str source, str form", "(str op, str program")
# torch.export cannot save a Scalar[] that is empty or mixed, so each overload `text` takes JSON.
for _schema in (_traced_schema, _saved_schema, _run_schema):
    _text = _schema.replace("(", ".text(", 1).replace("Scalar[]", "str")
    for _overload in (_text,) if _schema is _run_schema else (_schema, _text):
        _library.define(_overload, tags=[torch.Tag.pt2_compliant_tag])

# With the second key, `_traced` runs above the transforms of torch.func, as an eager call does.
for _key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
    _library.impl("_traced", _traced, _key)
    _library.impl("_traced.text", _reading_text(ops._traced.default, _traced), _key)
_library.impl("_run", partial(_run_saved, _run), "CompositeImplicitAutograd")
_library.impl("_run.text", partial(_run_saved, ops._run_program.text), "CompositeImplicitAutograd")
_library.impl("_run_program.text", _reading_text(_run, _run), "CompositeExplicitAutograd")
_library.impl("_run_program.text", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_run, _fake, lib=_library)
torch.library.register_fake(ops._run_program.text, _reading_text(_run, _fake), lib=_library)
