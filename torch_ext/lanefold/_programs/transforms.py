"""What torch's transforms have attached to a tensor."""

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.forward_ad import unpack_dual
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def _layers(x: Tensor) -> list[Tensor]:
    """Each transform of torch.func wraps a tensor once more."""
    is_wrapped = functorch.is_functorch_wrapped_tensor(x)
    return [x, *_layers(functorch.get_unwrapped(x))] if is_wrapped else [x]


def _has_tangent(x: Tensor) -> bool:
    """A tangent shows only to the transform that made it, so this asks each in its turn."""
    if unpack_dual(x).tangent is not None:
        return True
    innermost = functorch.peek_interpreter_stack()
    if innermost is None:
        return False
    is_its_own = functorch.maybe_get_level(x) == innermost.level()
    with temporarily_pop_interpreter_stack():
        return _has_tangent(functorch.get_unwrapped(x) if is_its_own else x)


def is_batched_or_dual(x: Tensor) -> bool:
    """Whether vmap or forward mode follows `x`. No function of a user's runs under those."""
    is_batched = any(map(functorch.is_batchedtensor, _layers(x)))
    return is_batched or functorch.is_legacy_batchedtensor(x) or _has_tangent(x)


def is_constant(x: Tensor) -> bool:
    """Whether its value is all there is to `x`."""
    return not any(y.requires_grad for y in _layers(x)) and not is_batched_or_dual(x)


def is_readable(x: Tensor) -> bool:
    """Whether code may branch on the values of `x`, with no wait and no graph to mislead."""
    is_traced = (
        type(x) is not Tensor or is_in_torch_dispatch_mode() or torch.compiler.is_compiling()
    )
    return x.is_cpu and not is_traced and not is_batched_or_dual(x)
