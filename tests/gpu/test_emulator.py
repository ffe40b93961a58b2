"""The emulator catches each fault that it claims to, and counts traffic right."""

import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator

pytestmark = [needs_emulator, pytest.mark.slow]


def run(body, *, blocks=1, threads=64, **settings):
    """Runs a kernel with `in` holding 0, 1, 2 ... and gives `out` and the launch."""
    source = f"""
        using namespace lanefold;
        extern "C" __global__ void planted(const u32* in, u32* out, u64* scratch) {{
          __shared__ u32 shared[64];
          const u32 t = threadIdx.x, b = blockIdx.x;
          {body}
        }}"""
    buffers = torch.zeros(4, 2048, dtype=torch.int32)
    buffers[0] = torch.arange(2048)
    with emulate("cuda", **settings) as gpu:
        gpu.run_source(source, "planted", blocks, threads, buffers[:2, :1024], buffers[2, :1024])
    return buffers[1, : blocks * threads], gpu.launches[0]


def test_a_sound_kernel_passes():
    out, _ = run(
        "shared[t] = in[t]; block_barrier(); out[t] = shuffle_word(shared[63 - t], t ^ 1);"
    )
    assert out.tolist() == [63 - (t ^ 1) for t in range(64)]


@pytest.mark.parametrize(
    ("fault", "body"),
    [
        ("divergent barrier", "if (t < 40) block_barrier();"),
        (
            "divergent barrier",
            "if (t < 32) { block_barrier(); out[t] = 1; } else { out[t] = 2; block_barrier(); }",
        ),
        ("divergent shuffle", "if (t != 5) out[t] = shuffle_word(t, 0);"),
        ("divergent shuffle", "out[t] = t % 2 ? shuffle_word(t, 0) + 1 : shuffle_word(t + 1, 1);"),
        ("shared-memory race", "shared[t] = t; out[t] = shared[63 - t];"),
        ("shared-memory race", "shared[t / 2] = t; block_barrier(); out[t] = shared[t];"),
        ("shared-memory race", "out[t] = shared[0]; if (t == 9) shared[0] = 1;"),
        ("misaligned access", "out[t] = load_16_bytes(in + 2 * t).at[0];"),
        ("misaligned access", "reinterpret_cast<u64*>(out + 1)[t] = 1;"),
        ("out-of-bounds read", "out[t] = in[961 + t];"),
        ("out-of-bounds read", "out[t] = *(in + t - 1);"),
        ("out-of-bounds write", "out[961 + t] = 1;"),
        ("out-of-bounds write", "const_cast<u32*>(in)[t] = 1;"),
        ("out-of-bounds write", "shared[t + 1] = 1; block_barrier(); out[t] = shared[t];"),
    ],
)
def test_planted_fault(fault, body):
    with pytest.raises(RuntimeError, match=fault):
        run(body)
    test_a_sound_kernel_passes()


def test_waiting_for_a_block_that_may_not_have_started_deadlocks():
    chain = """
        if (t == 0) {{
          const u32 me = {};
          while (me > 0 && load_relaxed((u64*)out + me) == 0) back_off();
          store_relaxed((u64*)out + me + 1, 1);
        }}"""
    with pytest.raises(RuntimeError, match="deadlock"):
        run(chain.format("b"), blocks=20)
    out, _ = run(chain.format("take_ticket(out, 20)"), blocks=20)
    assert out[:42:2].tolist() == [0] + [1] * 20


@pytest.mark.parametrize(
    "value", ["shared[t + in[0]]", "scratch[t]", "t < 16 ? __shfl_sync(0xffff, t, 20) : ~0U"]
)
def test_what_nobody_wrote_is_poison(value):
    out, _ = run(f"if (in[0]) shared[t] = 0; out[t] = {value};", threads=32)
    assert (out == -1).all()


def test_a_loop_that_never_yields_is_a_deadlock():
    with pytest.raises(RuntimeError, match="deadlock"):
        run("while (load_relaxed((u64*)out) == 0) {}")


def test_orders_are_hostile_and_seeded():
    def order(seed):
        body = "out[b * 64 + t] = take_ticket(out + 1022, 512);"
        return run(body, blocks=8, seed=seed)[0].view(8, 2, 32)

    tickets = order(1)
    assert torch.equal(tickets, order(1))
    assert not torch.equal(tickets, order(2))
    assert all((tickets.diff(dim=dim) < 0).any() for dim in range(3))


@pytest.mark.parametrize(
    ("index", "sectors", "moved"), [("t", 8 + 8, 512), ("t * 16", 64 + 8, 2304), ("0", 2 + 8, 288)]
)
def test_traffic(index, sectors, moved):
    _, launch = run(f"out[t] = in[{index}];", counts_traffic=True)
    assert (launch.bytes, launch.sectors, launch.moved) == (512, sectors, moved)


@pytest.mark.parametrize(
    ("place", "conflicts"), [("t", 0), ("t % 2", 0), ("t * 2", 1), ("t * 32", 31)]
)
def test_bank_conflicts_and_barriers_are_counted(place, conflicts):
    body = f"__shared__ u32 wide[1024]; block_barrier(); out[t] = wide[{place} + in[0]];"
    _, launch = run(body, blocks=1, threads=32, counts_traffic=True)
    assert (launch.shared_requests, launch.bank_conflicts, launch.barriers) == (1, conflicts, 1)
