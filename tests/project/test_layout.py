"""The source keeps its layers, and the package is whole."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lanefold
import pytest
import torch
from lanefold._table import PUBLIC

from benchmarks import cases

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


def imports_of_the_package():
    """For each module, the modules that it imports, also from inside a function."""
    root = Path(lanefold.__file__).parents[1]
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "lanefold").rglob("*.py")
    }

    def named_by(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        assert node.level == 0, "a relative import would escape this test"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
        return [name if name in paths else node.module for name in names]

    return {
        module: {name for node in ast.walk(ast.parse(path.read_text())) for name in named_by(node)}
        for module, path in paths.items()
    }


def test_imports_point_one_way():
    order = [*graphlib.TopologicalSorter(imports_of_the_package()).static_order()]
    assert order.index("lanefold._table") < order.index("lanefold")


def test_no_public_schema_changes_or_goes():
    """A saved export names its overloads. Add new ones to the file, and never edit a line."""
    kept = (SOURCE.parent / "tests/support/public_schemas.txt").read_text().splitlines()
    present = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert kept
    assert [schema for schema in kept if schema not in present] == []


def functions_of(module):
    return {
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", "").startswith("lanefold")
        and name.islower()
        and name[0] != "_"
    }


def test_the_package_exports_the_operators_of_the_table():
    wrappers = functions_of(lanefold._scans) | functions_of(lanefold._reductions)
    assert wrappers & functions_of(lanefold) == PUBLIC.keys()
    assert functions_of(lanefold) <= {*lanefold.__all__} <= {*vars(lanefold)}


def test_every_operator_of_the_table_takes_shards():
    assert PUBLIC.keys() <= functions_of(lanefold.distributed)


def test_the_swap_in_and_the_benchmarks_name_operators_of_the_table():
    swapped = {name: row for name, row in PUBLIC.items() if row.stock is not None}
    assert torch.ops.lanefold._choices()[0] == sorted(swapped)
    assert all(swapped[name].is_scan for name in cases.SCANS)
    assert not any(swapped[name].is_scan for name in cases.REDUCTIONS)


def test_the_docs_list_the_operators_of_the_table():
    def opening(page, heading):
        text = (SOURCE.parent / "docs" / page).read_text()
        return text.partition(f"## {heading}\n\n")[2].partition("\n\n")[0]

    first_cells = re.findall(r"^\|(.*?)\|", opening("api.md", "Operators"), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(first_cells))) == sorted(PUBLIC)
    scans = re.findall(r"`(\w+)`", opening("options.md", "Scans"))
    assert {*scans} == {name for name, row in PUBLIC.items() if row.is_scan}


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
