"""Collectives keep operands in order: elements are intervals, which combine only if adjacent."""

import pytest
import torch

from tests.emulator import emulate
from tests.support.marks import needs_emulator

pytestmark = [needs_emulator, pytest.mark.slow]

SOURCE = """
using namespace lanefold;
struct Intervals {
  struct State { i32 begin, end; };
  LF_CONST int kLaws = LAWS;
  static LF_FN State identity() { return {0, 0}; }
  static LF_FN State combine(State a, State b) {
    if (a.begin == a.end) return b;
    if (b.begin == b.end) return a;
    return a.end == b.begin ? State{a.begin, b.end} : State{-2, -1};
  }
};
using State = Intervals::State;
using Scanner = TeamScan<Intervals, 256, TEAM>;
using Reducer = TeamReduce<Intervals, 256, TEAM, STRIDE>;
using Left = Carries<Intervals, 6>;

extern "C" __global__ void intervals(State*, State* scans, State* totals) {
  __shared__ Scanner::Shared for_scan;
  __shared__ Reducer::Shared for_reduce;
  const i32 t = threadIdx.x;
  Left left = Left::none();
  totals[t] = Scanner::scan(State{t, t + 1}, left, for_scan, t);
  scans[t] = Left::apply(left, Intervals::combine(Left::start(left), {t, t + 1}));
  const State total = Reducer::reduce({t / STRIDE, t / STRIDE + 1}, for_reduce, t);
  if (Reducer::leads(t)) totals[256 + t] = total;
}
"""


@pytest.mark.parametrize("laws", ["0", "kMonotone"])
@pytest.mark.parametrize(("team", "stride"), [(1, 1), (4, 64), (8, 2), (32, 8), (64, 1), (256, 1)])
def test_order(laws, team, stride):
    source = SOURCE.replace("LAWS", laws).replace("TEAM", str(team)).replace("STRIDE", str(stride))
    _, scans, totals = buffers = torch.zeros(3, 512, 2, dtype=torch.int32)
    with emulate("cuda") as gpu:
        gpu.run_source(source, "intervals", 1, 256, buffers)
    for t in range(256):
        begin = t // team * team
        assert scans[t].tolist() == [begin, t + 1]
        assert totals[t].tolist() == [begin, begin + team]
        if t % (team * stride) < stride:
            assert totals[256 + t].tolist() == [t // stride, t // stride + team]
