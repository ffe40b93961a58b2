"""CUB as a contender, on the float32 rows that it has an algorithm for. It needs nvcc."""

import ctypes
import functools

import torch
from torch import Tensor

from benchmarks import cub_library
from benchmarks.cases import Case
from benchmarks.timing import Contender


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(cub_library.build()))


def contender(prefix: str, case: Case, x: Tensor) -> Contender | None:
    """The prefix is "cub", or "cub_stable" for the scan that gives the same bits on every run."""
    along_rows = not case.dims or [dim % x.dim() for dim in case.dims] == [x.dim() - 1]
    length = x.shape[-1] if case.dims else x.numel()
    rows = x.numel() // length
    served = case.op in ("sum", "amax", "amin") or (case.op == "cumsum" and rows == 1)
    plain = x.dtype == torch.float32 and case.out_dtype is None and x.is_contiguous()
    if not (x.is_cuda and served and along_rows and plain and x.numel() < 2**31):
        return None

    algorithm = getattr(library(), f"{prefix}_{case.op}", None)
    if algorithm is None:
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_int
    algorithm.argtypes = [pointer, pointer, pointer, pointer, count, count, pointer]
    out = x.new_empty(x.numel() if case.op == "cumsum" else rows)
    size, index = ctypes.c_size_t(), x.device.index
    rest = (x.data_ptr(), out.data_ptr(), rows, length)

    def call(scratch: Tensor | None) -> Tensor:
        address = None if scratch is None else scratch.data_ptr()
        # A graph captures on a stream of its own. The public way to ask for it takes microseconds.
        stream = torch._C._cuda_getCurrentRawStream(index)
        if status := algorithm(address, ctypes.byref(size), *rest, stream):
            raise RuntimeError(f"CUB failed with CUDA error {status}")
        return out

    call(None)
    return Contender(functools.partial(call, x.new_empty(size.value + 1, dtype=torch.uint8)))
