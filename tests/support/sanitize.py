"""Builds lanefold with AddressSanitizer and UndefinedBehaviorSanitizer, and makes random calls.

Further arguments go to tests.support.differential. It needs g++ on Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lanefold
from torch.utils.cpp_extension import include_paths, library_paths

import setup
from tests.emulator.compiler import SANITIZERS, digest

ROOT = Path(__file__).parents[2]


def build(instruction_set):
    """The loops are built once, and stand in for every instruction set."""
    sources = [*setup.SOURCE.glob("cpu/simd/*.cpp"), *setup.SOURCE.glob("*/*.cpp")]
    folder = (
        ROOT
        / "build/sanitized"
        / f"{instruction_set}-{digest([*sources, *setup.SOURCE.rglob('*.h')])}"
    )
    library = folder / "lanefold/_native.so"
    shutil.copytree(
        Path(lanefold.__file__).parent,
        library.parent,
        ignore=lambda *_: [library.name],
        dirs_exist_ok=True,
    )
    if library.exists():
        return folder
    setup.write_kernel_libraries(folder)
    common = [
        *SANITIZERS,
        "-fPIC",
        "-w",
        *(f"-I{path}" for path in (setup.SOURCE, folder, *include_paths())),
    ]
    aliases = [
        f"-D{name}={instruction_set}" for name in setup.INSTRUCTION_SETS if name != instruction_set
    ]

    def compile_one(source):
        target = folder / f"{source.parent.name}_{source.stem}.o"
        flags = [*setup.FLAGS, *setup.HOST_FLAGS, *aliases * (source.name == "host.cpp"), "-O0"]
        if source.parent.name == "simd":
            flags = [*setup.loop_flags(instruction_set), "-Og"]
        subprocess.run(["g++", *flags, *common, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(
            pool.map(compile_one, sorted(sources, key=lambda s: s.stem not in ("scan", "reduce")))
        )
    libraries = [
        *(f"-L{path}" for path in library_paths()),
        "-lc10",
        "-ltorch_cpu",
        *setup.LINK_FLAGS,
    ]
    subprocess.run(["g++", "-shared", *SANITIZERS, *objects, *libraries, "-o", library], check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(prog="./run sanitize", description=__doc__)
    parser.add_argument("--instruction-set", choices=setup.INSTRUCTION_SETS, default="baseline")
    parser.add_argument("--calls", type=int, default=200_000)
    args, further = parser.parse_known_args()
    # Python is not built with ASan, which must be loaded first and must find C++'s exceptions.
    preloads = (
        subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in ("asan", "stdc++")
    )
    env = {
        **os.environ,
        "PYTHONPATH": str(build(args.instruction_set)),
        "LD_PRELOAD": " ".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32",
        "OMP_WAIT_POLICY": "passive",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # a variance of one element warns
    }
    each = -(-args.calls // os.cpu_count())
    workers = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.support.differential",
                f"--first={first}",
                f"--calls={each}",
                *further,
            ],
            env=env,
        )
        for first in range(0, args.calls, each)
    ]
    return int(any([worker.wait() for worker in workers]))  # noqa: C419 (it waits for all)


if __name__ == "__main__":
    sys.exit(main())
