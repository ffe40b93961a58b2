"""What torch's functions accept beyond their schemas, and the errors that they give."""

import re
from collections.abc import Callable
from functools import wraps
from inspect import signature
from types import FunctionType, MethodType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lanefold._table import PUBLIC, Operator

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_PLAIN = (int, type(None), float, bool)
_INPUT_NAMES = ("input", "x", "a", "x1")


def is_numpy(x: Any) -> bool:
    return type(x).__module__ == "numpy"


def _fixed(number: Any) -> Any:
    """The value of a number that may be symbolic. The graph being traced then guards on it."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which is slow to import

    return guard_scalar(number)


def as_number(x: Any) -> Any:
    """A NumPy number or a 0-d tensor as a Python number. Anything else is left as it is."""
    if not (isinstance(x, Tensor) or is_numpy(x)) or x.ndim != 0:
        return x
    if is_dynamo_compiling():
        return _fixed(torch.as_tensor(x).item())
    number = x.item()
    if is_numpy(number):  # which is then wider than any of Python's
        return complex(number) if number.dtype.kind == "c" else float(number)
    return number


def _as_dim(dim: Any) -> Any:
    """The `True` of ``var(x, True)`` is left as it is."""
    number = as_number(dim[0] if isinstance(dim, Tensor) and dim.shape == (1,) else dim)
    if number is None or isinstance(number, bool):
        return number
    if not isinstance(number, (int, torch.SymInt)):
        raise TypeError(f"dim must be an integer or a tuple of them, but is {dim!r}")
    return _fixed(number) if torch.compiler.is_compiling() else number


def _as_dims(dim: Any) -> Any:
    if not (isinstance(dim, (tuple, list, range)) or (is_numpy(dim) and dim.ndim == 1)):
        return _as_dim(dim)
    return [one if type(one) is int else _as_dim(one) for one in dim]


def _as_identity(value: Any) -> Any:
    """A tensor is left to be refused, as a number would drop its gradient or tangent."""
    if isinstance(value, (tuple, list)):
        return [*map(_as_identity, value)]
    return as_number(value) if is_numpy(value) else value


_CONVERTERS = {"dim": _as_dims, "ord": as_number, "correction": as_number, "identity": _as_identity}


def _standard(name: str, kwargs: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    standard = {}
    for given, value in kwargs.items():
        key = aliases.get(given, given)
        if key in standard:
            raise TypeError(f"{name}() got multiple values for argument {key!r}")
        standard[key] = _CONVERTERS[key](value) if key in _CONVERTERS else value
    return standard


def _refuse_unless_strided(name: str, value: Any) -> None:
    if isinstance(value, (tuple, list)):
        for part in value:
            _refuse_unless_strided(name, part)
    if not isinstance(value, Tensor):
        return
    if value.is_nested:
        kind, remedy = "nested (jagged)", "pass its values(), with its offsets() as offsets="
    elif value.is_quantized:
        kind, remedy = "quantized", "call dequantize() first"
    elif value.layout != torch.strided:
        kind, remedy = str(value.layout), "call to_dense() first"
    else:
        return
    raise NotImplementedError(f"{name}(): lanefold takes no {kind} tensor; {remedy}") from None


def torch_arguments(function: _Function) -> _Function:
    """Makes a public function take its arguments as one of torch's does.

    It takes NumPy's names for them, and NumPy's numbers and 0-d tensors in place of Python's.
    Arguments that fit no schema raise TypeError, and a tensor that is not dense an error that says
    so. Only a call that fails looks for those.
    """
    name, parameters = function.__name__, signature(function).parameters
    aliases = {"axis": "dim", "keepdims": "keepdim"}
    if (first := next(iter(parameters))) in ("input", "x"):
        aliases |= {alias: first for alias in _INPUT_NAMES if alias != first}
    positional = [
        (place, _CONVERTERS[key])
        for place, (key, parameter) in enumerate(parameters.items())
        if key in _CONVERTERS and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    # Some of torch's functions read a tensor in the place of `dim` as a second input.
    stock = PUBLIC[name].stock if name in PUBLIC else None
    compares = stock is not None and "other" in stock.overloads()

    def call(*args: Any, **kwargs: Any) -> Any:
        compiling = is_dynamo_compiling()
        plain = () if compiling else _PLAIN  # to Dynamo a symbolic dim is an int
        for place, convert in positional:
            if place < len(args) and type(args[place]) not in plain:
                if compares and isinstance(args[place], Tensor):
                    raise TypeError("to compare two tensors, use torch.maximum or torch.minimum")
                args = (*args[:place], convert(args[place]), *args[place + 1 :])
        for key in kwargs:
            if key in aliases or (key in _CONVERTERS and type(kwargs[key]) not in plain):
                kwargs = _standard(name, kwargs, aliases)
                break
        if compiling:  # Dynamo lets no operator's error be caught
            _refuse_unless_strided(name, [*args, *kwargs.values()])
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _refuse_unless_strided(name, [*args, *kwargs.values()])
            cause, *schema = re.split(r"\s(?:Declaration|Schema): lanefold\w*::", str(error))
            if schema:
                raise TypeError(cause) from None
            raise

    # torch.compile limits the graphs of each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=name)
    return cast(_Function, wraps(function)(call))


def published(
    template: Callable[Concatenate[Operator, _Parameters], _Result], name: str, doc: str
) -> Callable[_Parameters, _Result]:
    """The public function of a row of the table, from a template that takes the row first."""
    # Python's own errors and torch.compile's count of graphs go by the code object.
    code = template.__code__.replace(co_name=name)
    copy = FunctionType(code, template.__globals__, argdefs=template.__defaults__)
    copy.__qualname__, copy.__doc__, copy.__kwdefaults__ = name, doc, template.__kwdefaults__
    copy.__annotations__ = {key: x for key, x in template.__annotations__.items() if key != "row"}
    return torch_arguments(MethodType(copy, PUBLIC[name]))
