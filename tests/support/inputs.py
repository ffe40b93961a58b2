"""The operators, dtypes and layouts that the suite crosses."""

import torch

SCANS = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
SPREADS = ["var", "std", "var_mean", "std_mean"]
SELECTIONS = ["amax", "amin", "max", "min", "argmax", "argmin", "aminmax", "any", "all"]
REDUCTIONS = ["sum", "mean", "prod", "nansum", "logsumexp", "vector_norm", *SELECTIONS, *SPREADS]
REDUCTIONS += ["count_nonzero"]
OPS = SCANS + REDUCTIONS
DIFFERENTIABLE = [op for op in OPS if op not in ("argmax", "argmin", "any", "all", "count_nonzero")]
TAKE_DTYPE = ["cumsum", "cumprod", "sum", "mean", "prod"]

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
COMPLEXES = [torch.complex64, torch.complex128]


def _count_nonzero(x, dim=None, out=None):
    """torch's function has no `out=`, but its operator has."""
    if out is None:
        return torch.count_nonzero(x, dim)
    return torch.ops.aten.count_nonzero.out(x, dim, out=out)


def stock(op):
    if op == "count_nonzero":
        return _count_nonzero
    return getattr(torch.linalg if op == "vector_norm" else torch, op)


def accepts(op, dtype):
    if dtype.is_complex:
        return op in (*TAKE_DTYPE, "any", "all", "count_nonzero", "vector_norm")
    if op in ("mean", "logcumsumexp", "vector_norm", *SPREADS):
        return dtype.is_floating_point
    return dtype != torch.bool or not op.startswith("arg")


def draw(op, shape, dtype):
    """Values for which a wrong, lost or repeated element shows in the result."""
    if op == "count_nonzero":  # Each part of a complex number is zero half of the time.
        x = draw("sum", shape, dtype) if dtype != torch.bool else torch.ones(shape, dtype=dtype)
        parts = torch.view_as_real(x) if dtype.is_complex else x
        parts.masked_fill_(torch.rand(parts.shape) < 0.5, 0)
        return x
    if dtype.is_complex and op not in ("any", "all"):
        real, turn = (draw(op, shape, dtype.to_real()) for _ in range(2))
        return torch.polar(real, 3 * turn) if "prod" in op else torch.complex(real, turn)
    if op in ("any", "all"):
        return ((torch.rand(shape) < 0.02) ^ (op == "all")).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < (0.99 if "prod" in op or "min" in op else 0.1)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        x = torch.randint(limits.min, limits.max, shape, dtype=dtype)
        return x | 1 if "prod" in op else x
    x = torch.randn(shape, dtype=torch.float64)
    if op == "nansum":
        return x.where(x < 1, torch.nan).to(dtype)
    if op.startswith("log"):
        return (x * 10).to(dtype)
    if "prod" in op:
        return ((x * min(0.3, max(x.numel(), 1) ** -0.5)).exp() * torch.randn(shape).sign()).to(
            dtype
        )
    return (x * 8).round().to(dtype) if "max" in op or "min" in op else x.to(dtype)  # with ties


def refilled(x, make):
    """A tensor with the dtype, strides and offset of `x`, whose storage holds `make(its size)`."""
    storage = make(x.untyped_storage().nbytes() // x.itemsize).to(x.dtype)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def exact_factors(x, length):
    """Signs, turns and twos in place of `x`. Their products are exact and stay in range."""

    def make(count):
        twos = torch.rand(count) < (4 if x.dtype == torch.float16 else 200) / max(length, 1)
        sizes = torch.tensor([0.5, 2])[torch.randint(2, (count,))].where(twos, 1)
        units = torch.tensor([1, -1, 1j, -1j] if x.is_complex() else [1, -1])
        return sizes * units[torch.randint(len(units), (count,))]

    return refilled(x, make)


# Each takes a maker of dense tensors and the back end's long length, and gives a tensor and a dim.
LAYOUTS = {
    "one_long_row": lambda new, n: (new(n + 7), 0),
    "long_aligned_rows": lambda new, n: (new(2, n // 64 * 64), 1),
    "long_odd_rows": lambda new, n: (new(3, n // 2 + 1), -1),
    "rows": lambda new, n: (new(n // 100 + 3, 128), 1),
    "short_rows": lambda new, n: (new(n // 7, 5), 1),
    "pairs": lambda new, n: (new(n // 3, 2), 1),
    "columns": lambda new, n: (new(2, n // 60, 160), 1),
    "odd_columns": lambda new, n: (new(n // 50, 131), 0),
    "narrow_columns": lambda new, n: (new(n // 2, 3), 0),
    "two_columns": lambda new, n: (new(2, n // 2 + 1, 2), 1),
    "sliced_narrow_columns": lambda new, n: (new(n // 4, 4)[:, :2], 0),
    "small_slabs": lambda new, n: (new(n // 20, 4, 3), 1),
    "short_columns": lambda new, n: (new(3, n // 32 * 16), 0),
    "offset": lambda new, n: (new(5 * 1024 + 1)[1:].view(5, 1024), 1),
    "sliced": lambda new, n: (new(n // 100, 97)[:, :-1], 1),
    "stepped": lambda new, n: (new(3, n)[:, ::3], 1),
    "transposed": lambda new, n: (new(n // 80, 96).t(), 1),
    "transposed_rows": lambda new, n: (new(48, n // 40).t(), 0),
    "channels_last": lambda new, n: (new(2, 9, n // 300, 16).permute(0, 3, 1, 2), 2),
    "expanded": lambda new, n: (new(37, 1, 5).expand(37, 300, 5), 1),
    "six_dims": lambda new, n: (new(3, 2, 5, 4, 7, 3).permute(4, 0, 5, 2, 1, 3)[1:], 3),
    "length_one": lambda new, n: (new(70, 1, 3), 1),
}

# Reductions alone take these.
SEVERAL_DIMS = {
    "everything": lambda new, n: (new(3, n // 30, 11), None),
    "everything_permuted": lambda new, n: (new(5, n // 100, 24).permute(2, 0, 1), None),
    "everything_sliced": lambda new, n: (new(n // 2, 3)[:, :2], None),
    "batch_statistics": lambda new, n: (new(n // 500, 6, 8, 16), (0, 2, 3)),
    "odd_batch_statistics": lambda new, n: (new(n // 200, 5, 7, 7), (0, 3, 2)),
    "separate_columns": lambda new, n: (new(9, 3, n // 200, 32), (0, 2)),
    "separate_and_tiny": lambda new, n: (new(n // 20, 2, 3, 2), (0, 2)),
}


def lay_out(layout, op, dtype, long):
    make = LAYOUTS.get(layout) or SEVERAL_DIMS[layout]
    return make(lambda *shape: draw(op, shape, dtype), long)
