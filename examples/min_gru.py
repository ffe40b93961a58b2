"""A minGRU layer that learns to repeat the last marked value of a sequence."""

import lanefold
import torch
from torch import Tensor, nn

from examples.compare import compare


def with_a_loop(gates: Tensor, candidates: Tensor) -> Tensor:
    h, states = torch.zeros_like(gates[:, 0]), []
    for gate, candidate in zip(gates.unbind(1), candidates.unbind(1), strict=True):
        h = (1 - gate) * h + gate * candidate
        states.append(h)
    return torch.stack(states, 1)


def with_lanefold(gates: Tensor, candidates: Tensor) -> Tensor:
    return lanefold.linear_recurrence(1 - gates, gates * candidates, 1)


class MinGru(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        gates, candidates = self.linear(x).chunk(2, -1)
        return with_lanefold(gates.sigmoid(), candidates)


def make_batch() -> tuple[Tensor, Tensor]:
    values, marks = torch.randn(16, 128, 1), (torch.rand(16, 128, 1) < 0.1).float()
    return torch.cat([values, marks], -1), lanefold.linear_recurrence(1 - marks, marks * values, 1)


def train(steps: int = 300) -> list[float]:
    model = nn.Sequential(MinGru(2, 8), nn.Linear(8, 1))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    losses = []
    for _ in range(steps):
        inputs, targets = make_batch()
        loss = (model(inputs) - targets).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    compare(with_a_loop, with_lanefold, torch.rand(4, 2048, 64), torch.randn(4, 2048, 64))
    losses = train()
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
