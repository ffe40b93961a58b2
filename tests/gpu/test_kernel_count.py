"""Few kernels serve many shapes, as each one stalls a program while it compiles."""

import random

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator

pytestmark = [needs_emulator, pytest.mark.slow]

# Every short length, then each residue modulo 16 on both sides of each step of a power of two.
LENGTHS = sorted(
    {*range(1, 300)}
    | {
        min(base * eighths // 8 + offset, 8192)
        for base in (256, 512, 1024, 2048, 4096)
        for eighths in range(8, 17)
        for offset in (-16, -4, -1, 0, 1, 2, 4, 8, 16)
    }
)
# Each gives a tensor with a dim of this length, as a view of one flat tensor, and that dim.
LAYOUTS = {
    "rows": lambda flat, batch, n: (flat.as_strided((batch, n), (n, 1)), 1),
    "sliced": lambda flat, batch, n: (flat.as_strided((batch, n), (8192, 1)), 1),
    "columns": lambda flat, batch, n: (flat.as_strided((batch, n, 64), (64 * n, 64, 1)), 1),
    "narrow": lambda flat, batch, n: (flat.as_strided((batch, n, 3), (3 * n, 3, 1)), 1),
}


def kernels(gpu):
    return {launch.source for launch in gpu.launches}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *[(op, torch.float32) for op in ("cumsum", "cummax", "sum", "argmax", "var")],
        *[(op, torch.bfloat16) for op in ("cumsum", "logsumexp", "var")],
        *[(op, torch.int64) for op in ("cumsum", "amax")],
        *[(op, torch.bool) for op in ("cumsum", "any")],
        ("cumprod", torch.float64),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_twelve_kernels_serve_every_length(op, dtype, layout):
    for batch in (1, 8) if layout == "columns" else (1, 8, 600):
        flat = torch.empty(batch * 8192 * (64 if layout == "columns" else 3), dtype=dtype)
        with emulate("cuda", shrunk=False, executes=False) as gpu:
            for length in LENGTHS:
                getattr(lanefold, op)(*LAYOUTS[layout](flat, batch, length))
        assert len(gpu.launches) >= len(LENGTHS)
        assert len(kernels(gpu)) <= 12, batch


@pytest.mark.parametrize(
    ("platform", "architecture", "op", "dtype", "shape"),
    [
        ("cuda", 90, "mean", torch.float32, (128, 17)),
        ("cuda", 86, "cumsum", torch.float32, (2, 1)),
        ("cuda", 75, "std", torch.float64, (128, 5)),
        ("cuda", 75, "argmax", torch.int64, (128, 3)),
        ("metal", 90, "cumsum", torch.int32, (2, 3)),
        ("metal", 90, "cumsum", torch.complex64, (2, 32)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_twelve_kernels_on_other_gpus_and_shapes(platform, architecture, op, dtype, shape):
    batch, inner = shape
    flat = torch.empty(batch * 8192 * inner, dtype=dtype)
    with emulate(platform, architecture=architecture, shrunk=False, executes=False) as gpu:
        for length in LENGTHS:
            getattr(lanefold, op)(flat[: batch * length * inner].view(batch, length, inner), 1)
    assert 1 < len(kernels(gpu)) <= 12


class Replayed(torch.utils._python_dispatch.TorchDispatchMode):
    """Runs a program on stock torch, and plans each of its scans and reductions for a GPU too."""

    def __init__(self):
        super().__init__()
        self.names = set(torch.ops.lanefold._choices()[0])
        self.sources = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in self.names:
            with emulate("cuda", shrunk=False, executes=False) as gpu, lanefold.enabled():
                function(*args, **kwargs or {})
            self.sources |= kernels(gpu)
        return function(*args, **kwargs or {})


def test_thirty_kernels_serve_a_hundred_requests():
    from transformers import LlamaConfig, LlamaForCausalLM

    # Attention alone would take minutes, and has no scan or reduction. The norm and the masks stay.
    sizes = {"vocab_size": 4000, "hidden_size": 64, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=0, **sizes)).eval()
    draw = random.Random(0)
    with Replayed() as replayed:
        for _ in range(100):
            tokens = torch.randint(3, 4000, (draw.randint(1, 16), draw.randint(16, 1450)))
            mask = torch.ones_like(tokens)
            mask[1:, : draw.randint(0, 15)] = 0
            sampling = {"do_sample": True, "top_p": 0.9} if draw.random() < 0.5 else {}
            model.generate(
                tokens, attention_mask=mask, max_new_tokens=3, pad_token_id=0, **sampling
            )
    assert {"cumsum", "any", "max", "mean", "argmax"} <= set(lanefold.stats())
    assert not any(stats.handed_back for stats in lanefold.stats().values())
    assert len(replayed.sources) <= 30
