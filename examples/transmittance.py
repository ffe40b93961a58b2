"""The light that reaches each sample of rays that are packed end to end."""

import lanefold
import torch
from torch import Tensor

from examples.compare import compare


def with_padding(opacities: Tensor, offsets: Tensor) -> Tensor:
    counts = offsets.diff()
    real = torch.arange(int(counts.max())) < counts[:, None]
    padded = torch.ones(real.shape).masked_scatter(real, 1 - opacities)
    return torch.cat([torch.ones(len(counts), 1), padded[:, :-1]], 1).cumprod(1)[real]


def with_lanefold(opacities: Tensor, offsets: Tensor) -> Tensor:
    return lanefold.cumprod(1 - opacities, 0, exclusive=True, offsets=offsets)


def main() -> None:
    torch.manual_seed(0)
    counts = (torch.rand(8192) ** 3 * 256).long()  # some rays meet nothing
    offsets = lanefold.cumsum(counts, 0, include_initial=True)
    compare(with_padding, with_lanefold, torch.rand(int(offsets[-1])) / 10, offsets)


if __name__ == "__main__":
    main()
