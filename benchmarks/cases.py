"""What is timed: the table of workloads, a sweep over kinds of shape, and calls drawn at random."""

import csv
import math
import random
from collections.abc import Callable, Iterator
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
        shape, order = list(self.shape), list(range(len(self.shape)))
        if self.layout == "sliced":
            shape[self.dims[0]] += 1
        elif self.layout == "stepped":
            shape[-1] *= 2
        elif self.layout == "expanded":
            shape[0] = 1
        elif self.layout == "transposed":
            order[-2:] = order[-1], order[-2]
        elif self.layout == "permuted":
            order.reverse()
        torch.manual_seed(0)
        x = _draw(self.values, [shape[d] for d in order], device, self.dtype).permute(order)
        if self.layout == "channels_last":
            return x.contiguous(memory_format=torch.channels_last)
        if self.layout == "sliced":
            return x.narrow(self.dims[0], 0, self.shape[self.dims[0]])
        return x[..., ::2] if self.layout == "stepped" else x.expand(self.shape)


def _draw(values: str, shape: list[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    uniform = values in ("uniform", "counts", "mask", "rare")
    x = (torch.rand if uniform else torch.randn)(shape, device=device)
    forms: dict[str, Callable[[], Tensor]] = {
        "probs": lambda: x.softmax(-1).sort(-1, descending=True).values,
        "near_one": lambda: (x * 1e-4).exp(),
        "counts": lambda: (x * 100).floor(),
        "mask": lambda: x < 0.5,
        "rare": lambda: x < 0.002,
        "sorted": lambda: torch.linspace(1, 100, x.numel(), device=device).view(shape),
        "equal": lambda: torch.ones_like(x),
        "nan": lambda: x.masked_fill(x > 3, torch.nan),
        "subnormal": lambda: x.to(dtype) * (torch.finfo(dtype).tiny / 8),
    }
    return forms.get(values, lambda: x)().to(dtype)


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


def _takes(op: str, dtype: torch.dtype) -> bool:
    if dtype == torch.bool and op.startswith("arg"):
        return False
    return dtype.is_floating_point or not any(
        part in op for part in ("mean", "var", "std", "log", "norm")
    )


def sweep(input_bytes: int, dtype: torch.dtype) -> Iterator[Case]:
    for op in SCANS + REDUCTIONS:
        if not _takes(op, dtype):
            continue
        values = "near_one" if "prod" in op else "normal" if dtype.is_floating_point else "counts"
        for kind, (shape, dim) in sweep_shapes(max(input_bytes // dtype.itemsize, 1)).items():
            yield Case(f"{op}_{kind}", op, shape, dtype, (dim,), values=values)


DTYPES = (*[torch.float32] * 4, torch.bfloat16, torch.bfloat16, torch.float16, torch.float64)
DTYPES += (torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)


def drawn(count: int, seed: int, least_bytes: float, most_bytes: float) -> Iterator[Case]:
    """One dim takes up the size, and each of the others is short, or else anything up to 1000."""
    draw = random.Random(seed)

    def between(least: float, most: float) -> int:
        return max(round(math.exp(draw.uniform(math.log(least), math.log(most)))), 1)

    for _ in range(count):
        op = draw.choice(SCANS * 2 + REDUCTIONS)
        dtype = draw.choice([dtype for dtype in DTYPES if _takes(op, dtype)])
        elements = max(between(least_bytes, most_bytes) // dtype.itemsize, 2)
        shape = [
            draw.choice([draw.randint(2, 40), between(2, 1000)])
            for _ in range(draw.choice([0, 1, 1, 2, 2, 3]))
        ]
        while math.prod(shape) * 2 > elements:
            shape.pop()
        shape.insert(draw.randint(0, len(shape)), elements // math.prod(shape))
        several = (
            op not in (*SCANS, "prod", "max", "min", "argmax", "argmin", "aminmax")
            and draw.random() < 0.3
        )
        dims = sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)) if several else 1))
        layout = draw.choice(
            ["dense"] * 4 + ["sliced", "stepped"] + ["permuted", "expanded"] * (len(shape) > 1)
        )
        values = draw.choice(["normal"] * 4 + ["sorted", "equal", "nan", "subnormal"])
        if not dtype.is_floating_point:
            values = (
                "mask"
                if dtype == torch.bool
                else values
                if values in ("sorted", "equal")
                else "counts"
            )
        elif "prod" in op and values != "equal":
            values = "near_one"
        elif op == "vector_norm" and values == "subnormal":  # whose squares are 0, in stock too
            values = "normal"
        casts = op in ("sum", "cumsum", "mean") and draw.random() < 0.2
        out_dtype = draw.choice([torch.float32, torch.float64]) if casts else None
        words = [
            op,
            dtype,
            "x".join(map(str, shape)),
            ",".join(map(str, dims)),
            layout,
            values,
            out_dtype,
        ]
        name = " ".join(
            str(word).removeprefix("torch.")
            for word in words
            if word not in (None, "dense", "normal")
        )
        yield Case(name, op, tuple(shape), dtype, tuple(dims), False, out_dtype, layout, values)
