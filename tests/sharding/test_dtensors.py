"""lanefold's functions take DTensors, and exchange states only along a sharded dim."""

import itertools
from functools import partial

import lanefold
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.support.monoids import RECURRENCE
from tests.support.ranks import on_ranks
from tests.support.shards import as_list, draw, exchanges

pytestmark = pytest.mark.slow

CALLS = {
    "cumsum": lambda f, t: f.cumsum(t["x"], 1, initial=t["seed"], reset=t["mask"]),
    "cummax": lambda f, t: f.cummax(t["x"], -2, reverse=True),
    "recurrence": lambda f, t: f.linear_recurrence(t["gain"], t["x"], 1, exclusive=True),
    "var": lambda f, t: f.var_mean(t["x"], 1, correction=0),
    "max": lambda f, t: f.max(t["x"], (1, 2), keepdim=True, where=t["mask"]),
    "all dims": lambda f, t: f.max(t["x"]),
    "sum": lambda f, t: f.sum(t["x"], 1, initial=t["seed"]),
}


def layouts(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    choices = Replicate(), Shard(0), Shard(1), Shard(2)
    for placements, (name, call) in itertools.product(
        itertools.product(choices, repeat=mesh.ndim), CALLS.items()
    ):
        whole = {"x": draw(shape=(3, 5, 2)), "gain": draw(shape=(2,)), "seed": draw(shape=(3, 2))}
        spread = {
            key: distribute_tensor(
                t, mesh, placements if key == "x" else None, src_data_rank=None
            ).requires_grad_()
            for key, t in whole.items()
        }
        whole["mask"] = spread["mask"] = torch.rand(5, 2) < 0.5
        leaves = [
            [t[key].requires_grad_() for key in ("x", "gain", "seed")] for t in (spread, whole)
        ]
        found, expected = (as_list(call(lanefold, t)) for t in (spread, whole))
        if expected[0].shape == whole["x"].shape:
            assert found[0].placements == placements

        found, weight = [r.full_tensor() for r in found], torch.randn_like(expected[0])
        gradients = [
            torch.autograd.grad(r[0], v, weight, allow_unused=True)
            for r, v in zip((found, expected), leaves, strict=True)
        ]
        torch.testing.assert_close(
            (found, [g if g is None else g.full_tensor() for g in gradients[0]]),
            (expected, list(gradients[1])),
            msg=lambda message, case=(name, placements): f"{case}: {message}",
        )


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
def test_every_placement(mesh_shape):
    on_ranks(3 if len(mesh_shape) == 1 else 4, layouts, mesh_shape)


def own_operators(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    combine, identity = RECURRENCE.combine, RECURRENCE.identity
    calls = {
        "scan": lambda a, b, seed: lanefold.scan(
            combine, (a, b), 1, identity=identity, initial=(1, seed)
        ),
        "reduce": lambda a, b, seed: lanefold.reduce(combine, (a, b), (0, 1), identity=identity),
        "map": lambda a, b, seed: [
            lanefold.map_reduce(torch.mul, "sum", a, b, dim=1, initial=seed)
        ],
    }
    choices = itertools.product((Replicate(), Shard(0), Shard(1)), repeat=mesh.ndim)
    for placements, (name, call) in itertools.product(choices, calls.items()):
        whole = [draw(shape=shape).requires_grad_() for shape in ((4, 5), (4, 5), (4,))]
        spread = [
            distribute_tensor(t.detach(), mesh, given, src_data_rank=None).requires_grad_()
            for t, given in zip(whole, (None, placements, None), strict=True)
        ]
        (found, count), expected = exchanges(partial(call, *spread)), call(*whole)
        kept = [p if p == Shard(0) and name == "map" else Replicate() for p in placements]
        assert found[-1].placements == (placements if name == "scan" else tuple(kept))
        if name != "reduce":
            assert count == placements.count(Shard(1))
        found, weights = [r.full_tensor() for r in found], [*map(torch.randn_like, expected)]
        gradients = torch.autograd.grad(found, spread, weights, allow_unused=True)
        assert gradients[1].placements == placements
        torch.testing.assert_close(
            (found, [g if g is None else g.full_tensor() for g in gradients]),
            (expected, torch.autograd.grad(expected, whole, weights, allow_unused=True)),
            msg=lambda message, case=(name, placements): f"{case}: {message}",
        )

    b, plain = spread[1].detach(), whole[1].detach()
    out = torch.empty_like(lanefold.sum(b, 1))
    assert lanefold.map_reduce(torch.mul, "sum", plain, b, dim=1, out=out) is out
    torch.testing.assert_close(out.full_tensor(), plain.square().sum(1))
    with pytest.raises(RuntimeError, match="Expected out tensors to have dtypes"):
        lanefold.scan(combine, (b, b), 1, identity=identity, out=(b.float(), b.float()))
    with pytest.raises(NotImplementedError, match="return_state does not go with a sharded dim"):
        lanefold.scan(combine, (b, b), 1, identity=identity, return_state=True)

    rows = distribute_tensor(plain, mesh, [Shard(0)] * mesh.ndim, src_data_rank=None)
    with pytest.raises(RuntimeError, match=r"initial has shape \[2\]"):
        lanefold.map_reduce(torch.mul, "sum", rows, rows, dim=1, initial=plain[:2, 0])
    with pytest.raises(RuntimeError, match="out= must have the shapes"):
        lanefold.map_reduce(torch.mul, "sum", rows, rows, dim=0, out=torch.empty_like(rows))
    mask = plain[:1] > 1
    spread_mask = distribute_tensor(mask, mesh, rows.placements, src_data_rank=None)
    found = lanefold.reduce(combine, (b, b), 1, identity=identity, where=spread_mask)
    expected = lanefold.reduce(combine, (plain, plain), 1, identity=identity, where=mask)
    torch.testing.assert_close([x.full_tensor() for x in found], [*expected])


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)], ids=str)
def test_own_operators_in_every_placement(mesh_shape):
    on_ranks(2 * len(mesh_shape), own_operators, mesh_shape)


def details():
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(12.0).view(4, 3)
    x, offsets = distribute_tensor(whole, mesh, [Shard(0)]), torch.tensor([0, 1, 3])
    assert exchanges(lambda: lanefold.cumsum(x, 0))[1] == 1
    (sums, state), count = exchanges(
        lambda: lanefold.cumsum(x, 1, offsets=offsets, return_state=True)
    )
    assert (count, state.placements) == (0, (Shard(0),))
    assert torch.equal(state.full_tensor(), lanefold.sum(whole, 1, offsets=offsets).double())

    seesaw = torch.tensor([1e-25, 1e-25, 1e25, 1e25], dtype=torch.bfloat16)
    gains = distribute_tensor(seesaw, mesh, [Shard(0)]).requires_grad_()
    lanefold.cumprod(gains, 0).full_tensor()[-1].backward()
    torch.testing.assert_close(gains.grad.full_tensor(), seesaw.flip(0), rtol=0.02, atol=0)

    out = torch.empty_like(sums)
    assert lanefold.cumsum(x, 0, out=out) is out
    assert torch.equal(out.full_tensor(), whole.cumsum(0))
    assert lanefold.amax(DTensor.from_local(whole, mesh, [Partial()])).full_tensor() == 22
    with pytest.raises(NotImplementedError, match="include_initial does not go with a sharded dim"):
        lanefold.cumsum(x, 0, include_initial=True)
    with pytest.raises(IndexError, match="out of range"):
        lanefold.var(x, 2)


def test_communication_options_and_errors():
    on_ranks(2, details)
