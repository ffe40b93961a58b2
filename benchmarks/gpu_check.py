"""Tests, sanitizes and times lanefold on an NVIDIA GPU, in three parts of under 8 minutes each.

Part 1 tests every kernel, users' own operators, lanefold.h and graph capture, then times the
workloads and the sweep. Part 2 runs the shuffled suite and OpInfo, then the sanitizers. Part 3
times the tuning alternatives, then the options. The exit status is 1 if anything failed, or else 3
if anything was not reached.
"""

import argparse
import os
import re
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.precompile import WORKERS
from benchmarks.stages import NOT_REACHED, ROOT, Outcome, Runner, Stage

SECONDS = 465  # for a part, of which a build may take half
EACH_KERNEL = "tests/gpu/test_each_kernel.py"
OPINFO = "tests/swap/test_opinfo.py"
MOST_TELLING = [
    EACH_KERNEL,
    "tests/gpu/test_header_on_cuda.py",
    "tests/gpu/test_cuda_runtime.py",
    "tests/gpu/test_scratch.py",
    "tests/gpu/test_known_answers.py",
    "tests/swap/test_models.py",
    "tests/own/test_own_monoids.py",
    "tests/own/test_map_reduce.py",
    "tests/own/test_own_gradients.py",
    "tests/own/test_own_transforms.py",
    "tests/own/test_own_export.py",
]
# compute-sanitizer's exit status comes only at the end, but it prints each finding at once.
FINDING = r"========= (Invalid|Error|Barrier error|Program hit).*"
DESCRIBE = """import lanefold, torch
print(lanefold.__file__, "with torch", torch.__version__)
print(torch.empty(0, device={!r}).is_cuda and torch.cuda.get_device_properties(0))"""

# Stages that run side by side, and the share of the time after the build by which they must end.
Step = tuple[float, list[Stage]]


def module(name: str, *arguments: str) -> Stage:
    return Stage(name, [sys.executable, "-m", *arguments])


@dataclass(frozen=True)
class Plan:
    folder: Path
    rehearse: bool = False
    seed: int = 0

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    def tests(self, name: str, *arguments: str, workers: int = WORKERS) -> Stage:
        options = ["-q", "-p", "no:cacheprovider", "-p", "benchmarks.pytest_journal"]
        options += ["--backend", "emulated_cuda" if self.rehearse else "cuda"]
        options += ["-m", "not download", "--continue-on-collection-errors"]
        # Handing out one test at a time keeps their order.
        options += ["-n", str(workers), "--maxschedchunk", "1"]
        # With a thread for every core in every worker, the references on the CPU would crawl.
        threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        return replace(module(name, "pytest", *options, *arguments), environment=threads)

    def sanitized(self, tool: str) -> Stage:
        # The test that is left out uses torch's profiler, which cannot run beside the sanitizer.
        profiled = f"{EACH_KERNEL}::test_these_calls_reach_every_kernel"
        stage = self.tests(tool, EACH_KERNEL, "--deselect", profiled, workers=0)
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--kernel-name", "kns=lanefold"]
        command = [*([] if self.rehearse else sanitizer), *stage.command]
        # Without the cache, each tensor is an allocation whose bounds the sanitizer knows.
        uncached = {**stage.environment, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage(tool, command, uncached, alarm=FINDING)

    def table(self, name: str, *arguments: str) -> tuple[Stage, Stage]:
        """The stage that compiles a table's kernels, and the stage that times them."""
        arguments += ("--device", self.device, "--megabytes", "1" if self.rehearse else "256")
        compiling = module(f"compile-{name}", *arguments, "--compile-only")
        return compiling, replace(module(name, *arguments), resumes=True)

    def csv(self, name: str) -> str:
        return f"--csv={self.folder / name}.csv"

    def first(self) -> list[Step]:
        timed = ["--seconds", "0.03", "--against", "floor", "cub", "cub.stable"]
        # Stock takes seconds over some large cases, so each monoid is timed only once.
        monoids = "--only=^(cumsum|cumprod|cummax|sum|prod|amax|max|var)_[^m]"
        workloads = self.table("workloads", "benchmarks", *timed, self.csv("workloads"))
        sweep = self.table("sweep", "benchmarks", "sweep", *timed, monoids, self.csv("sweep"))
        return [
            (0.45, [self.tests("kernels", *MOST_TELLING), module("cub", "benchmarks.cub_library")]),
            (0.57, [workloads[0], sweep[0]]),
            (0.74, [workloads[1]]),
            (1, [sweep[1]]),
        ]

    def second(self) -> list[Step]:
        shuffle = f"--shuffle={self.seed}"
        return [
            (0.4, [self.tests("suite", shuffle, "--ignore", OPINFO)]),
            (0.72, [replace(self.tests("opinfo", shuffle, OPINFO), needs="expecttest")]),
            (0.78, [self.tests("compile-sanitized", EACH_KERNEL)]),
            (1, [self.sanitized(tool) for tool in ("memcheck", "racecheck", "synccheck")]),
        ]

    def third(self) -> list[Step]:
        options = self.table("options", "benchmarks.options", "--seconds", "0.02", "--no-rivals")
        # The CPU has no constants to tune, so a rehearsal tries the empty setting.
        tune = self.table("tune", "benchmarks.tune", *[""] * self.rehearse, self.csv("tune"))
        return [(0.45, [tune[0], options[0]]), (0.88, [tune[1]]), (1, [options[1]])]

    def part(self, number: int) -> list[Step]:
        return (self.first, self.second, self.third)[number - 1]()


def environment(package_folder: Path) -> dict[str, str]:
    """Every stage shares the tests' cache of kernels, and keeps the caller's PYTHONPATH."""
    callers = [Path(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {
        "PYTHONPATH": os.pathsep.join(str(p.resolve()) for p in (package_folder, *callers)),
        "LANEFOLD_CACHE_DIR": str(ROOT / "build/cache"),
    }


def run(runner: Runner, setup: list[Stage], steps: list[Step], seconds: float) -> int:
    """The steps run only if the setup passes. Each inherits the time that earlier ones saved."""
    end = time.monotonic() + seconds
    for stage in [*setup, *(stage for _, stages in steps for stage in stages)]:
        runner.outcomes[stage.name] = Outcome(NOT_REACHED)
    for stage in setup:
        runner.step([stage], end - seconds / 2)
        if not runner.passed(stage.name):
            return runner.status()
    start = time.monotonic()
    for share, stages in steps:
        # Without CUB the tables still have their other columns.
        absent = () if runner.passed("cub") else ("cub", "cub.stable")
        stages = [replace(s, command=[w for w in s.command if w not in absent]) for s in stages]
        runner.step(stages, start + share * (end - start))
    return runner.status()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("part", type=int, choices=[1, 2, 3])
    parser.add_argument("folder", type=Path, help="for the archive, such as part1.tar.gz")
    parser.add_argument(
        "--built", type=Path, help="a folder with a built lanefold package, so that none is built"
    )
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for stages' names")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the suite")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use the emulator and the CPU in the GPU's place, with ten times the time",
    )
    args = parser.parse_args(arguments)
    if args.built and not (args.built / "lanefold/_native.so").exists():
        parser.error(f"{args.built} has no lanefold/_native.so")

    plan = Plan(ROOT / f"build/gpu_check/part{args.part}", args.rehearse, args.seed)
    steps = [
        (share, chosen)
        for share, stages in plan.part(args.part)
        if (chosen := [stage for stage in stages if args.only.search(stage.name)])
    ]
    if not steps:
        parser.error(f"no stage matches {args.only.pattern!r}")
    steps[-1] = (1, steps[-1][1])
    setup = [Stage("import", [sys.executable, "-c", DESCRIBE.format(plan.device)])]
    if not args.built:
        setup.insert(0, Stage("build", [sys.executable, "setup.py", "build_ext", "--inplace"]))

    archive = args.folder / f"part{args.part}.tar.gz"
    runner = Runner(plan.folder, archive, environment(args.built or ROOT / "torch_ext"))
    status = run(runner, setup, steps, SECONDS * (10 if args.rehearse else 1))
    print(f"The summary, logs and tables are in {archive}.")
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
