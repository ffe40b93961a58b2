"""One call of `scan`, `reduce` or `map_reduce`, from its traced functions to the kernels."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.expressions import Function, Number
from lanefold._programs.identity import check_identity
from lanefold._programs.source import Program, map_program, monoid_program
from lanefold._table import OPERATORS, Operator

Change = Tensor | None  # a gradient or a tangent, with None for zero

_programs: dict[object, Program] = {}
_run, _run_into = ops._run_program.default, ops._run_program.out


def shard_step(step: str, row: Operator) -> Any:
    """A row's "fold" or "merge". See csrc/ops/shards.h."""
    return getattr(getattr(ops, f"_{step}_{row.name}"), row.overload or "default")


@dataclass(slots=True)
class Operands:
    """With a monoid of the user's, a mask of the elements to keep may follow the other inputs."""

    inputs: Sequence[Tensor]
    initial: Sequence[Tensor] = ()
    flags: Tensor | None = None  # a scan's `reset`, or a built-in reduction's `where`
    offsets: Tensor | None = None

    def shape(self) -> torch.Size:
        shape: torch.Size = torch.broadcast_tensors(*self.inputs)[0].shape
        return shape


@dataclass(slots=True)
class Call:
    op: str  # "scan", "reduce", or a built-in reduction such as "sum" or "max.dim"
    combine: Function | None
    map: Function | None
    numbers: Sequence[Number]  # those of `combine`, then those of `map`
    identity: Sequence[Number]
    dim: Sequence[int] | None
    keepdim: bool
    options: dict[str, Any]  # keywords of torch.ops.lanefold._run_program
    # For one shard of a built-in reduction, the keywords of the merge that gives its derivatives.
    merge: dict[str, Any] | None = None

    def with_mask(self, operands: Operands) -> Operands:
        """A reduction with a user's monoid takes `where` as one more input."""
        if self.op != "reduce" or operands.flags is None:
            return operands
        inputs = [*operands.inputs, operands.flags.expand(operands.shape())]
        return Operands(inputs, operands.initial, None, operands.offsets)

    def is_masked(self, operands: Operands) -> bool:
        assert self.combine is not None
        return len(operands.inputs) > len(self.map.inputs if self.map else self.combine.dtypes)

    def _program(self, operands: Operands, ignore_nan: bool) -> Program:
        for_nan = int(OPERATORS[self.op].of_nothing) if ignore_nan and not self.combine else None
        key = self.combine, self.map, repr(self.identity), len(operands.inputs), ignore_nan, for_nan
        if (program := _programs.get(key)) is None:
            if combine := self.combine:
                check_identity(combine, self.identity, self.numbers, self.map is not None)
                masked = self.is_masked(operands)
                program = monoid_program(combine, self.map, self.identity, masked, ignore_nan)
            else:
                assert self.map is not None
                program = map_program(self.map, for_nan)
            _programs[key] = program
        return program

    def run(self, operands: Operands, outs: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The results, and after them any states. It has no gradient."""
        options, drops_nan = self.options, False
        if options.get("ignore_nan"):
            # A cast to an integer would hide NaN from a built-in monoid, so the program sees to it.
            dtype = options.get("dtype", torch.float32)
            drops_nan = bool(
                self.combine or OPERATORS[self.op].casts_to_bool or not dtype.is_floating_point
            )
            options = {**options, "ignore_nan": not drops_nan}
        program = self._program(operands, drops_nan)
        numbers: Any = program.numbers and [self.numbers[k] for k in program.numbers]
        identity: Sequence[Number] | str = self.identity
        run = ops._run_program.shard if "gathered" in options else _run
        if torch.compiler.is_exporting():  # which has no `outs`
            run = ops._run_program.text
            numbers, identity = json.dumps(numbers), json.dumps(identity)
        args = self.op, program.source, program.form, operands.inputs, numbers, self.dim
        rest = self.keepdim, operands.initial, operands.flags, operands.offsets, identity
        if outs is None:
            results: list[Tensor] = run(*args, *rest, **options)
            return results
        states = _run_into(*args, *rest, **options, out=outs)
        torch.autograd.graph.increment_version(outs)
        return [*outs, *states]


# Runs a call with its derivatives. Those are made of further calls, so they are handed this.
Fold = Callable[[Call, Operands], Sequence[Tensor]]
