"""The back ends that the suite runs on."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass

import lanefold
import torch

from tests.emulator import emulate


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    emulated: str | None = None

    @property
    def is_gpu(self):
        return self.name != "cpu"

    @property
    def is_metal(self):
        """Metal has no float64, and flushes subnormal numbers to zero."""
        return self.device == "mps" or self.emulated == "metal"

    @property
    def widest(self):
        return torch.float32 if self.is_metal else torch.float64

    def has(self, dtype):
        return not self.is_metal or dtype not in (torch.float64, torch.complex128)

    @property
    def long(self):
        """A length that is split between threads or blocks, and reaches several levels."""
        return 5000 if self.emulated else 300_000

    def context(self, **settings):
        return emulate(self.emulated, **settings) if self.emulated else nullcontext()

    def put(self, x):
        """`x` on this back end's device, with its strides and offset."""
        if self.device == "cpu":
            return x
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(self.device)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def run(self, op, x, *args, **kwargs):
        """`lanefold.op` on this back end, with its results on the CPU."""
        result = getattr(lanefold, op)(self.put(x), *args, **kwargs)
        return result.cpu() if isinstance(result, torch.Tensor) else tuple(r.cpu() for r in result)


BACKENDS = [Backend("cpu")]
if sys.platform == "linux":
    BACKENDS += [Backend(f"emulated_{name}", emulated=name) for name in ("cuda", "metal")]
if torch.cuda.is_available():
    BACKENDS.append(Backend("cuda", device="cuda"))
if torch.backends.mps.is_available():
    BACKENDS.append(Backend("mps", device="mps"))
