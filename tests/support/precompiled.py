"""Spares g++ from parsing the same library again for each kernel that a test compiles."""

import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

# In the source of a user's function for the CPU, this follows the library.
_END_OF_LIBRARY = "using namespace lanefold;\n"
_FOLDER = Path(__file__).parents[2] / "build/headers"


def header(text, flags, folder, cwd=None):
    """A header with this text, precompiled for these flags."""
    path = folder / f"{hashlib.sha256(f'{flags}{text}'.encode()).hexdigest()}.h"
    draft, parsed = path.with_suffix(".draft"), path.with_suffix(".h.gch")
    with FileLock(path.with_suffix(".lock")):
        if not parsed.exists():
            path.write_text(text)
            command = ["g++", *flags, "-xc++-header", path, "-o", draft]
            subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True)
            draft.replace(parsed)
    return path


def run(command, *, input, **options):
    """Stands in for `subprocess.run` where lanefold compiles a user's function for the CPU."""
    end = input.index(_END_OF_LIBRARY)
    flags = command[command.index("-std=c++20") : command.index("-shared")]
    included = ["-include", header(input[:end], flags, _FOLDER)]
    return subprocess.run([*command, *included], input=input[end:], **options)
