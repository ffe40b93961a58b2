"""The GPU check's plan, and how it runs and reports stages. Small programs stand in for a GPU."""

import os
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import gpu_check, journal, stages
from benchmarks.gpu_check import Plan
from benchmarks.stages import FAILED, NOT_REACHED, PASSED, ROOT, Runner, Stage

TESTS = """
import os, pathlib, time
def test_right(): pass
def test_wrong(): assert 1 == 2, "planted"
def test_hangs():
    pathlib.Path(__file__).with_name("hangs").touch()
    time.sleep(100)
def test_later(): pass
"""
# A torch whose GPU one job or test can lose.
LOSABLE = """
import sys, types
lost = []
def synchronize():
    if lost: raise RuntimeError("an illegal memory access")
def fault():
    lost.append(True)
    synchronize()
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
"""


def python(name, code, **fields):
    return Stage(name, [sys.executable, "-c", code], **fields)


def pytest_on(path, text, *options):
    path.write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.pytest_journal", "-p", "xdist"]
    command += ["--rootdir", str(path.parent), str(path), *options]
    return Stage("tests", command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return Runner(tmp_path / "part", tmp_path / "out/part.tar.gz", {})


def outcome(runner, stage):
    runner.step([stage], time.monotonic() + 60)
    return runner.outcomes[stage.name]


def archived(path, name):
    with tarfile.open(path) as archive:
        return archive.extractfile(name).read().decode()


def expire_when(monkeypatch, happened):
    """Moves the stages' clock past any deadline once something has happened."""

    class Clock:
        sleep = time.sleep

        def monotonic():
            return time.monotonic() + 1000 * happened()

    monkeypatch.setattr(stages, "time", Clock)


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_timeout_keeps_the_results_so_far(runner, tmp_path, monkeypatch, workers):
    def hangs():
        states = runner.folder / "tests.jsonl"
        return (tmp_path / "hangs").exists() and '::test_hangs", "state": "st' in states.read_text()

    expire_when(monkeypatch, hangs)
    result = outcome(runner, pytest_on(tmp_path / "test_it.py", TESTS, "-n", workers))
    assert (result.verdict, result.reason) == (FAILED, "out of time")
    assert list(result.states.values()) == ["passed", "failed", "started", "planned"]
    assert "planted" in archived(runner.archive, "part/tests.jsonl")
    summary = archived(runner.archive, "part/summary.txt")
    assert "test_it.py: 1 passed, 1 failed, 1 cut short, 1 not reached" in summary
    assert "cut short: test_it.py::test_hangs" in summary


@pytest.mark.parametrize(
    ("output", "verdict", "status"),
    [
        ("========= COMPUTE-SANITIZER", NOT_REACHED, 3),
        ("========= Invalid __global__ read of size 4 bytes", FAILED, 1),
    ],
)
def test_a_timeout_fails_a_stage_only_if_it_found_something(
    runner, monkeypatch, output, verdict, status
):
    log = runner.folder / "slow.log"
    expire_when(monkeypatch, lambda: log.exists() and output in log.read_text())
    slow = python("slow", f"import time; print({output!r}); time.sleep(100)")
    assert outcome(runner, replace(slow, alarm=gpu_check.FINDING)).verdict == verdict
    assert runner.status() == status


def test_a_missing_tool_or_module_is_not_reached(runner):
    for stage in (Stage("tool", ["no-such-tool"]), python("module", "", needs="no_such_module")):
        result = outcome(runner, stage)
        assert result.verdict == NOT_REACHED
        assert "such" in result.reason


def test_a_table_goes_on_after_an_error_a_lost_gpu_and_a_crash(runner, tmp_path):
    table = f"""{LOSABLE}
import os, pathlib
from benchmarks import journal, tables
write = tables.csv_rows(pathlib.Path({str(tmp_path / "table.csv")!r}), ["header"])
def row(name): return lambda: synchronize() or write([name])
journal.attempt(dict(a=row("a"), error=lambda: 1 / 0, b=row("b"), fault=fault, c=row("c"),
                     crash=lambda: os._exit(9), d=row("d")))
"""
    result = outcome(runner, python("table", table, resumes=True))
    assert result.verdict == FAILED
    assert list(result.states.values()) == ["passed", "failed"] * 3 + ["passed"]
    assert (tmp_path / "table.csv").read_text().split() == ["header", *"abcd"]


@pytest.mark.slow
def test_a_lost_gpu_fails_only_the_test_that_lost_it(runner, tmp_path):
    tests = f"{LOSABLE}\ndef test_faults(): fault()\ndef test_next(): synchronize()"
    result = outcome(runner, pytest_on(tmp_path / "test_it.py", tests, "-n", "1"))
    assert list(result.states.values()) == ["failed", "passed"]


def test_shuffling_runs_the_same_tests_in_another_order(runner, tmp_path):
    tests = "".join(f"def test_{k}(): pass\n" for k in range(10))
    result = outcome(runner, pytest_on(tmp_path / "test_it.py", tests, "--shuffle=1"))
    assert result.verdict == PASSED
    assert list(result.states) != sorted(result.states)
    assert list(result.states.values()) == ["passed"] * 10


def test_a_line_that_a_kill_cut_off_is_left_out(tmp_path):
    journal.record(["whole"], "passed", path=tmp_path / "journal")
    with (tmp_path / "journal").open("a") as file:
        file.write('{"name": "ha')
    assert journal.read(tmp_path / "journal") == {"whole": "passed"}


def test_a_failed_stage_stops_no_other_and_a_failed_cub_costs_only_its_columns(runner):
    table = python("table", "import sys; assert sys.argv[1:] == ['floor']")
    table.command.extend(["floor", "cub", "cub.stable"])
    steps = [(0.5, [python("cub", "1 / 0")]), (1, [table])]
    assert gpu_check.run(runner, [], steps, 60) == 1
    assert [o.verdict for o in runner.outcomes.values()] == [FAILED, PASSED]


def test_nothing_is_reached_after_a_failed_build(runner):
    assert gpu_check.run(runner, [python("build", "1 / 0")], [(1, [python("next", "")])], 60) == 1
    assert [o.verdict for o in runner.outcomes.values()] == [FAILED, NOT_REACHED]
    assert "ZeroDivisionError" in archived(runner.archive, "part/build.log")


def test_a_built_library_the_callers_path_and_the_one_cache_reach_each_stage(tmp_path, monkeypatch):
    for name in ("built/lanefold/__init__.py", "built/lanefold/_native.so", "extra/carried.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    code = "import carried, lanefold, os; print(lanefold, os.environ['LANEFOLD_CACHE_DIR'])"
    monkeypatch.setattr(gpu_check, "DESCRIBE", "")
    monkeypatch.setattr(Plan, "first", lambda plan: [(1, [python("stage", code)])])
    monkeypatch.setattr(gpu_check, "Runner", lambda _, *rest: Runner(tmp_path / "part1", *rest))
    cache = os.environ["LANEFOLD_CACHE_DIR"]
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", "elsewhere")
    monkeypatch.setenv("PYTHONPATH", "extra")
    monkeypatch.chdir(tmp_path)

    assert gpu_check.main(["1", "results", "--built", "built"]) == 0
    [archive] = Path("results").iterdir()
    log = archived(archive, "part1/stage.log")
    assert str(tmp_path / "built/lanefold") in log
    assert cache in log
    assert "build" not in archived(archive, "part1/summary.txt")


@pytest.mark.parametrize("options", [["--built", "nowhere"], ["--only", "nothing"]])
def test_bad_options_are_refused(tmp_path, capsys, options):
    with pytest.raises(SystemExit):
        gpu_check.main(["1", str(tmp_path), *options])
    assert options[1] in capsys.readouterr().err


@pytest.mark.parametrize("part", [1, 2, 3])
def test_kernels_compile_beforehand_and_timings_and_sanitizers_run_apart(tmp_path, part):
    shares, steps = zip(*Plan(tmp_path).part(part), strict=True)
    assert list(shares) == sorted(shares)
    assert shares[-1] * gpu_check.SECONDS < 8 * 60
    earlier = set()
    for step in steps:
        for stage in step:
            if stage.resumes:
                assert step == [stage]
                assert f"compile-{stage.name}" in earlier
            if stage.command[0] == "compute-sanitizer":
                assert all(other.command[0] == "compute-sanitizer" for other in step)
                assert "compile-sanitized" in earlier
            for word in stage.command:
                if word.startswith("tests/"):
                    file, _, test = word.partition("::")
                    assert f"def {test}" in (ROOT / file).read_text()
        earlier |= {stage.name for stage in step}
    assert any(name.startswith("compile-") for name in earlier)
