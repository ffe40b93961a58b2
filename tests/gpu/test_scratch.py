"""A small call that needs scratch is one launch, on any stream and in a graph."""

from concurrent.futures import ThreadPoolExecutor

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator, on_cuda
from tests.support.reference import assert_equal, assert_same_bits

pytestmark = [needs_emulator, pytest.mark.slow]

# Under shrunk tiles, each needs scratch. The values are small integers, so that results are exact.
CALLS = [
    ("cumsum", (5000,), 0),
    ("cummax", (700, 32), 0),
    ("sum", (3, 4096), 1),
    ("max", (3001,), 0),
    ("sum", (600, 16), 0),
    ("amin", (900, 3), 0),
]


def draw(shape, device="cpu"):
    return torch.randint(-8, 9, shape, device=device).float()


def check_all():
    for op, shape, dim in CALLS:
        x = draw(shape)
        assert_equal(getattr(lanefold, op)(x, dim), getattr(torch, op)(x, dim))


@pytest.mark.parametrize(
    ("op", "shape", "dim"),
    [
        ("cumsum", (1, 128256), 1),
        ("cumsum", (4, 512, 768), 1),
        ("cummax", (1000000,), 0),
        ("argmax", (8, 128256), 1),
        ("std_mean", (128, 128, 128), None),
        ("sum", (8192, 256), 0),
        ("var", (100001, 3), 0),
    ],
    ids=str,
)
def test_one_launch_and_no_clear(op, shape, dim):
    x = torch.empty(shape)
    with emulate("cuda", shrunk=False, executes=False):
        getattr(lanefold, op)(x, dim)
    with emulate("cuda", shrunk=False, executes=False) as gpu:
        getattr(lanefold, op)(x, dim)
    [launch] = gpu.launches
    assert launch.scratch_bytes > 0
    assert not gpu.clears


def test_calls_of_every_kind_share_a_streams_scratch_past_its_last_epoch():
    with emulate("cuda", checks_kernels=False) as gpu:
        for _ in range(6):
            check_all()
    assert [launch.constant("Schedule") for launch in gpu.launches] == ["kSinglePass"] * 36
    assert 2 <= len(gpu.clears) <= 10  # A shrunk device has five epochs.


def test_streams_have_their_own_scratch_up_to_a_limit(tmp_path):
    x = draw((5000,))
    with emulate("cuda", cache=tmp_path, checks_kernels=False) as gpu:
        for number in range(70):
            with gpu.stream(number):
                for _ in range(2):
                    assert_equal(lanefold.cumsum(x, 0), x.cumsum(0))
    assert gpu.clears == [2**20] * 64 + [gpu.launches[0].scratch_bytes] * 12


def test_threads_share_a_stream():
    with emulate("cuda", checks_kernels=False), ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(check_all) for _ in range(3)]:
            job.result()


@pytest.mark.parametrize(("op", "shape", "dim"), CALLS, ids=str)
def test_an_emulated_graph_replays_between_other_calls(op, shape, dim):
    x = draw(shape)
    with emulate("cuda") as gpu:
        with gpu.stream(0, capturing=True):
            result = getattr(lanefold, op)(x, dim)
        for _ in range(3):
            x.copy_(draw(shape))
            gpu.replay()
            assert_equal(result, getattr(torch, op)(x, dim))
            assert_equal(getattr(lanefold, op)(-x, dim), getattr(torch, op)(-x, dim))


@on_cuda
@pytest.mark.parametrize(("op", "shape", "dim"), CALLS, ids=str)
def test_a_graph_replays_between_other_calls(backend, op, shape, dim):
    shape = [size * 32 if d == dim else size for d, size in enumerate(shape)]
    x = draw(shape, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = getattr(lanefold, op)(x, dim)
    for _ in range(3):
        x.copy_(draw(shape, "cuda"))
        graph.replay()
        assert_equal(result, getattr(torch, op)(x.cpu(), dim))
        assert_equal(getattr(lanefold, op)(-x, dim), getattr(torch, op)(-x.cpu(), dim))


@on_cuda
def test_the_graphs_of_torch_compile_do_not_own_kept_scratch(backend):
    compiled = torch.compile(lambda x: lanefold.cumsum(x + 1, 0), mode="reduce-overhead")
    for _ in range(4):
        assert compiled(torch.zeros(backend.long, device="cuda"))[-1] == backend.long


@pytest.mark.parametrize("op", ["sum", "var_mean", "prod"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 20000), 1), ((900, 8), 0), ((2001, 3), 0)], ids=str
)
def test_the_last_block_and_a_second_launch_give_the_same_bits(op, shape, dim):
    x = 1 + torch.randn(shape) / 100
    with emulate("cuda", checks_kernels=False) as one:
        expected = getattr(lanefold, op)(x, dim)
    with emulate("cuda", checks_kernels=False, multiprocessors=1) as two:
        assert_same_bits(getattr(lanefold, op)(x, dim), expected)
    assert (len(one.launches), len(two.launches)) == (1, 2)
