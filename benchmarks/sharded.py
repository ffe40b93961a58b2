"""Times folds along a sharded dim, against stock DTensor. Start it with torchrun."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lanefold
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.contenders import as_tensors
from benchmarks.timing import print_row


def seconds(call: Callable[[], Any], device: str, repeats: int) -> float:
    """Every rank must make as many calls, so this counts them and does not watch the clock."""
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--length", type=int, default=2**22)
    parser.add_argument("--ops", nargs="*", default=["cumsum", "var", "logsumexp"])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
    mesh = init_device_mesh(args.device, (dist.get_world_size(),))
    torch.manual_seed(0)
    x = distribute_tensor((torch.randn(args.length) * 1e-4).exp(), mesh, [Shard(0)])

    show = print_row if dist.get_rank() == 0 else lambda label, cells: None
    show(f"{mesh.size()} ranks, times stock's speed", ["stock us", "DTensor", "checked"])
    for op in args.ops:
        calls = [partial(getattr(module, op), x, 0) for module in (torch, lanefold)]
        found, expected = (as_tensors(call())[0].full_tensor() for call in calls)  # type: ignore[attr-defined]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
        calls.append(partial(getattr(lanefold.distributed, op), x.to_local(), 0))
        stock, *ours = (seconds(call, args.device, args.repeats) for call in calls)
        show(op, [stock * 1e6, *(stock / t for t in ours)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
