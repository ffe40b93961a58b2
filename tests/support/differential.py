"""Random calls against stock torch and extended precision. `./run sanitize` runs many of them."""

import argparse
import ctypes
import math
import mmap
import random
import sys
import traceback
from collections import Counter

import torch

from tests.support.backends import BACKENDS
from tests.support.inputs import COMPLEXES, DTYPES, OPS, REDUCTIONS, SCANS, accepts, draw
from tests.support.reference import check
from tests.support.seeded_calls import ALL_SCANS, Drawer, check_reduction, check_scan

_ARENA = 4 << 20
_memory = mmap.mmap(-1, _ARENA + 2 * mmap.PAGESIZE)
_fenced = torch.frombuffer(_memory, dtype=torch.uint8)
for _page in (_fenced, _fenced[-mmap.PAGESIZE :]):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(_page.data_ptr()), mmap.PAGESIZE, 0) == 0


def against_a_fence(x, at_end):
    """A copy beside a page that cannot be read. No sanitizer sees a vector's masked accesses."""
    start = mmap.PAGESIZE + (_ARENA - x.nbytes) * at_end
    return (
        torch.frombuffer(_memory, dtype=x.dtype, count=x.numel(), offset=start)
        .view(x.shape)
        .copy_(x)
    )


def plain_call(chance, backend):
    op = chance.choice(OPS)
    dtype = chance.choice([d for d in DTYPES + COMPLEXES if accepts(op, d) and backend.has(d)])
    shape = [chance.randint(1, chance.choice([3, 8, 20, 70])) for _ in range(chance.randint(1, 4))]
    shape[chance.randrange(len(shape))] = chance.randint(1, chance.choice([20, 150, 150, 1200]))
    while math.prod(shape) > chance.choice([3000] * 30 + [100_000]):
        shape[shape.index(max(shape))] //= 2
    x = draw(op, shape, dtype)
    if dtype.is_floating_point and chance.random() < 0.2:
        x.view(-1)[chance.randrange(x.numel())] = chance.choice([math.nan, math.inf, 0, -0.0])
    x = against_a_fence(x, chance.random() < 0.7)

    if chance.random() < 0.4:
        x = x[
            tuple(slice(chance.randint(0, n > 1), None, chance.choice([1, 1, 2, 3])) for n in shape)
        ]
    if chance.random() < 0.4:
        x = x.permute(chance.sample(range(x.dim()), x.dim()))
    if chance.random() < 0.2:
        x = x.expand([chance.randint(2, 9) if size == 1 else size for size in x.shape])
    dim = chance.randrange(x.dim())
    if op not in SCANS and chance.random() < 0.3:
        dim = chance.sample(range(x.dim()), chance.randint(1, x.dim()))
    check(backend, op, x, dim)


def call_with_options(chance, backend):
    op = chance.choice(ALL_SCANS * 3 + REDUCTIONS)
    drawer = Drawer(chance.randrange(2**31), backend, op)
    shape = [chance.randint(1, most) for most in chance.sample([3, 9, 40], chance.randint(1, 3))]
    where = shape, chance.randrange(len(shape))
    if op in ALL_SCANS:
        check_scan(backend, op, *drawer.scan(*where), return_state=chance.random() < 0.4)
    else:
        check_reduction(backend, op, *drawer.reduction(*where))


def one_call(number, backend):
    """Its number decides all of it."""
    chance = random.Random(number)
    torch.default_generator.manual_seed(number)
    torch.set_num_threads(chance.randint(1, 3))
    with backend.context(seed=number):
        (call_with_options if chance.random() < 0.1 else plain_call)(chance, backend)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.support.differential", description=__doc__
    )
    parser.add_argument("--first", type=int, default=0, help="the number of the first call")
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--emulated", type=int, default=1000, help="one call in this many is")
    args = parser.parse_args()
    cpu, *emulators = (backend for backend in BACKENDS if backend.device == "cpu")
    counts = Counter()
    for number in range(args.first, args.first + args.calls):
        emulated = emulators and number % args.emulated == 0
        backend = emulators[number // args.emulated % 2] if emulated else cpu
        counts[backend.name] += 1
        try:
            one_call(number, backend)
        except Exception:
            counts["failed"] += 1
            print(f"call {number} on {backend.name}:\n{traceback.format_exc(-2)}", flush=True)
    print(dict(counts))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
