"""Swaps lanefold into a small language model that knows nothing of it.

The model trains for a step and samples with top-p, first on stock torch and then on lanefold.
"""

import statistics
import time
from collections.abc import Callable

import lanefold
import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """Mixes each position with a gated average of those before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, -1, keepdim=True)
        gate, value = self.project((x - mean) * torch.rsqrt(variance + 1e-5)).chunk(2, -1)
        weight = gate.sigmoid()
        mixed: Tensor = (weight * value).cumsum(1) / weight.cumsum(1)
        return x + mixed


class Model(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Layer(width) for _ in range(4)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.embed(tokens)))
        return logits

    def loss(self, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(tokens[:, :-1]).mT, tokens[:, 1:])

    @torch.no_grad()
    def sample(self, tokens: Tensor, count: int, top_p: float = 0.9) -> Tensor:
        for _ in range(count):
            probabilities, order = self(tokens)[:, -1].softmax(-1).sort(descending=True)
            probabilities[probabilities.cumsum(-1) - probabilities > top_p] = 0
            tokens = torch.cat([tokens, order.gather(1, probabilities.multinomial(1))], 1)
        return tokens


def timed(job: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """A job's result, and its median milliseconds."""
    times = []
    for _ in range(5):
        torch.manual_seed(1)
        start = time.perf_counter()
        result = job().cpu()
        times.append(1e3 * (time.perf_counter() - start))
    return result, statistics.median(times)


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    torch.manual_seed(0)
    model = Model().to(device)
    tokens = torch.randint(256, (8, 1025), device=device)

    def train() -> Tensor:
        gradients = torch.autograd.grad(model.loss(tokens), list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    jobs = {"training step": train, "top-p sampling": lambda: model.sample(tokens[:, :256], 8)}
    before = [timed(job) for job in jobs.values()]
    lanefold.enable()  # the one line
    after = [timed(job) for job in jobs.values()]
    lanefold.disable()

    print(f"Agreement on {device}")
    gap = (after[0][0] - before[0][0]).norm() / before[0][0].norm()
    print(f"  relative difference of the gradients: {gap:.1e}")
    print(f"  same tokens: {torch.equal(after[1][0], before[1][0])}")
    print("Calls")
    for op, stats in lanefold.stats().items():
        print(f"  {op:16}{stats.served:6} served, {sum(stats.handed_back.values())} handed back")
    print("Times")
    for name, (_, stock), (_, ours) in zip(jobs, before, after, strict=True):
        print(f"  {name:16}{stock:6.1f} ms before, {ours:.1f} ms after ({stock / ours:.2f}x)")


if __name__ == "__main__":
    main()
