"""Runs a function on torch.fx proxies, and keeps what it does on a tape.

This happens at every call, so nothing that a function reads can go stale. A tape costs a few
microseconds where an fx Graph would cost hundreds. Numbers stay off it, and so out of the key.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.graph import reflectable_magic_methods
from torch.fx.proxy import Proxy, TraceError, TracerBase

from lanefold._programs.building import Dtypes, Positions, Step, Word, build
from lanefold._programs.expressions import Number
from lanefold._programs.transforms import is_constant

_NUMBERS = (int, float, bool)
_inferred: dict[object, torch.dtype] = {}


class Symbol(Proxy):
    __array_ufunc__ = None  # so that a NumPy number leaves its operators to this
    device = torch.device("cpu")  # where a constant made to match can be read

    def __init__(self, index: Any, recorder: "Recorder") -> None:
        self.node = index
        self.tracer = recorder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(arg, Proxy):
                return arg.tracer.create_proxy("call_function", func, args, kwargs)
        raise TraceError(f"{func.__name__} is not an elementwise operation that lanefold has")

    def __float__(self) -> NoReturn:
        raise TraceError("a value cannot become a Python number; use torch's functions, not math's")

    __index__ = __float__

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TraceError("the function assigns to a value's elements; use torch.where")

    @property
    def dtype(self) -> torch.dtype:
        recorder: Any = self.tracer
        dtype: torch.dtype = recorder.dtype_of(self.node)
        return dtype


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    """As on a tensor, every name of the value sees the change, and its dtype stays."""

    def update(self: Any, other: Any) -> Any:
        self.node = getattr(self, f"__{name}__")(other).type_as(self).node
        return self

    return update


for _name in reflectable_magic_methods.keys() - {"getitem"}:
    setattr(Symbol, f"__i{_name.rstrip('_')}__", _in_place(_name.rstrip("_")))


class Recorder(TracerBase):
    def __init__(self, inputs: Dtypes, zero_dim: Positions) -> None:
        self.inputs, self.zero_dim, self.count = inputs, zero_dim, len(inputs)
        self.steps: list[Step] = []
        self.numbers: list[Number] = []

    def dtype_of(self, index: int) -> torch.dtype:
        if index < len(self.inputs):
            return self.inputs[index]
        tape = *self.steps, (False, (index,), ())
        key = tape, self.inputs, self.zero_dim, torch.get_default_dtype()
        if key not in _inferred:
            sources = [None] * len(self.numbers)
            function, _ = build(tape, self.inputs, self.zero_dim, self.numbers, sources)
            [_inferred[key]] = function.dtypes
        return _inferred[key]

    def word(self, x: Any) -> Word:
        kind = type(x)
        if kind is Symbol or isinstance(x, Proxy):
            if x.tracer is not self:
                raise TraceError("the function uses a value from another call")
            index: Any = x.node
            return index  # type: ignore[no-any-return]
        if kind in _NUMBERS:
            self.numbers.append(x)
            return kind
        if isinstance(x, Real):
            return self.word(int(x) if isinstance(x, Integral) else float(x))
        if isinstance(x, Tensor):
            if x.dim() > 0 or not x.is_cpu or x.is_complex() or not is_constant(x):
                raise TraceError(
                    "the function captures a tensor; pass it as an input, which may broadcast"
                )
            self.numbers.append(x.item())
            return x.dtype
        if x is None or isinstance(x, (str, torch.dtype, torch.device)):
            return (x,)
        raise TraceError(f"an elementwise operation takes no {kind.__name__}")

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Symbol:
        if kwargs and kwargs.get("inplace"):
            raise TraceError("the function changes a value with inplace=True")
        named = tuple((name, self.word(x)) for name, x in kwargs.items()) if kwargs else ()
        self.steps.append((target, tuple(map(self.word, args)), named))
        self.count += 1
        return Symbol(self.count - 1, self)

    def to_bool(self, obj: Proxy) -> NoReturn:
        raise TraceError(
            "the function branches on a value (if, and, or, not, min or max); "
            "use torch.where, &, |, ~, torch.minimum or torch.maximum"
        )


def record(
    fn: Callable[..., Any], inputs: Dtypes, zero_dim: Positions
) -> tuple[tuple[Step, ...], list[Number]]:
    """The tape and its numbers. The last step has the results, and whether they are a tuple."""
    recorder = Recorder(inputs, zero_dim)
    results = fn(*[Symbol(index, recorder) for index in range(len(inputs))])
    several = isinstance(results, (tuple, list))
    words = tuple(map(recorder.word, results)) if several else (recorder.word(results),)
    return (*recorder.steps, (several, words, ())), recorder.numbers
