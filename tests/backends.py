"""The back ends that the suite runs on."""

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


BACKENDS = [Backend("cpu"), Backend("emulated_cuda", emulated="cuda")]
if torch.cuda.is_available():
    BACKENDS.append(Backend("cuda", device="cuda"))
