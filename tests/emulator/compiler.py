"""Builds the emulator's library, and compiles kernels for it in the vendors' place."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

import setup
from tests.emulator import dependencies, dialect, translate
from tests.support import precompiled

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build/emulator"
OWN_FILES = [path for path in HERE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
SOURCES = [
    *HERE.glob("*.cpp"),
    *(setup.SOURCE / "cuda").glob("*.cpp"),
    setup.SOURCE / "mps/runtime.cpp",
    setup.SOURCE / "jit/disk_cache.cpp",
    setup.SOURCE / "jit/library.cpp",
]
COMMON_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-omit-frame-pointer"]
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
    # A barrier or shuffle is known by its call path, so the compiler must not copy one.
    *("-fno-thread-jumps", "-fno-tree-ch"),
    # A kernel takes longer to compile than to run, so these passes cost more than they gain.
    *("-fno-tree-pta", "-fno-ipa-modref", "-fno-tree-dse", "-fno-tree-dominator-opts"),
    *("-fno-tree-sink", "-fno-tree-reassoc", "-fno-tree-slsr", "-fno-tree-bit-ccp"),
    *("-fno-move-loop-invariants", "-fno-forward-propagate", "-fno-dse", "-fno-cprop-registers"),
    *("-fno-if-conversion", "-fno-if-conversion2", "-fno-shrink-wrap", "-fira-region=one"),
    *("-fno-guess-branch-probability", "-fno-tree-loop-optimize", "-fno-ipa-profile"),
    *("-fno-ipa-reference", "-fno-asynchronous-unwind-tables"),
    *("-fsanitize=thread", "--param=tsan-distinguish-volatile=1"),
    "--param=tsan-instrument-func-entry-exit=0",
]


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


@functools.cache
def folder():
    """Holds the emulator's library and the runtimes' caches, until a source of theirs changes."""
    parts = ("monoids", "kernels", "plan", "jit", "gpu", "cuda", "mps")
    headers = [path for part in parts for path in (setup.SOURCE / part).rglob("*.h")]
    path = BUILD / (digest({*SOURCES, *OWN_FILES, *headers}) + "s" * bool(SANITIZED))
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
            # Kernels outlive this folder, so they find the loaded library by a fixed name.
            soname = "-Wl,-soname,lanefold-emulator.so"
            subprocess.run(
                ["g++", "-shared", *LIBRARY_FLAGS, soname, *objects, "-ldl", "-o", path], check=True
            )
    return path


@functools.cache
def store():
    """Holds compiled kernels, for as long as the emulator and g++ do not change."""
    release = subprocess.check_output(["g++", "--version"], text=True)
    path = BUILD / f"kernels-{_key(digest(OWN_FILES), release, *COMMON_FLAGS)[:16]}"
    path.mkdir(parents=True, exist_ok=True)
    return path


def _key(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _gcc(flags, text):
    command = ["g++", *flags, "-xc++", "-"]
    return subprocess.run(
        command, input=text, cwd=HERE, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def _parsed(text, flags):
    return dependencies.Library(_gcc([*flags, "-E", "-P", "-dD"], text))


@functools.cache
def _key_of_tokens(text):
    return _key(*dependencies.tokens(text))


def _split(source):
    """The library, which most kernels share, and the kernel's own text."""
    end = max(source.find(translate.END_OF_LIBRARY), 0)
    return source[:end], source[end:]


def _passes(check, *inputs):
    """Runs a check, unless it has passed before on these inputs."""
    stamp = store() / f"{_key(*inputs)}.passed"
    if not stamp.exists():
        check()
        stamp.touch()


def _compile(flags, text, target):
    with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
        compiled, linked = Path(drafts, "kernel.o"), Path(drafts, "kernel.so")
        _gcc([*flags, "-c", "-o", compiled], text)
        # The emulator's library brings the C library, which takes longer to link than all the rest.
        command = ["gcc", "-shared", "-nostdlib", compiled, library(), "-lgcc", "-o", linked]
        subprocess.run(command, capture_output=True, text=True, check=True)
        linked.replace(target)


def build_kernel(platform, source, name):
    """The kernel's file in the store, which is named after the declarations that the kernel uses.

    An edit to any other declaration cannot change the machine code, but it can make the source
    invalid. So after such an edit the compilers check the source again, and generate no code.
    """
    translated, own_flags = getattr(translate, platform)(source, name)
    flags = (*COMMON_FLAGS, *KERNEL_FLAGS, "-pipe", *own_flags)
    shared, own = _split(translated)
    target = store() / f"{_key(*flags, _parsed(shared, flags).used_by(own), own)}.so"

    def compile_or_check():
        if platform == "metal":
            dialect.check(source)
        with_library = [*flags, "-include", precompiled.header(shared, flags, folder(), HERE)]
        if target.exists():
            _gcc([*with_library, "-fsyntax-only"], own)
        else:
            _compile(with_library, own, target)

    written, own_written = _split(source)
    clang = version("ziglang") if platform == "metal" else ""
    if platform == "metal":
        # This check reads comments too.
        _passes(lambda: dialect.check_library(written), clang, written)
    _passes(compile_or_check, clang, target.name, _key_of_tokens(written), own_written)
    return target


def compile_kernel(platform, source, name, path):
    """Leaves a shared library at `path` and returns True, or leaves the log there."""
    try:
        shutil.copy(build_kernel(platform, source, name), path)
    except dialect.DialectError as error:
        Path(path).write_text(str(error))
    except subprocess.CalledProcessError as error:
        Path(path).write_text(error.stderr)
    else:
        return True
    return False
