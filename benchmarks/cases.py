"""What is timed: the table of workloads, and a sweep of every operator over kinds of shape."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
REDUCTIONS = (
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin"),
    *("var", "std", "var_mean", "std_mean"),
    *("nansum", "logsumexp", "vector_norm", "aminmax", "any", "all"),
)


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dims: tuple[int, ...]  # none folds everything
    keepdim: bool = False
    out_dtype: torch.dtype | None = None
    layout: str = "dense"
    values: str = "normal"

    @property
    def function(self) -> Any:
        return getattr(torch.linalg if self.op == "vector_norm" else torch, self.op)

    def keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if self.dims:
            keywords["dim"] = self.dims[0] if len(self.dims) == 1 else self.dims
        if self.keepdim:
            keywords["keepdim"] = True
        if self.out_dtype is not None:
            keywords["dtype"] = self.out_dtype
        return keywords

    def make_input(self, device: torch.device) -> Tensor:
        shape = list(self.shape)
        if self.layout == "sliced":
            shape[self.dims[0]] += 1
        elif self.layout == "transposed":
            shape[-2:] = shape[-1], shape[-2]
        torch.manual_seed(0)
        x = _draw(self.values, shape, device).to(self.dtype)
        if self.layout == "sliced":
            return x.narrow(self.dims[0], 0, self.shape[self.dims[0]])
        if self.layout == "channels_last":
            return x.contiguous(memory_format=torch.channels_last)
        return x.mT if self.layout == "transposed" else x


def _draw(values: str, shape: list[int], device: torch.device) -> Tensor:
    if values in ("normal", "probs", "near_one"):
        x = torch.randn(shape, device=device)
        if values == "probs":
            return x.softmax(-1).sort(-1, descending=True).values
        return (x * 1e-4).exp() if values == "near_one" else x
    x = torch.rand(shape, device=device)
    if values == "counts":
        return (x * 100).floor()
    return x if values == "uniform" else x < {"mask": 0.5, "rare": 0.002}[values]


def workloads() -> Iterator[Case]:
    with Path(__file__).with_name("workloads.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        yield Case(
            name=row["name"],
            op=row["op"],
            shape=tuple(map(int, row["shape"].split("x"))),
            dtype=getattr(torch, row["dtype"]),
            dims=tuple(map(int, row["dim"].split())),
            keepdim=bool(row["keepdim"]),
            out_dtype=getattr(torch, row["out_dtype"]) if row["out_dtype"] else None,
            layout=row["layout"],
            values=row["values"],
        )


def sweep_shapes(count: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """A shape of about `count` elements, and its folded dim, for each kind of layout."""
    width = min(2000, count)
    return {
        "rows": ((max(count // width, 1), width), 1),
        "columns": ((max(count // width, 1), width), 0),
        "narrow": ((max(count // 3, 1), 3), 0),
        "short": ((max(count // 12, 1), 12), 1),
        "1d": ((count,), 0),
    }


def sweep(input_bytes: int, dtype: torch.dtype) -> Iterator[Case]:
    for op in SCANS + REDUCTIONS:
        if not dtype.is_floating_point and any(
            part in op for part in ("mean", "var", "std", "log", "norm")
        ):
            continue
        values = "near_one" if "prod" in op else "normal" if dtype.is_floating_point else "counts"
        for kind, (shape, dim) in sweep_shapes(max(input_bytes // dtype.itemsize, 1)).items():
            yield Case(f"{op}_{kind}", op, shape, dtype, (dim,), values=values)
