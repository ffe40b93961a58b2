"""Compiles a program's loops for the CPU. csrc/cpu/compiled.cpp calls this, and keeps the cache."""

import shlex
import subprocess


def compile_library(source: str, flags: str, path: str) -> str | None:
    """Returns the cause of a failure."""
    from torch.utils.cpp_extension import get_cxx_compiler  # which is slow to import

    compiler = get_cxx_compiler()
    options = [*flags.split(), "-w", "-pipe", "-fPIC", "-shared"]
    command = [*shlex.split(compiler), *options, "-xc++", "-", "-o", path]
    try:
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        return (
            f"a function of your own needs a C++ compiler to run on the CPU, but {compiler!r} "
            f"did not start ({error.strerror}); install one, or name it in CXX"
        )
    if result.returncode != 0:
        return f"{compiler} did not compile the function:\n{result.stderr[:4000]}"
    return None
