"""Fast, reproducible scans and reductions that PyTorch calls in place of its own.

Importing registers ``torch.ops.lanefold`` and changes nothing in torch. `enable` does that.
"""

from lanefold._library import instruction_set
from lanefold._reductions import (
    amax,
    amin,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    std,
    std_mean,
    sum,
    var,
    var_mean,
)
from lanefold._scans import cummax, cummin, cumprod, cumsum
from lanefold._swap import OpStats, disable, enable, enabled, reset_stats, stats
from lanefold._types import ValuesIndices

__all__ = [
    "OpStats",
    "ValuesIndices",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "disable",
    "enable",
    "enabled",
    "instruction_set",
    "max",
    "mean",
    "min",
    "prod",
    "reset_stats",
    "stats",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
]
