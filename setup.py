"""Builds lanefold's one shared library against the torch that is installed."""

import platform
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

SOURCE = Path(__file__).resolve().parent / "csrc"

# Contraction is off because a fused multiply-add in one loop but not another would change bits.
FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
# GCC's own AVX-512 headers set off the last of these.
SIMD_FLAGS = ["-ftree-vectorize", "-fno-strict-aliasing", "-Wno-uninitialized"]

# Without OpenMP, at::parallel_for is serial.
OPENMP_FLAGS, LINK_FLAGS = ["-fopenmp"], ["-fopenmp", "-ldl"]
if platform.system() == "Darwin":
    FLAGS.append("-mmacosx-version-min=14.0")
    # Apple's clang has no OpenMP runtime. torch ships the header, and will have loaded its own.
    OPENMP_FLAGS, LINK_FLAGS = ["-Xclang", "-fopenmp"], ["-undefined", "dynamic_lookup"]

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    # Few processors stop at this one, and the build should not wait on it.
    INSTRUCTION_SETS["baseline"] = ["-O1"]
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")),
        "-mprefer-vector-width=512",
    ]


def sources(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(SOURCE.parent)) for path in SOURCE.glob(pattern))


def flatten(headers: list[str]) -> str:
    """The headers as one text, with each of our includes in place once."""
    seen: set[str] = set()

    def expand(header: str) -> str:
        if header in seen:
            return ""
        seen.add(header)
        text = (SOURCE / header).read_text().replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"\n', lambda include: expand(include[1]), text)

    return "".join(map(expand, headers))


def write_kernel_libraries(folder: Path) -> None:
    """Writes the source that each GPU runtime compiles, as a C++ string literal."""
    kernels = ["monoids/table.h", "kernels/scan.h", "kernels/reduce.h"]
    for header in (SOURCE / "kernels/platform").iterdir():
        text = f'R"lanefold({flatten([f"kernels/platform/{header.name}", *kernels])})lanefold"\n'
        path = folder / f"{header.stem}_library.inc"
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


class Build(BuildExtension):
    """Adds the embedded kernel source, and the SIMD loops once for each instruction set."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args, no_python_abi_suffix=True)

    def build_extension(self, ext: Extension) -> None:
        temp = Path(self.build_temp).resolve()
        temp.mkdir(parents=True, exist_ok=True)
        write_kernel_libraries(temp)
        ext.include_dirs.append(str(temp))

        def compile_loops(name: str) -> list[str]:
            objects: list[str] = self.compiler.compile(
                sources("cpu/simd/*.cpp"),
                output_dir=str(temp / name),
                include_dirs=[str(SOURCE)],
                extra_postargs=[*FLAGS, *SIMD_FLAGS, *INSTRUCTION_SETS[name], f"-DLF_ISA={name}"],
            )
            return objects

        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(chain(*pool.map(compile_loops, INSTRUCTION_SETS)))
        super().build_extension(ext)


if __name__ == "__main__":
    setup(
        ext_modules=[
            CppExtension(
                "lanefold._native",
                sources("*/*.cpp"),
                depends=sources("**/*.h") + sources("cpu/simd/*.cpp"),
                include_dirs=[str(SOURCE)],
                extra_compile_args=[*FLAGS, *OPENMP_FLAGS],
                extra_link_args=LINK_FLAGS,
                py_limited_api=True,
            )
        ],
        cmdclass={"build_ext": Build},
    )
