"""Builds the emulator's library, and compiles kernels for it in the vendors' place."""

import functools
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

import setup
from tests.emulator import dialect, translate
from tests.support import precompiled

HERE = Path(__file__).parent
SOURCES = [
    *HERE.glob("*.cpp"),
    *(setup.SOURCE / "cuda").glob("*.cpp"),
    setup.SOURCE / "mps/runtime.cpp",
    setup.SOURCE / "jit/disk_cache.cpp",
    setup.SOURCE / "jit/library.cpp",
]
COMMON_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Under `./run sanitize`. The compilers that this process starts should not inherit the preload.
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "") and os.environ.pop("LD_PRELOAD")
if SANITIZED:
    # ASan cannot follow fibers between stacks. Kernels have the emulator's own bounds checks.
    LIBRARY_FLAGS = [*SANITIZERS, "--param=asan-stack=0"]
    COMMON_FLAGS += ["-fsanitize=undefined", SANITIZERS[1]]
else:
    LIBRARY_FLAGS = []
KERNEL_FLAGS = [
    *("-std=c++14", "-O1", "-w", "-fno-strict-aliasing", "-fno-exceptions"),
    # A barrier or shuffle is known by its address, so the compiler must not copy one.
    *("-fno-thread-jumps", "-fno-tree-ch"),
    # A kernel takes longer to compile than to run, so these passes cost more than they gain.
    *("-fno-tree-pta", "-fno-ipa-modref", "-fno-tree-dse", "-fno-tree-dominator-opts"),
    *("-fno-tree-sink", "-fno-tree-reassoc", "-fno-tree-slsr", "-fno-tree-bit-ccp"),
    *("-fno-move-loop-invariants", "-fno-forward-propagate", "-fno-dse", "-fno-cprop-registers"),
    *("-fno-if-conversion", "-fno-if-conversion2", "-fno-shrink-wrap", "-fira-region=one"),
    *("-fsanitize=thread", "--param=tsan-distinguish-volatile=1"),
    "--param=tsan-instrument-func-entry-exit=0",
]


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


@functools.cache
def folder():
    """Holds the library and the kernel cache, for as long as their sources do not change."""
    parts = ("monoids", "kernels", "plan", "jit", "gpu", "cuda", "mps")
    headers = [path for part in parts for path in (setup.SOURCE / part).rglob("*.h")]
    own = [path for path in HERE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    inputs = {
        *SOURCES,
        *own,
        *headers,
    }
    path = HERE.parents[1] / "build/emulator" / (digest(inputs) + "s" * bool(SANITIZED))
    path.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def library():
    path = folder() / "emulator.so"

    def compile_one(source):
        target = folder() / f"{source.parent.name}_{source.stem}.o"
        flags = [
            *COMMON_FLAGS,
            *LIBRARY_FLAGS,
            "-std=c++20",
            "-O2",
            f"-I{setup.SOURCE}",
            f"-I{folder()}",
        ]
        subprocess.run(["g++", *flags, "-c", source, "-o", target], check=True)
        return target

    with FileLock(folder() / "lock"):
        if not path.exists():
            setup.write_kernel_libraries(folder())
            with ThreadPoolExecutor() as pool:
                objects = list(pool.map(compile_one, SOURCES))
            soname = f"-Wl,-soname,lanefold-emulator-{folder().name}.so"
            subprocess.run(
                ["g++", "-shared", *LIBRARY_FLAGS, soname, *objects, "-ldl", "-o", path], check=True
            )
    return path


def _compile(platform, source, name, path):
    """Returns the log of a failure."""
    target = Path(f"{path}.o")
    try:
        if platform == "metal":
            dialect.check(source)
        source, flags = getattr(translate, platform)(source, name)
        # Most kernels have the same text up to their configuration.
        end = max(source.find(translate.END_OF_LIBRARY), 0)
        flags = [*COMMON_FLAGS, *KERNEL_FLAGS, "-pipe", *flags]
        included = ["-include", precompiled.header(source[:end], flags, folder(), HERE)]
        command = ["g++", *flags, *included, "-xc++", "-c", "-", "-o", target]
        subprocess.run(
            command, input=source[end:], cwd=HERE, capture_output=True, text=True, check=True
        )
    except dialect.DialectError as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        return error.stderr
    # The emulator's library brings the C library, which takes longer to link than all the rest.
    subprocess.run(
        ["gcc", "-shared", "-nostdlib", target, library(), "-lgcc", "-o", path], check=True
    )
    target.unlink()
    return None


def compile_kernel(platform, source, name, path):
    """Leaves a shared library at `path` and returns True, or leaves the log there."""
    # As Metal does, this keeps a cache of its own. The CUDA runtime's is under test.
    key = source + os.environ.get("PYTORCH_MPS_FAST_MATH", "")
    kept = folder() / "shaders" / hashlib.sha256(key.encode()).hexdigest()
    if kept.exists():
        shutil.copy(kept, path)
    elif log := _compile(platform, source, name, path):
        Path(path).write_text(log)
        return False
    elif platform == "metal":
        kept.parent.mkdir(exist_ok=True)
        Path(shutil.copy(path, kept.with_name(Path(path).name))).replace(kept)
    return True
