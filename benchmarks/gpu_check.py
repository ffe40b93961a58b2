"""Builds lanefold, then tests, sanitizes and times it on an NVIDIA GPU, in under 8 minutes.

It needs no network. Each stage's output goes to the folder as it comes, and a stage that fails or
runs out of time does not stop those after it.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OPINFO = "tests/test_opinfo.py"  # which needs expecttest


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def steps(folder: Path, rehearse: bool) -> list[tuple[int, list[Stage]]]:
    """Each step's seconds, and the stages that run side by side in it."""
    backend, device = ("emulated_cuda", "cpu") if rehearse else ("cuda", "cuda")
    python = [sys.executable]
    pytest = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend", backend]
    workers = str(min(os.cpu_count() or 1, 16))

    def sanitized(tool: str) -> Stage:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--kernel-name", "kns=lanefold"]
        # Without the cache, each tensor is an allocation whose bounds the sanitizer knows.
        return Stage(
            tool,
            [*([] if rehearse else sanitizer), *pytest, "tests/test_each_kernel.py"],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )

    def benchmark(name: str, *options: str) -> Stage:
        output = ["--csv", str(folder / f"{name}.csv"), "--seconds", "0.03"]
        rivals = ["--against", "cub", "floor"]
        return Stage(
            name, [*python, "-m", "benchmarks", *options, "--device", device, *output, *rivals]
        )

    build = Stage("build", [*python, "setup.py", "build_ext", "--inplace"])
    suite = Stage(
        "suite",
        [*pytest, "-n", workers, "--dist", "worksteal", "-m", "not download", "--ignore", OPINFO],
        # With a thread for every core in every worker, the references on the CPU would crawl.
        {"OMP_NUM_THREADS": "2"},
    )
    # Stock takes seconds over some large cases, so each monoid is timed only once.
    sweep = ["sweep", "--megabytes", "8" if rehearse else "256"]
    sweep += ["--only", "^(cumsum|cumprod|cummax|sum|prod|amax|max|var)_[^m]"]
    options = ["--device", device, "--seconds", "0.02", "--no-rivals", *sweep[1:3]]
    return [
        (160, [build, Stage("cub", [*python, "-m", "benchmarks.cub_library"])]),
        (175, [suite, *map(sanitized, ("memcheck", "racecheck", "synccheck"))]),
        (35, [benchmark("workloads")]),
        (70, [benchmark("sweep", *sweep)]),
        (35, [Stage("options", [*python, "-m", "benchmarks.options", *options])]),
    ]


def run(stage: Stage, folder: Path, seconds: float) -> str:
    """Runs a stage, and returns its line of the summary."""
    environment = {"PYTHONPATH": str(ROOT / "torch_ext"), "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    with (folder / f"{stage.name}.log").open("w") as log:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**os.environ, **environment, **stage.environment},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            verdict = "passed" if process.wait(seconds) == 0 else "FAILED"
        except FileNotFoundError as error:
            verdict = f"FAILED ({error.filename} is not on PATH)"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "FAILED (out of time)"
    return f"{stage.name:10} {time.monotonic() - start:4.0f} s  {verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the logs, the tables and summary.txt")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use the emulator and the CPU in the GPU's place, with ten times the time",
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    lines: list[str] = []
    deadline = time.monotonic()
    for seconds, stages in steps(folder, args.rehearse):
        deadline += seconds * (10 if args.rehearse else 1)  # a step inherits what others saved
        with ThreadPoolExecutor(len(stages)) as pool:
            for future in [
                pool.submit(run, s, folder, deadline - time.monotonic()) for s in stages
            ]:
                lines.append(future.result())
                print(lines[-1], flush=True)
                (folder / "summary.txt").write_text("\n".join(lines) + "\n")
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
