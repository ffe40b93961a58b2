"""Generalised advantage estimation over episodes that end at any step."""

import lanefold
import torch
from torch import Tensor

from examples.compare import compare

GAMMA, LAMBDA = 0.99, 0.95


def with_a_loop(errors: Tensor, done: Tensor) -> Tensor:
    advantages = torch.empty_like(errors)
    later = torch.zeros_like(errors[:, 0])
    for t in reversed(range(errors.shape[1])):
        later = errors[:, t] + GAMMA * LAMBDA * later * ~done[:, t]
        advantages[:, t] = later
    return advantages


def with_lanefold(errors: Tensor, done: Tensor) -> Tensor:
    return lanefold.linear_recurrence(GAMMA * LAMBDA, errors, 1, reverse=True, reset=done)


def main() -> None:
    torch.manual_seed(0)
    rewards, values = torch.randn(1024, 512), torch.randn(1024, 513)
    done = torch.rand(1024, 512) < 0.01
    errors = rewards + GAMMA * values[:, 1:] * ~done - values[:, :-1]
    compare(with_a_loop, with_lanefold, errors, done)


if __name__ == "__main__":
    main()
