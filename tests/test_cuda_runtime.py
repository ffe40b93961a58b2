"""Building, caching and launching kernels."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lanefold
import pytest
import torch

from tests import nvrtc
from tests.emulator import compiler, emulate
from tests.marks import needs_emulator, needs_nvrtc, on_cuda
from tests.reference import assert_equal

pytestmark = needs_emulator


@pytest.fixture
def compiles(monkeypatch):
    """The names of the kernels that reach the compiler."""
    names, real = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *args: names.append(args[2]) or real(*args)
    )
    return names


def total(cache, count=100):
    with emulate("cuda", cache=cache):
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
        assert_equal(x, lanefold.cumsum(torch.ones(5000), 0))


@needs_nvrtc
def test_nvrtc_errors_carry_the_log():
    with pytest.raises(RuntimeError, match='identifier "missing" is undefined'):
        nvrtc.build("__global__ void f() { missing(); }", 90)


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
