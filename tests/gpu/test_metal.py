"""The MPS runtime, and the limits that the Metal emulator enforces."""

from concurrent.futures import ThreadPoolExecutor

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator, on_mps


def run(body, *, declarations="", blocks=1, threads=64):
    source = f"""
        using namespace lanefold;
        kernel void planted(device const u32* in [[buffer(0)]], device u32* out [[buffer(1)]],
                            uint2 b [[threadgroup_position_in_grid]],
                            uint t [[thread_index_in_simdgroup]]) {{
          {declarations}
          {body}
        }}"""
    buffers = torch.ones(2, 256, dtype=torch.int32)
    with emulate("metal") as gpu:
        gpu.run_source(source, "planted", blocks, threads, buffers)
    return buffers[1, :32].tolist()


@needs_emulator
@pytest.mark.slow
class TestEmulator:
    def test_inactive_lanes_give_garbage(self):
        out = run("if (t < 16) out[t] = shuffle_word(t, t + 8);", threads=32)
        assert out[:16] == [*range(8, 16), *[-1] * 8]

    def test_subnormals_are_flushed(self):
        assert run("out[t] = as_type<u32>(as_type<float>(in[t]) * 2.0F);", threads=32) == [0] * 32

    def test_groups_make_no_progress_together(self):
        body = "if (b.y == 0) out[0] = 0; else while (*(volatile device u32*)out == 1) {}"
        with pytest.raises(RuntimeError, match="deadlock"):
            run(body, blocks=50, threads=1)

    def test_threadgroup_memory_is_limited(self):
        body = "shared[t] = t; block_barrier(); out[t] = shared[31 - t];"
        assert run(body, declarations="threadgroup u32 shared[8192];", threads=32)[0] == 31
        with pytest.raises(RuntimeError, match="32 KiB"):
            run(body, declarations="threadgroup u32 shared[8193];", threads=32)

    def test_a_barrier_must_name_threadgroup_memory(self):
        body = """shared[t] = t; metal::threadgroup_barrier(metal::mem_flags::mem_none);
                  out[t] = shared[31 - t];"""
        with pytest.raises(RuntimeError, match="race"):
            run(body, declarations="threadgroup u32 shared[32];", threads=32)

    def test_there_is_no_double(self):
        with emulate("metal"), pytest.raises(RuntimeError, match="no 'double'"):
            lanefold.sum(torch.ones(3, dtype=torch.float64))


@needs_emulator
@pytest.mark.slow
def test_threads_on_their_own_streams_share_a_function():
    with emulate("metal"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lanefold.sum, torch.ones(24, 4000))) == [4000] * 24


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("torch_minor", [11, 13, 14])
def test_each_generation_of_the_shim(torch_minor):
    with emulate("metal", torch_minor=torch_minor):
        assert lanefold.cumsum(torch.ones(3000), 0)[-1] == 3000


@on_mps
def test_float64_gets_torchs_own_error(backend):
    x = torch.ones(3, device="mps")
    with pytest.raises(TypeError, match="float64"):
        lanefold.sum(x, dtype=torch.float64)
