"""Builds the emulator's library, and compiles kernels for it in NVRTC's place."""

import functools
import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

import setup

HERE = Path(__file__).parent
SOURCES = [
    *HERE.glob("*.cpp"),
    *(setup.SOURCE / "cuda").glob("*.cpp"),
    setup.SOURCE / "gpu/disk_cache.cpp",
]
COMMON_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
KERNEL_FLAGS = [
    *("-std=c++14", "-O1", "-w", "-fno-strict-aliasing", "-fno-exceptions"),
    # A barrier or shuffle is known by its address, so the compiler must not copy one.
    *("-fno-thread-jumps", "-fno-tree-ch"),
    *("-fsanitize=thread", "--param=tsan-distinguish-volatile=1"),
    "--param=tsan-instrument-func-entry-exit=0",
]
PTX = re.compile(r'asm(?: volatile)?\("([\w.]+) ([^"]*);"(.*?)\);', re.DOTALL)


def as_call(ptx):
    """A line of PTX as a call of its stand-in, with the operands in the instruction's order."""
    operands = re.findall(r'"=?\w"\(((?:[^()]|\([^()]*\))+)\)', ptx[3])
    arguments = [operands[int(number)] for number in re.findall(r"%(\d)", ptx[2])]
    return f"ptx_{ptx[1].replace('.', '_')}({', '.join(arguments)});"


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


@functools.cache
def folder():
    """Holds the library and the kernel cache, for as long as their sources do not change."""
    parts = ("monoids", "kernels", "gpu", "cuda")
    headers = [path for part in parts for path in (setup.SOURCE / part).rglob("*.h")]
    inputs = [*SOURCES, *HERE.glob("*.h"), *headers, setup.SOURCE / "plan/device.h", Path(__file__)]
    path = HERE.parents[1] / "build/emulator" / digest(inputs)
    path.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def library():
    path = folder() / "emulator.so"

    def compile_one(source):
        target = folder() / f"{source.stem}.o"
        flags = [*COMMON_FLAGS, "-std=c++20", "-O2", f"-I{setup.SOURCE}", f"-I{folder()}"]
        subprocess.run(["g++", *flags, "-c", source, "-o", target], check=True)
        return target

    with FileLock(folder() / "lock"):
        if not path.exists():
            setup.write_kernel_libraries(folder())
            with ThreadPoolExecutor() as pool:
                objects = list(pool.map(compile_one, SOURCES))
            soname = f"-Wl,-soname,lanefold-emulator-{folder().name}.so"
            subprocess.run(["g++", "-shared", soname, *objects, "-ldl", "-o", path], check=True)
    return path


def compile_kernel(source, name, path):
    """Leaves a shared library at `path` and returns True, or leaves the log there."""
    source = PTX.sub(as_call, source)
    target = Path(f"{path}.o")
    flags = [*COMMON_FLAGS, *KERNEL_FLAGS, "-include", HERE / "intrinsics.h"]
    result = subprocess.run(
        ["g++", *flags, "-pipe", "-xc++", "-c", "-", "-o", target],
        input=f"{source}\nEMULATOR_EXPORT({name})\n",
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        Path(path).write_text(result.stderr)
        return False
    subprocess.run(["gcc", "-shared", target, library(), "-o", path], check=True)
    target.unlink()
    return True
