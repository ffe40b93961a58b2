"""Takes small tensors from the host to a device."""

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. The caller may drop `x` at once, and does not wait for a CUDA device.

    CUDA has read pageable memory by the time that an asynchronous copy returns. MPS reads it later,
    and older versions of torch let it be freed first, so there the copy must block.
    """
    return x.to(device, non_blocking=device.type == "cuda")
