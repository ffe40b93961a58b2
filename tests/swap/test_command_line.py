"""`python -m lanefold run` and `check`."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
PROGRAM = """
import sys, torch, helper
x = torch.rand(64, 1001)[:, 1:]
for _ in range(5):
    x.cumsum(1, dtype=torch.float64), x.var(0, correction=0), x.max(1)
torch.ones(3, dtype=torch.uint16).sum()
print(__name__, sys.argv[1:], helper.NAME)
sys.exit(3)
"""


def lanefold(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "lanefold", *arguments], capture_output=True, text=True
    )


def test_run_leaves_the_program_as_it_is_and_reports(tmp_path):
    (tmp_path / "my program.py").write_text(PROGRAM, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "helper.py").write_text("NAME = 'beside'")
    result = lanefold("run", "--compare", tmp_path / "my program.py", "--compare", "-h")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--compare', '-h'] beside\n")
    assert re.search(r"^cumsum +5 +5 +0$", result.stderr, re.MULTILINE)
    assert re.search(r"^sum +1 +0 +1 +unsupported dtype \(1\)$", result.stderr, re.MULTILINE)
    assert len(re.findall(r"float32\[64, 1000\].* cpu +5 .* us .* us .*x ", result.stderr)) == 3
    assert float(re.search(r"largest difference is (\S+)", result.stderr)[1]) < 1e-6


def test_a_missing_script_is_named():
    result = lanefold("run", "nothing.py")
    assert result.returncode == 2
    assert "no file 'nothing.py'" in result.stderr


def test_check():
    result = lanefold("check")
    assert result.returncode == 0
    assert re.search(r"^torch: 2\.", result.stdout, re.MULTILINE)
    assert re.search(r"^cpu: (\d+) of \1 operators passed", result.stdout, re.MULTILINE)
