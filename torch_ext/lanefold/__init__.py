"""Fast, reproducible scans and reductions that PyTorch calls in place of its own.

Importing registers ``torch.ops.lanefold`` and changes nothing in torch. `enable` does that.
"""

from lanefold import _vmap, distributed  # noqa: F401 (the first registers the rules)
from lanefold._library import instruction_set
from lanefold._own import include_dir, map_reduce, reduce, scan
from lanefold._reductions import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
    max,
    mean,
    min,
    nansum,
    prod,
    std,
    std_mean,
    sum,
    var,
    var_mean,
    vector_norm,
)
from lanefold._scans import cummax, cummin, cumprod, cumsum, linear_recurrence, logcumsumexp
from lanefold._swap import OpStats, disable, enable, enabled, reset_stats, stats
from lanefold._types import MinMax, ValuesIndices

__version__ = "0.1.0"
__all__ = [
    "MinMax",
    "OpStats",
    "ValuesIndices",
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "disable",
    "distributed",
    "enable",
    "enabled",
    "include_dir",
    "instruction_set",
    "linear_recurrence",
    "logcumsumexp",
    "logsumexp",
    "map_reduce",
    "max",
    "mean",
    "min",
    "nansum",
    "prod",
    "reduce",
    "reset_stats",
    "scan",
    "stats",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
    "vector_norm",
]
