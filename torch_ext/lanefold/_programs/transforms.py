"""What torch's transforms have attached to a tensor."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def _layers(x: Tensor) -> list[Tensor]:
    """Each transform of torch.func wraps a tensor once more."""
    is_wrapped = functorch.is_functorch_wrapped_tensor(x)
    return [x, *_layers(functorch.get_unwrapped(x))] if is_wrapped else [x]


def _has_tangent(x: Tensor) -> bool:
    """A tangent shows only to the transform that made it, so this asks each in its turn."""
    if forward_ad.unpack_dual(x).tangent is not None:
        return True
    innermost = functorch.peek_interpreter_stack()
    if innermost is None:
        return False
    wrapped_by_it = functorch.maybe_get_level(x) == innermost.level()
    with temporarily_pop_interpreter_stack():
        return _has_tangent(functorch.get_unwrapped(x) if wrapped_by_it else x)


def is_constant(x: Tensor) -> bool:
    """Whether its value is all there is to `x`."""
    varies = any(y.requires_grad or functorch.is_batchedtensor(y) for y in _layers(x))
    return not (varies or functorch.is_legacy_batchedtensor(x) or _has_tangent(x))


def is_followed(xs: Iterable[Tensor]) -> bool:
    """Whether what is computed from `xs` may be differentiated or batched."""
    if torch.is_grad_enabled():
        for x in xs:
            if x.requires_grad:
                return True
    if (innermost := functorch.peek_interpreter_stack()) is not None:
        return innermost.key() != functorch.TransformType.Functionalize
    return forward_ad._current_level >= 0


def readable(x: Tensor) -> Tensor | None:
    """The values of `x` and the rest of its batch, if no wait or graph forbids a branch on them."""
    x = _layers(x)[-1]
    traced = type(x) is not Tensor or is_in_torch_dispatch_mode() or torch.compiler.is_compiling()
    return x if x.is_cpu and not traced and not functorch.is_legacy_batchedtensor(x) else None


def split_duals(xs: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
    """The values of `xs`, then their tangents. A compiled graph does not set the default level."""
    pairs = [forward_ad.unpack_dual(x, level=0) for x in xs]
    return [pair.primal for pair in pairs], [pair.tangent for pair in pairs]
