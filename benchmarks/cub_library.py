"""Builds cub.cu against the newest CUB. Run this module to do so ahead of a benchmark."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

# Where the toolkit and NVIDIA's wheels keep their headers.
IN_TOOLKIT = ["include", "include/cccl"]
IN_WHEELS = ["nvidia/*/include", "nvidia/*/include/cccl", "cuda/cccl/headers/include"]


def newest() -> tuple[int, Path]:
    """The newest CUB's version, such as 300500 for 3.5.0, and its include folder."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise FileNotFoundError("CUB needs nvcc, which is not on PATH")
    places = [(Path(nvcc).resolve().parents[1], IN_TOOLKIT)]
    places += [(Path(folder), IN_WHEELS) for folder in sys.path]
    return max(
        (int(re.findall(r"#define CUB_VERSION (\d+)", header.read_text())[0]), header.parents[1])
        for root, patterns in places
        for pattern in patterns
        for header in root.glob(f"{pattern}/cub/version.cuh")
    )


def build(architecture: str = "native") -> Path:
    version, headers = newest()
    source = Path(__file__).with_name("cub.cu")
    target = source.parents[1] / "build" / f"cub-{version}-{architecture}.so"
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        target.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, f"-I{headers}", source, "-o", target], check=True)
    return target


if __name__ == "__main__":
    print(*newest(), build(*sys.argv[1:]))
