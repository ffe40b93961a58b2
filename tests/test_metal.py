"""The MPS runtime, the known-answer check, and the limits that the Metal emulator enforces."""

import lanefold
import pytest
import torch

from tests.emulator import compiler, emulate
from tests.marks import needs_emulator, on_mps
from tests.reference import assert_equal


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


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Gives a Metal GPU that has built nothing yet, and whose compiler changes the source."""
    real = compiler.compile_kernel

    def plant(old, new):
        def compile_kernel(platform, source, *rest):
            assert old in source
            return real(platform, source.replace(old, new), *rest)

        monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
        return emulate("metal", cache=tmp_path)

    return plant


@needs_emulator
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


SHUFFLE = "return metal::simd_shuffle(word, static_cast<u16>(lane));"
HIGH_WORDS = "for (u32 k = 0; k < sizeof(T) / 4; ++k)"


@needs_emulator
class TestKnownAnswers:
    @pytest.mark.parametrize(
        ("op", "dtype", "old", "new"),
        [
            ("cumsum", torch.float32, SHUFFLE, "return word;"),
            ("var", torch.float16, SHUFFLE, "return word;"),
            ("argmax", torch.int32, "a.position < b.position", "a.position > b.position"),
            ("sum", torch.int64, HIGH_WORDS, "for (u32 k = 0; k < 1; ++k)"),
            ("cumprod", torch.bfloat16, "bfloat16_bits(x))", "bfloat16_bits(-x))"),
            ("cumsum", torch.bool, "+ 1) * C::kFanout - 1;", "+ 1) * C::kFanout - 2;"),
            ("amax", torch.float32, "a == a ? larger(a, b) : a", "larger(a, b)"),
        ],
    )
    def test_a_kernel_that_is_wrong_never_meets_the_data(self, plant, op, dtype, old, new):
        x = torch.ones(8, 4096, dtype=dtype)
        out = getattr(torch, op)(x, 1).fill_(7)
        with plant(old, new), pytest.raises(RuntimeError, match="failed its known-answer check"):
            getattr(lanefold, op)(x, 1, out=out)
        assert (out == 7).all()

    @pytest.mark.parametrize(
        ("new", "cause"), [("return word;", "known-answer"), ("return missing;", "'missing'")]
    )
    def test_the_swap_in_hands_back_and_warns_once(self, plant, new, cause):
        x = torch.arange(300.0)
        with plant(SHUFFLE, new) as gpu, lanefold.enabled():
            with pytest.warns(UserWarning, match=cause) as warned:
                results = [x.cumsum(0), x.cumsum(0)]
            assert len(gpu.launches) <= 3
        assert len(warned) == 1
        assert_equal(results, [x.cumsum(0)] * 2)
        assert lanefold.stats()["cumsum"].handed_back == {"kernel did not build": 2}

    def test_the_check_is_small_and_runs_once(self, tmp_path):
        x = torch.ones(40, 2**15)
        with emulate("metal", shrunk=False, cache=tmp_path) as gpu:
            lanefold.sum(x, 1)
            first = list(gpu.launches)
            lanefold.sum(x, 1)
        real = gpu.launches[len(first) :]
        assert first[-len(real) :] == real
        assert {launch.source for launch in first[: -len(real)]} == {
            launch.source for launch in real
        }
        assert first[0].blocks < real[0].blocks / 10

    def test_fast_math_does_not_break_nan(self, plant, monkeypatch):
        monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
        with plant("", ""):
            assert lanefold.argmax(torch.tensor([2, torch.nan, 7, torch.nan])) == 1

    def test_a_compiler_that_ignores_safe_mode_is_caught(self, plant, monkeypatch):
        monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
        with (
            plant("#pragma METAL fp math_mode(safe)", ""),
            pytest.raises(RuntimeError, match="NaN"),
        ):
            lanefold.argmax(torch.tensor([2, torch.nan, 7, torch.nan]))


@needs_emulator
@pytest.mark.parametrize("torch_minor", [11, 13, 14])
def test_each_generation_of_the_shim(torch_minor):
    with emulate("metal", torch_minor=torch_minor):
        assert lanefold.cumsum(torch.ones(3000), 0)[-1] == 3000


@on_mps
def test_float64_gets_torchs_own_error(backend):
    x = torch.ones(3, device="mps")
    with pytest.raises(TypeError, match="float64"):
        lanefold.sum(x, dtype=torch.float64)
