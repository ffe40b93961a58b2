"""A gated recurrence over a sequence that no one rank holds, and a step of its training.

torchrun --standalone --nproc-per-node 2 -m examples.sharded_recurrence
"""

import lanefold
import torch
import torch.distributed as dist
from torch import Tensor

BATCH, LENGTH, WIDTH = 2, 8192, 32


def gates(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    keep = (x @ weight).sigmoid()
    return keep, (1 - keep) * x


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    x, weight = torch.randn(BATCH, LENGTH, WIDTH), torch.randn(WIDTH, WIDTH, requires_grad=True)

    # Ranks exchange a few numbers for each batch entry and channel, however long the sequence is.
    h = lanefold.distributed.linear_recurrence(*gates(x.tensor_split(ranks, 1)[rank], weight), 1)
    loss = lanefold.distributed.mean(h.square(), (1, 0, 2))
    [gradient] = torch.autograd.grad(loss, weight)
    dist.all_reduce(gradient)  # as for any weight that ranks share

    whole = lanefold.linear_recurrence(*gates(x, weight), 1).square().mean()
    torch.testing.assert_close((loss, gradient), (whole, *torch.autograd.grad(whole, weight)))
    if rank == 0:
        print(f"loss {loss:.4f} on {ranks} ranks; it and its gradient match one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
