"""The source keeps its layers, and the package is whole."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import lanefold
import pytest

SOURCE = Path(__file__).parents[2] / "csrc"
# What each folder may include besides itself. A name that ends in .h is a single file.
ALLOWED = {
    "monoids": [],
    "kernels": ["monoids"],
    "jit": [],
    "plan": ["monoids", "kernels/arguments.h"],
    "cpu": ["monoids", "plan", "jit"],
    "gpu": ["plan", "jit", "kernels/arguments.h"],
    "cuda": ["gpu", "jit"],
    "mps": ["gpu", "jit"],
    "ops": ["plan", "jit", "cpu", "gpu", "cuda", "mps"],
}


def test_every_folder_has_a_place():
    assert {path.name for path in SOURCE.iterdir()} == set(ALLOWED)


@pytest.mark.parametrize("folder", ALLOWED)
def test_includes_point_one_way(folder):
    for path in (SOURCE / folder).rglob("*.*"):
        text = path.read_text()
        for header in re.findall(r'#include "(.+/.+)"', text):
            assert {header, header.partition("/")[0]} & {folder, *ALLOWED[folder]}, path
        knows_torch = re.search(r"#include <(ATen|c10|torch)/", text)
        assert not knows_torch or folder == "ops" or path == SOURCE / "cpu/host.cpp", path


def test_another_torch_gets_one_sentence(tmp_path):
    package = shutil.copytree(
        Path(lanefold.__file__).parent, tmp_path / "lanefold", ignore=shutil.ignore_patterns("*.so")
    )
    (package / "torch_version.txt").write_text("1.0.0")
    result = subprocess.run(
        [sys.executable, "-c", "import lanefold"], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.fullmatch(
        r"ImportError: lanefold was built for torch 1\.0\.0, .* run: pip install .*",
        result.stderr.splitlines()[-1],
    )


def test_an_import_loads_nothing_slow():
    script = (
        "import sys, torch; old = {*sys.modules}; import lanefold; print(*{*sys.modules} - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "lanefold.distributed" in loaded
    assert [
        name for name in loaded if name.partition(".")[0] in ("torch", "sympy", "setuptools")
    ] == []
