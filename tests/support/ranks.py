"""Runs a function on several gloo processes, over loopback."""

import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _main(rank, world, store, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world, rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(world, function, *arguments):
    """Raises what any rank raises. All draw the same random numbers."""
    multiprocessing.set_forkserver_preload(
        ["lanefold", "torch.distributed.tensor", "torch._dynamo"]
    )
    with tempfile.TemporaryDirectory() as folder:
        args = world, f"{folder}/store", function, arguments
        torch.multiprocessing.start_processes(_main, args, world, start_method="forkserver")
