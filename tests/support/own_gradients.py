"""What the tests of users' functions share to compare gradients."""

import torch

from tests.support.marks import on
from tests.support.monoids import QUATERNIONS, REAL_MATRICES, RECURRENCE, SOFTMAX, assert_same

MONOIDS = {
    "triangular": RECURRENCE,
    "plane": REAL_MATRICES,
    "space": QUATERNIONS,
    "softmax": SOFTMAX,
}
in_float64 = on(lambda backend: backend.device != "mps" and not backend.emulated)


def leaves(fields, backend):
    return tuple(x.to(backend.device, backend.widest).requires_grad_() for x in fields)


def compare(found, expected, variables, **tolerance):
    weights = [torch.randn_like(x) for x in found]
    found, expected = (
        torch.autograd.grad(
            sum((x * w).sum() for x, w in zip(results, weights, strict=True)),
            variables,
            materialize_grads=True,
        )
        for results in (found, expected)
    )
    assert_same(found, expected, **tolerance or {"rtol": 1e-9, "atol": 1e-9})
