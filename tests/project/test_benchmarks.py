"""The benchmark's tables, its clocks, its choice of CUB, and compiling beforehand."""

import csv
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as benchmark
from benchmarks import cases, contenders, cub_library, precompile, timing, tune
from benchmarks.timing import Contender
from tests.emulator import emulate
from tests.support.marks import needs_emulator, on_cuda

CPU = torch.device("cpu")
TINY = ["--megabytes", "0.01", "--only", "^sum_(rows|columns|short)"]


@pytest.mark.parametrize(
    ("main", "options"),
    [
        (benchmark.main, ["sweep", "--seconds", "0", "--against", "floor"]),
        (tune.main, ["", "--device", "cpu"]),
    ],
    ids=["benchmark", "tune"],
)
def test_a_failed_case_leaves_the_rest_of_its_table(tmp_path, monkeypatch, capsys, main, options):
    real = cases.Case.make_input

    def make_input(case, device):
        if case.name == "sum_columns":
            raise RuntimeError("planted")
        return real(case, device)

    monkeypatch.setattr(cases.Case, "make_input", make_input)
    assert main([*options, *TINY, "--csv", str(tmp_path / "table.csv")]) == 1
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [row["case"] for row in rows] == ["sum_rows", "sum_short"]
    assert "RuntimeError: planted" in capsys.readouterr().out


class PretendGpu:
    """Has a clock for the host and one for the device, and records calls while it captures."""

    def __init__(self):
        self.host = self.device = 0.0
        self.captured = None

    def call(self, host, device):
        self.host += host
        if self.captured is None:
            self.device = max(self.device, self.host) + device
        else:
            self.captured.append(device)

    def synchronize(self):
        self.host = max(self.host, self.device)

    def CUDAGraph(self):
        work = []
        return SimpleNamespace(work=work, replay=lambda: self.call(1e-6, sum(work)))

    def graph(self, graph):
        self.captured = graph.work
        return self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.captured = None

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at) * 1e3)
        event.record = lambda: setattr(event, "at", max(self.device, self.host))
        return event


def test_host_and_device_are_timed_apart(monkeypatch):
    gpu = PretendGpu()
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=gpu))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    costs = {"small": (9e-6, 2e-6), "large": (9e-6, 3e-4), "slow": (9e-6, 2.0)}
    rivals = {name: Contender(partial(gpu.call, *cost)) for name, cost in costs.items()}
    rivals["backward"] = Contender(rivals["small"].call, capturable=False)
    clocks = timing.apart(rivals, {"small": 9e-6, "large": 3e-4, "slow": 2.0, "backward": 9e-6})
    assert clocks["device"] == pytest.approx({"small": 2e-6, "large": 3e-4, "slow": 2.0})
    assert clocks["host"] == pytest.approx(dict.fromkeys(["small", "large", "backward"], 9e-6))


def test_each_clock_gets_a_row_and_a_mean(monkeypatch, capsys):
    times = {"stock": 6e-6, "lanefold": 2e-6}
    clocks = {"wall": times, "device": {**times, "cub.stable": 1e-6}, "host": {"lanefold": 1e-6}}
    monkeypatch.setattr(benchmark, "measure", lambda *_: clocks)
    assert benchmark.main(["sweep", *TINY, "--against", "cub.stable"]) == 0
    output = capsys.readouterr().out
    rows = [line.split()[1:] for line in output.splitlines() if line.startswith("sum_rows")]
    assert rows == [
        ["wall", "6.0", "-", "2.0", "3.00", "3.00", "-"],
        ["device", "6.0", "1.0", "2.0", "3.00", "0.50", "-"],
        ["host", "-", "-", "1.0", "-", "-", "-"],
    ]
    assert "x best, device: geometric mean 0.50" in output


@on_cuda
def test_the_devices_time_comes_from_replays(backend):
    total = torch.zeros((), device="cuda")
    timing.device_seconds(Contender(partial(total.add_, 1)), calls=4, turns=2)
    assert total == 1 + 4 * 3


@pytest.mark.parametrize("versions", [*itertools.permutations([300001, 300200, 300500])])
def test_the_newest_cub_is_chosen(tmp_path, monkeypatch, versions):
    places = ["cuda/include/cccl", "site/nvidia/cu13/include/cccl", "cuda/cccl/headers/include"]
    for place, version in zip(places, versions, strict=True):
        (tmp_path / place / "cub").mkdir(parents=True)
        (tmp_path / place / "cub/version.cuh").write_text(f"#define CUB_VERSION {version} // 3")
    monkeypatch.setattr(cub_library.shutil, "which", lambda name: tmp_path / "cuda/bin" / name)
    monkeypatch.setattr(cub_library, "sys", SimpleNamespace(path=[tmp_path / "site", tmp_path]))
    assert cub_library.newest() == (300500, tmp_path / places[versions.index(300500)])


@needs_emulator
@pytest.mark.slow
def test_a_first_call_compiles_what_the_timed_call_launches():
    def kernels(call):
        with emulate("cuda", shrunk=False, executes=False, checks_kernels=False) as gpu:
            call()
        return [launch.source for launch in gpu.launches]

    for case in cases.drawn(30, 0, 1e3, 1e6):
        timed = contenders.swapped(case, case.make_input(CPU))
        with timed.setting():
            expected = kernels(timed.call)
        assert kernels(partial(contenders.first_call, case, CPU)) == expected != []


def test_a_failed_compile_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(precompile, "WORKERS", 2)
    jobs = {name: (tmp_path / name).touch for name in ("first", "no/folder", "last")}
    assert precompile.in_parallel(jobs) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "last"]
