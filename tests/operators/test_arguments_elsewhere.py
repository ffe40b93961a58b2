"""Own operators and sharded calls treat their arguments as the built-in functions do."""

import lanefold
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.operators.test_arguments import NOT_DENSE, shrunk
from tests.support.marks import on_cpu
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits


@on_cpu
def test_own_operators_take_numpys_names_and_numbers(backend):
    def calls(x):
        one, zero = np.int64(1), np.float32(0)
        return (
            lanefold.scan(torch.add, x, one, identity=zero, initial=np.float32(2)),
            lanefold.reduce(torch.add, x, axis=(one,), keepdims=True, identity=zero),
            lanefold.map_reduce(torch.neg, "vector_norm", x, axis=one, ord=np.float32(1)),
        )

    x = torch.arange(6.0).view(2, 3)
    right = x.cumsum(1) + 2, x.sum(1, keepdim=True), x.sum(1)
    assert_same_bits(calls(x), right)
    assert_same_bits(torch.compile(calls, fullgraph=True, backend="aot_eager")(x), right)


@pytest.mark.parametrize("kind", NOT_DENSE)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_own_operators_name_a_tensor_that_is_not_dense(kind):
    odd = NOT_DENSE[kind](torch.ones(2, 3))
    with pytest.raises(NotImplementedError, match=f"takes no .*{kind}"):
        lanefold.scan(torch.add, odd, 1, identity=0)


def _sharded_calls():
    sharded, rank = lanefold.distributed, dist.get_rank()
    x = torch.tensor([[[70000.0], [10000.0]][rank]])
    assert sharded.sum(input=x, axis=np.int64(1), keepdims=True).tolist() == [[80000]]
    assert sharded.vector_norm(x, (torch.tensor(1),), ord=np.float32(1)).tolist() == [80000]
    assert sharded.mean(x, 1, dtype=torch.half).tolist() == [40000]
    ones = torch.ones(1, dtype=torch.complex64)
    assert sharded.linear_recurrence(np.complex64(1j), ones, axis=0) == [1, 1 + 1j][rank]
    with pytest.raises(NotImplementedError, match="sparse"):
        sharded.sum(x.to_sparse(), 1)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        sharded.logsumexp(shrunk(x.half(), keep=False), 1)

    small = torch.tensor([[4, 9][rank]], dtype=torch.uint8)
    assert sharded.amax(small, 0, initial=-1) == 9
    for op in ("amax", "max", "aminmax", "cummax"):
        with pytest.raises((ValueError, RuntimeError), match="without overflow"):
            getattr(sharded, op)(small, 0, initial=300)

    mesh = init_device_mesh("cpu", (2,))
    whole = distribute_tensor(torch.ones(2, 2), mesh, [Shard(1)])
    with pytest.raises(RuntimeError, match="Expected out tensor to have dtype"):
        lanefold.amax(whole, 1, out=whole.amax(1).long())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        lanefold.cumsum(whole.clone().requires_grad_(), 1, out=whole)


@pytest.mark.slow
def test_sharded_calls():
    on_ranks(2, _sharded_calls)
