"""Building, caching and launching kernels."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lanefold
import pytest
import torch

from tests.emulator import compiler, emulate
from tests.support import nvrtc
from tests.support.marks import needs_emulator, needs_nvrtc, on_cuda
from tests.support.reference import assert_equal

pytestmark = [needs_emulator, pytest.mark.slow]


@pytest.fixture
def compiles(monkeypatch):
    """The names of the kernels that reach the compiler."""
    names, real = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *args: names.append(args[2]) or real(*args)
    )
    return names


def total(cache, count=100, **settings):
    with emulate("cuda", cache=cache, checks_kernels=False, **settings):
        return lanefold.sum(torch.ones(count)).item()


def test_a_kernel_serves_many_sizes_and_later_processes(tmp_path, compiles):
    assert [total(tmp_path / "first", count) for count in (100, 104, 128)] == [100, 104, 128]
    assert len(compiles) == 1
    assert total(shutil.copytree(tmp_path / "first", tmp_path / "second")) == 100
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:-9] + b"?" * 9]
)
def test_a_damaged_entry_is_a_miss(tmp_path, compiles, damage):
    total(tmp_path / "first")
    (entry,) = shutil.copytree(tmp_path / "first", tmp_path / "second").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert total(tmp_path / "second") == 100
    assert len(compiles) == 2


def test_a_patch_release_of_nvrtc_compiles_afresh(tmp_path, compiles):
    assert [total(tmp_path, nvrtc_patch=patch) for patch in (48, 88)] == [100, 100]
    assert len(compiles) == 2


def test_an_entry_does_not_hold_the_source(tmp_path):
    total(tmp_path)
    (entry,) = tmp_path.iterdir()
    assert b"struct Config" not in entry.read_bytes()


def test_the_cache_drops_what_has_gone_unused_the_longest(tmp_path):
    total(tmp_path / "first")
    cache = shutil.copytree(tmp_path / "first", tmp_path / "second")
    (used,) = cache.iterdir()
    os.utime(used, (1, 1))
    old, newer, foreign = (
        cache / name for name in ("0" * 32 + ".lanefold", "1" * 32 + ".lanefold", "weights")
    )
    for path, time in ((foreign, 2), (old, 3), (newer, 4)):
        with path.open("wb") as file:
            file.truncate(200 << 20)
        os.utime(path, (time, time))
    assert [total(cache), total(cache, 101)] == [100, 101]
    assert [path.exists() for path in (used, old, newer, foreign)] == [True, False, True, True]


def test_a_kernel_that_did_not_compile_is_not_tried_again(tmp_path, monkeypatch):
    real, names = compiler.compile_kernel, []

    def fail(platform, source, name, path):
        names.append(platform)
        return real(platform, "#error planted\n" + source, name, path)

    monkeypatch.setattr(compiler, "compile_kernel", fail)
    for platform in ("cuda", "metal"):
        for count in (100, 100, 104):
            with emulate(platform, cache=tmp_path), pytest.raises(RuntimeError, match="planted"):
                lanefold.sum(torch.ones(count))
    assert names == ["cuda", "metal"]


def test_a_plan_is_reused_only_for_the_same_call():
    flat = torch.randint(-8, 9, (1300,)).float()
    with emulate("cuda"):
        for start, step, initial in [(0, 1, 1), (1, 1, 1), (0, 2, 1), (0, 1, 2), (4, 1, 1)]:
            x = flat[start::step][:600].view(3, 200)
            assert_equal(lanefold.cumsum(x, 1, initial=initial), x.cumsum(1) + initial)
            assert_equal(lanefold.cumsum(x, 1, reverse=True), x.flip(1).cumsum(1).flip(1))
            torch.testing.assert_close(
                lanefold.var(x, 1, correction=initial), x.var(1, correction=initial)
            )


def test_a_kernel_takes_37_dims_that_cannot_be_merged():
    def total(rank):
        with emulate("cuda", executes=False) as gpu:
            lanefold.sum(
                torch.empty(rank + 1).as_strided([2] * rank, [1] * rank), list(range(1, rank))
            )
        return gpu.launches[0].constant("AxisRank")

    assert total(37) == "36"
    with pytest.raises((ValueError, RuntimeError), match="more dims that cannot be merged"):
        total(38)


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    assert total(tmp_path / "file" / "cache") == 100


def test_threads_with_no_context_share_one_first_compile(tmp_path, compiles):
    with emulate("cuda", cache=tmp_path), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lanefold.sum, torch.ones(8, 100))) == [100] * 8
    assert len(compiles) == 1


def test_a_failed_build_of_a_later_pass_leaves_the_input_whole(tmp_path, monkeypatch):
    real = compiler.compile_kernel

    def break_last_pass(platform, source, *rest):
        return real(
            platform, source + "#error planted\n" * ("kSchedule = kRescan" in source), *rest
        )

    x = torch.ones(5000)
    with emulate("cuda", cache=tmp_path, forward_progress=False) as gpu:
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "compile_kernel", break_last_pass)
            with pytest.raises(RuntimeError, match=r"(?s)did not compile.*#error planted"):
                lanefold.cumsum(x, 0, out=x)
            assert (x == 1).all()
            with lanefold.enabled(), pytest.warns(UserWarning, match="#error planted"):
                x.cumsum_(0)
        assert not gpu.launches
        assert lanefold.stats()["cumsum"].handed_back == {"kernel did not build": 1}
        assert_equal(x, torch.ones(5000).cumsum(0))


@needs_nvrtc
def test_nvrtc_errors_carry_the_log():
    with pytest.raises(RuntimeError, match='identifier "missing" is undefined'):
        nvrtc.build("__global__ void f() { missing(); }", 90)


@needs_nvrtc
def test_ptx_names_the_patch_release_of_nvrtc():
    assert re.search(rb"V\d+\.\d+\.\d+", nvrtc.build("", 990))


@needs_nvrtc
def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b".entry" in nvrtc.build("__global__ void f() {}", 990)


@on_cuda
def test_work_goes_on_the_current_stream_with_no_sync(backend):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        # Loading a kernel, torch's too, waits for the device.
        lanefold.cumsum(torch.zeros(backend.long, device="cuda").add_(1), 0)
        x = torch.zeros(backend.long, device="cuda")
        torch.cuda._sleep(500_000_000)
        result = lanefold.cumsum(x.add_(1), 0)
        assert not side.query()
    side.synchronize()
    assert result[-1] == backend.long


@on_cuda
def test_a_first_call_inside_graph_capture(backend):
    # No other test has this many dims, so the kernel is built during the capture.
    x = torch.ones([2] * 7 + [backend.long], device="cuda").permute(6, 5, 4, 3, 2, 1, 0, 7)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = lanefold.cumsum(x, -1)
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
        assert (result[..., -1] == value * backend.long).all()


@on_cuda
def test_every_device_from_a_fresh_thread(backend):
    inputs = [torch.ones(backend.long, device=index) for index in range(torch.cuda.device_count())]
    with ThreadPoolExecutor(len(inputs)) as pool:
        totals = list(pool.map(lanefold.sum, inputs))
    assert [(t.device, t.item()) for t in totals] == [(x.device, backend.long) for x in inputs]


@on_cuda
def test_backward_runs_on_autograds_thread_and_the_forward_stream(backend):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), lanefold.enabled():
        x = torch.ones(backend.long, device="cuda", requires_grad=True)
        (lanefold.cumprod(x, 0).sum() + x.cumsum(0).sum()).backward()
    side.synchronize()
    assert_equal(x.grad, 2 * torch.arange(backend.long, 0, -1.0))
    assert lanefold.stats()["cumsum"].served == 2


@on_cuda
def test_bad_offsets_trip_an_assertion(backend):
    program = """if True:
        import lanefold, torch
        offsets = torch.tensor([0, 2**30, 8], device="cuda")
        lanefold.cumsum(torch.ones(8, device="cuda"), 0, offsets=offsets).cpu()"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "offsets must rise" in result.stderr
    assert "device-side assert" in result.stderr
