"""The CPU kernels follow torch's choice of instruction set, and so ATEN_CPU_CAPABILITY."""

import lanefold
import torch

from tests.support.marks import on_cpu


@on_cpu
def test_the_instruction_set_is_torchs(backend):
    names = {"AVX512": "avx512", "AVX2": "avx2"}
    expected = names.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    assert lanefold.instruction_set() == expected
