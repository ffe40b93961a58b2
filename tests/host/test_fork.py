"""A forked child runs whatever it would have run without lanefold."""

import subprocess
import sys

import pytest

from tests.support.marks import on_cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")

PRELUDE = """
import os, signal, torch

torch.set_num_threads(3)
x = torch.frombuffer(bytearray([1]) * 10**6, dtype=torch.uint8)  # which starts no thread

def in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0, check.__name__

def scans():
    return x.cumsum(0)[-1] == 10**6

def threads():
    return len(os.listdir("/proc/self/task"))
"""

AFTER_AN_IMPORT = """
import multiprocessing, threading, time
import lanefold

def adds_in_stock():
    return (x + x).count_nonzero() == 10**6

def scans_on_threads():
    return scans() and threads() == 3

def forks_again():
    scans()
    in_a_child(scans)
    return True

lanefold.enable()
for starts_threads in (scans, adds_in_stock):
    for check in (scans_on_threads, adds_in_stock, forks_again):
        assert starts_threads()
        in_a_child(check)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(scans).get(60)
loader = torch.utils.data.DataLoader(
    [0], num_workers=1, collate_fn=lambda _: bool(scans()), multiprocessing_context="fork"
)
assert list(loader) == [True]

# Another thread switches the swap-in, and so holds its lock nearly all the time.
def switch():
    while switching:
        lanefold.enable()

switching = True
threading.Thread(target=switch, daemon=True).start()
for _ in range(5):
    in_a_child(lambda: lanefold.disable() is None)
switching = False

# Another thread is inside the compiler, which here only waits and then fails.
started, parent = threading.Event(), os.getpid()

def compile_slowly(source, flags, path):
    started.set()
    time.sleep(600 if os.getpid() == parent else 0)
    return "reached the compiler"

def own_scan():
    try:
        lanefold.scan(torch.bitwise_xor, x[:9], 0, identity=0)
    except RuntimeError as error:
        return "reached the compiler" in str(error)

library = torch.library.Library("lanefold", "IMPL")
library.impl("_compile", compile_slowly, "CompositeExplicitAutograd", allow_override=True)
threading.Thread(target=own_scan, daemon=True).start()
assert started.wait(60)
in_a_child(own_scan)
os._exit(0)
"""

BEFORE_AN_IMPORT = """
def imports_and_scans():
    import lanefold
    lanefold.enable()
    in_a_child(scans)
    return scans()

x + x
in_a_child(imports_and_scans)
"""


@on_cpu
@pytest.mark.parametrize("program", [AFTER_AN_IMPORT, BEFORE_AN_IMPORT], ids=["after", "before"])
def test_a_child_does_not_hang(backend, program, tmp_path, monkeypatch):
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", str(tmp_path))
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
