"""The ways of computing a case. Each maker returns None for a case that it has no form for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lanefold
import numpy as np
import torch
from lanefold import _table
from torch import Tensor

from benchmarks import cub
from benchmarks.cases import Case
from benchmarks.timing import Contender


def as_tensors(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def traffic(case: Case, x: Tensor) -> tuple[int, int]:
    """The bytes that a case reads and writes. A view's gaps share cache lines with its elements."""
    results = as_tensors(case.function(x.to("meta"), **case.keywords()))
    return x.untyped_storage().nbytes(), sum(result.nbytes for result in results)


def stock(case: Case, x: Tensor) -> Contender:
    return Contender(partial(case.function, x, **case.keywords()))


def swapped(case: Case, x: Tensor) -> Contender:
    return Contender(stock(case, x).call, lanefold.enabled)


def wrapper(case: Case, x: Tensor) -> Contender:
    return Contender(partial(getattr(lanefold, case.op), x, **case.keywords()))


def first_call(case: Case, device: torch.device) -> None:
    """Compiles the case's kernels, which depend on its layout and not on its values."""
    layout = case.make_input(torch.device("meta"))
    x = torch.empty_strided(layout.shape, layout.stride(), dtype=case.dtype, device=device)
    wrapper(case, x).call()


def torch_ops(case: Case, x: Tensor) -> Contender:
    row = _table.reduction(case.op, case.dims) if case.dims else _table.PUBLIC[case.op]
    return Contender(partial(row.plain, x, **case.keywords()))


def backward(ours: bool, case: Case, x: Tensor) -> Contender | None:
    """The backward pass alone, of stock torch or of `lanefold.X`."""
    if not x.is_floating_point():
        return None
    leaf = x.detach().requires_grad_()
    result = as_tensors((wrapper if ours else stock)(case, leaf).call())[0]
    if not result.requires_grad:
        return None
    gradient = torch.ones_like(result)
    call = partial(torch.autograd.grad, result, leaf, gradient, retain_graph=True)
    return Contender(call, capturable=False)  # It runs on the stream of the forward pass.


def compiled(case: Case, x: Tensor) -> Contender:
    torch.compiler.reset()
    op, keywords = case.function, case.keywords()
    return Contender(partial(torch.compile(lambda x: op(x, **keywords), dynamic=False), x))


def _numpy_logsumexp(array: Any, axis: Any) -> Any:
    top = array.max(axis, keepdims=True)
    return np.log(np.exp(array - top).sum(axis, keepdims=True)) + top


def numpy(case: Case, x: Tensor) -> Contender | None:
    if x.device.type != "cpu" or case.dtype == torch.bfloat16 or case.op in ("cummax", "cummin"):
        return None
    array = x.numpy()
    keywords: dict[str, Any] = {"axis": case.keywords().get("dim")}
    if case.out_dtype is not None:
        keywords["dtype"] = torch.empty(0, dtype=case.out_dtype).numpy().dtype
    forms: dict[str, Any] = {
        "max": [np.amax, np.argmax],
        "min": [np.amin, np.argmin],
        "aminmax": [np.amin, np.amax],
        "logcumsumexp": [np.logaddexp.accumulate],
        "logsumexp": [_numpy_logsumexp],
        "vector_norm": [np.linalg.vector_norm],
        "var": [partial(np.var, ddof=1)],
        "std": [partial(np.std, ddof=1)],
    }
    names = [case.op] if case.op in forms else case.op.split("_")
    steps = [
        partial(form, array, **keywords)
        for name in names
        for form in forms.get(name) or [getattr(np, name)]
    ]
    return Contender(lambda: [step() for step in steps])


def mlx(case: Case, x: Tensor) -> Contender | None:
    import mlx.core as mx  # which only a Mac has

    names = {"amax": "max", "amin": "min", "aminmax": "min_max"}
    if case.op in ("max", "min") and case.dims:
        names[case.op] = f"{case.op}_arg{case.op}"
    # MLX has no like form of these.
    if case.op in ("cummax", "cummin", "nansum", "vector_norm") or not x.is_contiguous():
        return None
    wide = x.cpu().float() if x.dtype == torch.bfloat16 else x.cpu()
    dtype = str(case.out_dtype or x.dtype).removeprefix("torch.").replace("bool", "bool_")
    array = mx.array(wide.numpy()).astype(getattr(mx, dtype))
    steps = [
        partial(
            getattr(mx, name),
            array,
            axis=case.keywords().get("dim"),
            **{"ddof": 1} if name in ("var", "std") else {},
        )
        for name in names.get(case.op, case.op).split("_")
    ]
    # Each call is only queued, as torch's are, and `mx.synchronize` waits at the end of a batch.
    return Contender(lambda: mx.async_eval([step() for step in steps]), wait=mx.synchronize)


def floor(case: Case, x: Tensor) -> Contender:
    """As many bytes through warm memory: a device copy on a GPU, a read and a fill on the CPU."""
    read, written = traffic(case, x)
    if x.device.type != "cpu":
        source = torch.rand(max((read + written) // 8, 1), device=x.device)
        return Contender(partial(torch.empty_like(source).copy_, source))
    source, target = torch.rand(max(read // 4, 1)), torch.zeros(max(written // 4, 1))
    return Contender(lambda: (source.sum(), target.fill_(1)))


MAKERS: dict[str, Callable[[Case, Tensor], Contender | None]] = {
    "stock": stock,
    "compile": compiled,
    "numpy": numpy,
    "cub": partial(cub.contender, "cub"),
    "cub.stable": partial(cub.contender, "cub_stable"),
    "mlx": mlx,
    "floor": floor,
    "lanefold": swapped,
    "torch.ops": torch_ops,
    "lanefold.X": wrapper,
    "stock.grad": partial(backward, False),
    "X.grad": partial(backward, True),
}
