"""lanefold.h serves a kernel of one's own: under nvcc and NVRTC, and on both emulated GPUs."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support import nvrtc
from tests.support.marks import needs_emulator, needs_nvrtc

pytestmark = [needs_emulator, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
HEADER = (Path(lanefold.include_dir()) / "lanefold.h").read_text()
LAYER_NORM = ROOT / "examples/layer_norm.cu"
platforms = pytest.mark.parametrize("platform", ["cuda", "metal"])

ENTRIES = {
    "cuda": """extern "C" __global__ void user(const i32* in, i64* out, u64*) {
        const u32 tid = threadIdx.x;""",
    "metal": """kernel void user(device const i32* in [[buffer(0)]], device i64* out [[buffer(1)]],
                                 uint warp [[simdgroup_index_in_threadgroup]],
                                 uint lane [[thread_index_in_simdgroup]]) {
        const u32 tid = warp * 32 + lane;""",
}
# A state of 64-bit values and a byte, which combines only with its neighbour.
INTERVALS = """
struct Intervals {
  struct State { i64 begin; i64 end; bool full; };
  static LF_FN State identity() { return {0, 0, false}; }
  static LF_FN State combine(State a, State b) {
    if (!a.full) return b;
    if (!b.full) return a;
    if (a.end != b.begin) return {-1, -2, true};
    return {a.begin, b.end, true};
  }
};
using State = Intervals::State;
LF_CONST i64 kFar = i64{1} << 40;
LF_FN State interval(i64 begin, i64 end) { return {kFar + begin, kFar + end, true}; }
LF_FN void put(LF_GLOBAL i64* out, int place, State s) {
  out[2 * place] = s.full ? s.begin - kFar : 0;
  out[2 * place + 1] = s.full ? s.end - kFar : 0;
}
"""


def branch(platform):
    """What the preprocessor leaves of the header."""
    metal, cuda = re.search(
        r"#ifdef __METAL_VERSION__\n(.*?)\n#else  // CUDA\n(.*)#endif\n#endif", HEADER, re.S
    ).groups()
    return f"{metal}\n" if platform == "metal" else cuda


def kernel(platform, declarations, body):
    shared = "__shared__" if platform == "cuda" else "threadgroup"
    body = body.replace("SHARED", shared)
    return f"\nusing namespace lanefold;\n{declarations}{ENTRIES[platform]}{body}}}"


def run(platform, declarations, body, threads, shape, *arguments):
    out = torch.full(shape, -9)
    with emulate(platform) as gpu:
        for given in arguments or [0]:
            source = branch(platform) + kernel(platform, declarations, body)
            gpu.run_source(
                source,
                "user",
                1,
                threads,
                [torch.tensor([given], dtype=torch.int32), out.fill_(-9)],
                bare=True,
            )
            yield out.tolist()


@platforms
def test_warps(platform):
    body = """
        using Eight = Warp<Intervals, 8>;
        const State mine = interval(tid, tid + 1);
        put(out, tid, Warp<Intervals>::reduce(mine, tid));
        put(out, 64 + tid, Warp<Intervals>::inclusive_scan(mine, tid));
        put(out, 128 + tid, Eight::reduce(mine, tid));
        put(out, 192 + tid, Eight::exclusive_scan(mine, tid, interval(-5, tid / 8 * 8)));
        const Bytes::State byte = {{static_cast<u8>(tid), 1, 2}};
        out[512 + 2 * tid] = Warp<Bytes>::inclusive_scan(byte, tid).at[0];
        out[513 + 2 * tid] = Warp<Bytes>::reduce(byte, tid).at[2];"""
    odd_size = """struct Bytes {
          using State = Array<u8, 3>;
          static LF_FN State identity() { return {}; }
          static LF_FN State combine(State a, State b) {
            return {{u8(a.at[0] + b.at[0]), 0, u8(a.at[2] + b.at[2])}};
          }
        };"""
    [found] = run(platform, INTERVALS + odd_size, body, 64, (5, 64, 2))
    for t in range(64):
        warp, eight = t // 32 * 32, t // 8 * 8
        expected = (
            [warp, warp + 32],
            [warp, t + 1],
            [eight, eight + 8],
            [-5, t],
            [sum(range(warp, t + 1)) % 256, 64],
        )
        assert tuple(row[t] for row in found) == expected


BLOCK = """
    using B = Block<Intervals, kThreads>;
    SHARED B::Shared shared;
    SHARED B::Tree tree;
    const int count = in[0];
    Array<State, kItems> items[4];
    for (int k = 0; k < kItems; ++k) {
      const int at = tid * kItems + k;
      const State item = interval(at < count ? at : -7, at < count ? at + 1 : -7);
      for (int j = 0; j < 4; ++j) items[j].at[k] = item;
    }
    Running running = {interval(-3, 0), tid};
    State totals[6];
    totals[0] = B::reduce(items[0], shared, tid, count);
    totals[1] = B::reduce(items[0], tree, tid, count);
    totals[2] = B::inclusive_scan(items[0], shared, tid, count);
    totals[3] = B::exclusive_scan(items[1], shared, tid, count, interval(-5, 0));
    totals[4] = B::inclusive_scan_tile(items[2], shared, tid, count, running);
    for (int k = 0; k < kItems; ++k) {
      const int at = tid * kItems + k;
      if (at < count) items[3].at[k] = interval(count + at, count + at + 1);
    }
    totals[5] = B::exclusive_scan_tile(items[3], shared, tid, count, running);
    for (int k = 0; k < kItems; ++k) {
      const int row = (tid * kItems + k) * 10;
      for (int j = 0; j < 4; ++j) put(out, row + j, items[j].at[k]);
      for (int j = 0; j < 6; ++j) put(out, row + 4 + j, totals[j]);
    }"""
# Any lane but the first would give a wrong prefix, and any warp but the first a wrong one later.
RUNNING = """
struct Running {
  State before;
  u32 tid;
  LF_FN State operator()(State total) {
    const State prefix = before;
    before = Intervals::combine(before, total);
    return choose(tid == 0, prefix, interval(99, 99));
  }
};
"""


def block_declarations(threads, items):
    return (
        f"{INTERVALS}{RUNNING}LF_CONST int kThreads = {threads};\nLF_CONST int kItems = {items};\n"
    )


@platforms
@pytest.mark.parametrize(
    ("threads", "items"), [(1, 2), (7, 1), (32, 3), (77, 3), (96, 1), (256, 2)]
)
def test_blocks(platform, threads, items):
    size = threads * items
    counts = sorted({0, 1, size // 2, max(size - items - 1, 0), size})
    results = run(
        platform, block_declarations(threads, items), BLOCK, threads, (size, 10, 2), *counts
    )
    for count, found in zip(counts, results, strict=True):
        totals = [[0, count]] * 5 + [[count, 2 * count]]
        for t in range(size):
            scans = (
                [[0, t + 1], [-5, t], [-3, t + 1], [-3, count + t]] if t < count else [[-7, -7]] * 4
            )
            assert found[t] == scans + totals


MONOIDS = """
    const float x = float(int(tid * 37 % 50) - 20);
    using Sums = Block<monoids::Sum<u64>, 64>;
    SHARED Sums::Shared sums;
    const Array<u64, 1> one = {{u64{tid} << 33}};
    const u64 sum = Sums::reduce(one, sums, tid);
    const auto least = total<monoids::Argmin<float>>(x, tid);
    const auto most = total<monoids::Argmax<float>>(x, tid);
    const auto moments = total<monoids::Welford<float>>(x, tid, 32);
    const i64 results[] = {
        i64(sum >> 33), i64(least.first), least.second, i64(most.first), most.second,
        i64(total<monoids::Min<u32>>(~tid, tid).first),
        total<monoids::Max<i64>>(-i64(tid) - 1, tid).first,
        i64(total<monoids::Product<float>>(tid < 16 ? 1.0995116e12F : 9.094947e-13F, tid).first),
        total<monoids::Product<i32>>(tid < 5 ? 3 : 1, tid).first,
        i64(moments.first * 100), i64(moments.second * 32)};
    if (tid == 5) for (int k = 0; k < 11; ++k) out[k] = results[k];"""
TOTAL = """
template <class M>
LF_FN auto total(typename M::Value x, u32 tid, typename M::Value freedom = 1)
    -> decltype(finish<M>(M::identity())) {
  return finish<M>(Warp<M>::reduce(lift<M>(x, tid), tid), freedom);
}
"""


@platforms
def test_built_in_monoids(platform):
    """The product is of 2^40 sixteen times, then 2^-40 as often."""
    [found] = run(platform, TOTAL, MONOIDS, 64, (11,))
    x = (torch.arange(32) * 37 % 50 - 20).double()
    extremes = [x.min(), x.argmin(), x.max(), x.argmax(), 2**32 - 32, -1]
    assert found == [sum(range(64)), *extremes, 1, 243, int(x.var(correction=0) * 100), x.sum()]


@pytest.mark.parametrize("columns", [5, 1000])
def test_layer_norm(columns):
    x, (weight, bias) = torch.randn(3, columns) + 100, torch.randn(2, columns)
    y, means, scales = torch.empty_like(x), torch.empty(3, 1), torch.empty(3, 1)
    numbers = torch.tensor([columns], dtype=torch.int32), torch.tensor([1e-5])
    source = LAYER_NORM.read_text().replace("#include <lanefold.h>", HEADER)
    with emulate("cuda") as gpu:
        gpu.run_source(
            source, "layer_norm", 3, 96, [x, y, means, scales, weight, bias, *numbers], bare=True
        )
    expected = torch.native_layer_norm(x.double(), [columns], weight.double(), bias.double(), 1e-5)
    torch.testing.assert_close(
        (y, means, scales), expected, check_dtype=False, rtol=1e-5, atol=3e-5
    )


def cuda_sources():
    docs = re.findall(r"```cuda\n(.*?)```", (ROOT / "docs/collectives.md").read_text(), re.DOTALL)
    tests = kernel("cuda", block_declarations(77, 3), BLOCK)
    return [LAYER_NORM.read_text(), *docs, f"#include <lanefold.h>\n{tests}"]


@needs_nvrtc
def test_nvrtc_compiles_it():
    for source in cuda_sources():
        assert nvrtc.build(source.replace("#include <lanefold.h>", HEADER), 90).startswith(
            b"\x7fELF"
        )


def test_nvcc_compiles_it(tmp_path):
    [nvcc] = (
        path.locate()
        for path in importlib.metadata.files("nvidia-cuda-nvcc")
        if path.name == "nvcc"
    )
    flags = ["-cubin", "-arch=sm_90", "-Werror=all-warnings", "-I", lanefold.include_dir()]
    for source in cuda_sources():
        (tmp_path / "user.cu").write_text(source)
        subprocess.run([nvcc, *flags, "user.cu"], cwd=tmp_path, check=True)
        assert (tmp_path / "user.cubin").read_bytes().startswith(b"\x7fELF")
