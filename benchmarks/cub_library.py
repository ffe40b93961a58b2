"""Builds cub.cu with nvcc. Run this module to do so ahead of a benchmark."""

import subprocess
from pathlib import Path


def build() -> Path:
    source = Path(__file__).with_name("cub.cu")
    target = source.parents[1] / "build" / "cub.so"
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        target.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, source, "-o", target], check=True)
    return target


if __name__ == "__main__":
    print(build())
