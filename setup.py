"""Builds lanefold's one shared library against the torch that is installed."""

import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

SOURCE = Path(__file__).resolve().parent / "csrc"

# Contraction is off because a fused multiply-add in one loop but not another would change bits.
FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
# GCC's own AVX-512 headers set off the last of these.
SIMD_FLAGS = ["-ftree-vectorize", "-fwrapv", "-fno-strict-aliasing", "-Wno-uninitialized"]

HOST_FLAGS: list[str] = []
LINK_FLAGS = ["-ldl"]
if platform.system() == "Darwin":
    FLAGS.append("-mmacosx-version-min=14.0")

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    # Otherwise GCC clears small structs with `rep stos`, which is a tenth of a small call.
    HOST_FLAGS.append("-mtune=znver3")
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


def flatten(headers: list[str], seen: set[str]) -> str:
    """The headers as one text, with each of our includes in place unless it has been seen."""

    def expand(header: str) -> str:
        if header in seen:
            return ""
        seen.add(header)
        text = (SOURCE / header).read_text().replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"\n', lambda include: expand(include[1]), text)

    return "".join(map(expand, headers))


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def write_kernel_libraries(folder: Path) -> None:
    """Writes the source that is compiled at run time, as C++ string literals."""
    texts = {"cpu": flatten(["cpu/simd/program.h"], set())}
    for name in ("cuda", "metal"):
        seen: set[str] = set()
        kernels = ["monoids/table.h", "kernels/scan.h", "kernels/reduce.h"]
        texts[name] = flatten([f"kernels/platform/{name}.h", *kernels], seen)
        texts["program"] = flatten(["kernels/program.h"], seen)
    for name, text in texts.items():
        write_if_changed(folder / f"{name}_library.inc", f'R"lanefold({text})lanefold"\n')


def host_sources(folder: Path) -> list[str]:
    """All but the loops. Torch's headers are slow to compile, so ops/ becomes one file."""
    joined = sources("ops/*.cpp")
    write_if_changed(
        folder / "ops.cpp", "".join(f'#include "ops/{Path(path).name}"\n' for path in joined)
    )
    return [str(folder / "ops.cpp"), *(path for path in sources("*/*.cpp") if path not in joined)]


def public_header() -> str:
    """One file that needs no other, as Metal under torch can include none."""
    metal, cuda = (
        flatten([f"kernels/platform/{name}.h", "kernels/block.h"], set())
        for name in ("metal", "cuda")
    )
    return (
        "#ifndef LANEFOLD_H\n#define LANEFOLD_H\n"
        f"#ifdef __METAL_VERSION__\n{metal}#else  // CUDA\n{cuda}#endif\n#endif\n"
    )


def loop_flags(instruction_set: str) -> list[str]:
    """A user's program is compiled with these too, so they name themselves."""
    flags = [*FLAGS, *SIMD_FLAGS, *INSTRUCTION_SETS[instruction_set], f"-DLF_ISA={instruction_set}"]
    return [*flags, f'-DLF_FLAGS="{" ".join(flags)} -DLF_FOR_{platform.machine()}"']


class Build(BuildExtension):
    """Adds the kernels' source, the header, and the SIMD loops for each instruction set."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args, no_python_abi_suffix=True)

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        write_if_changed(package / "include/lanefold.h", public_header())
        write_if_changed(package / "torch_version.txt", torch.__version__)

    def build_extension(self, ext: Extension) -> None:
        temp = Path(self.build_temp).resolve()
        write_kernel_libraries(temp)
        ext.include_dirs.append(str(temp))
        ext.sources = host_sources(temp)

        def compile_loops(job: tuple[str, str]) -> list[str]:
            name, source = job
            objects: list[str] = self.compiler.compile(
                [source],
                output_dir=str(temp / name / Path(source).stem),
                include_dirs=[str(SOURCE)],
                extra_postargs=loop_flags(name),
            )
            return objects

        # Compilers that take turns on a core evict each other from its caches.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = product(INSTRUCTION_SETS, sources("cpu/simd/*.cpp"))
            ext.extra_objects = list(chain(*pool.map(compile_loops, jobs)))
        super().build_extension(ext)


if __name__ == "__main__":
    setup(
        ext_modules=[
            CppExtension(
                "lanefold._native",
                sources("*/*.cpp"),
                depends=sources("**/*.h") + sources("**/*.cpp"),
                include_dirs=[str(SOURCE)],
                extra_compile_args=[*FLAGS, *HOST_FLAGS],
                extra_link_args=LINK_FLAGS,
                py_limited_api=True,
            )
        ],
        cmdclass={"build_ext": Build},
    )
