"""What can be shown of the GPU kernels' speed with no GPU: machine code, grids and traffic."""

import math
import re

import lanefold
import pytest
import torch

from benchmarks import cases
from benchmarks.contenders import traffic
from tests.emulator import emulate
from tests.support import nvrtc
from tests.support.marks import needs_emulator, needs_nvrtc
from tests.support.monoids import RECURRENCE
from tests.support.seeded_calls import call

pytestmark = [needs_emulator, pytest.mark.slow]

MULTIPROCESSORS, APPLE_CORES = 132, 40
LARGE = [
    # Those left out differ from another only in a comparison or a root.
    *(
        case
        for case in cases.sweep(256 << 20, torch.float32)
        if not re.search("min$|std|all", case.op)
    ),
    *(
        case
        for case in cases.sweep(256 << 20, torch.bfloat16)
        if case.op in ("cumsum", "cummax", "sum", "max", "var")
    ),
    *(
        case
        for case in cases.workloads()
        if math.prod(case.shape) * case.dtype.itemsize >= 16 << 20
    ),
]
OTHER_DTYPES = [
    cases.Case(f"{op}_{kind}", op, shape, dtype, (dim,))
    for dtype in (torch.bool, torch.int8, torch.int32, torch.int64, torch.float16, torch.float64)
    for op in (
        "cumsum",
        "cummax",
        "sum",
        "max",
        *(["prod", "var"] if dtype.is_floating_point else []),
    )
    for kind, (shape, dim) in {"rows": ((2**14, 2**14), 1), "columns": ((2**14, 2**14), 0)}.items()
]


def name(case):
    return f"{case.name}-{case.dtype}"


def pytest_generate_tests(metafunc):
    if "compiled_case" not in metafunc.fixturenames:
        return
    # Neighbours differ in layout. Every third still has each operator, dtype and layout.
    every = LARGE + OTHER_DTYPES
    chosen = every if metafunc.config.getoption("all_combinations") else every[::3]
    metafunc.parametrize("compiled_case", chosen, ids=name)


def launches(case, platform="cuda", **settings):
    """The launches for a case on an H100 or an Apple GPU. No page of a tensor is touched."""
    layout = case.make_input(torch.device("meta"))
    x = torch.empty_strided(layout.shape, layout.stride(), dtype=case.dtype)
    with emulate(platform, shrunk=False, executes=False, **settings) as gpu:
        getattr(lanefold, case.op)(x, **case.keywords())
    return gpu.launches


@pytest.mark.parametrize("op", ["cumsum", "cummax", "sum", "argmax", "var"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1, 2**24), 1), ((3, 5_000_001), 1), ((2**23, 2), 0), ((2**20, 17), 0)],
    ids=str,
)
def test_few_long_rows_and_narrow_columns_fill_an_apple_gpu(op, shape, dim):
    planned = launches(cases.Case("", op, shape, torch.float32, (dim,)), "metal")
    passes = [launch for launch in planned if not re.search("level|parts", launch.name)]
    assert [launch.blocks >= 8 * APPLE_CORES for launch in passes] == [True] * (1 + ("cum" in op))


@pytest.mark.parametrize("case", LARGE + OTHER_DTYPES, ids=name)
def test_plans_fill_the_card_with_little_scratch(case):
    main, *rest = launches(case)
    least = sum(traffic(case, case.make_input(torch.device("meta"))))
    # On an H100, a variance of columns is fastest with a little under 4 blocks for each.
    each = 3 if "columns_Moments" in main.name else 4
    assert main.blocks >= MULTIPROCESSORS * (each if least >= 200 << 20 else 1)
    assert main.scratch_bytes <= least / 20
    assert [launch.name.split("_")[1:3] for launch in rest] in ([], [["reduce", "parts"]])


@needs_nvrtc
def test_machine_code_for_sm_90(compiled_case):
    case = compiled_case
    codes = [nvrtc.machine_code(launch.source, 90) for launch in launches(case)]
    assert [code.stack_bytes for code in codes] == [0] * len(codes)
    # A variance of 16-bit columns has registers for only four of them.
    narrower = "columns_Moments" in launches(case)[0].name and case.dtype.itemsize == 2
    assert re.search(rf"LDG(STS)?\.E(\.BYPASS)?\.{64 if narrower else 128}", codes[0].text)
    # Wide columns write a result that is wider than the input straight from registers.
    staged = case.op in cases.SCANS and "kFirst, kDirect" not in launches(case)[0].source
    assert not staged or re.search(r"STG\.E\.128", codes[0].text)
    assert codes[0].registers <= 128  # so that two blocks fit a multiprocessor


@needs_nvrtc
def test_blocks_signal_within_their_gpu_and_fence_only_a_reductions_parts():
    def text(op):
        [launch] = launches(cases.Case("", op, (2**20,), torch.float32, (0,)))
        return nvrtc.machine_code(launch.source, 90).text

    assert "STRONG.GPU" in text("cumsum")
    assert not re.search("STRONG.SYS|MEMBAR", text("cumsum"))
    # The emulator cannot miss a fence, and a load through the read-only cache would ignore one.
    assert re.search(r"(?s)BAR.*MEMBAR.*ATOMG\.E\.INC.*MEMBAR.*BAR.*LDG", text("sum"))
    assert "CONSTANT" not in text("sum")


# A multiprocessor's threads and KiB of shared memory, and the KiB that it must keep in flight:
# twice what the family's fastest memory delivers to one multiprocessor in 600 ns.
ARCHITECTURES = {
    75: (1024, 64, 12),
    80: (2048, 164, 23),
    86: (1536, 100, 15),
    89: (1536, 100, 12),
    90: (2048, 228, 43),
    100: (2048, 228, 64),
    120: (1536, 100, 14),
}


def on_architecture(architecture, config):
    """The cases nearest the limits, and a share of the rest that differs between architectures."""
    step = 1 if config.getoption("all_combinations") else 29
    turn = list(ARCHITECTURES).index(architecture) * 3 % step
    every = LARGE + OTHER_DTYPES
    tight = [case for case in every if re.match("cumsum_1d|max_rows-torch.int8", name(case))]
    return tight + every[turn::step]


@needs_nvrtc
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_spills_and_enough_bytes_in_flight(architecture, pytestconfig):
    threads, shared_kib, kib_in_flight = ARCHITECTURES[architecture]
    for case in on_architecture(architecture, pytestconfig):
        planned = launches(case, architecture=architecture)
        codes = [nvrtc.machine_code(launch.source, architecture) for launch in planned]
        assert [code.stack_bytes for code in codes] == [0] * len(codes), case
        main, code = planned[0], codes[0]
        # From sm_90, the size that the compiler reports includes what the driver reserves.
        reserved = 1024 if 80 <= architecture < 90 else 0
        blocks = min(
            threads // main.threads,
            65536 // (-(-code.registers // 8) * 8 * main.threads),
            (shared_kib << 10) // max(code.shared_bytes + reserved, 1),
        )
        if re.search("_scan_|_tiles_", main.name):
            each = math.prod(case.shape) * case.dtype.itemsize / main.blocks
            each = min(
                each,
                int(main.constant("Items"))
                * int(main.constant("Rounds"))
                * main.threads
                * case.dtype.itemsize,
            )
        else:
            pack = int(re.search(r"kInput, \w+, (\d+)>;\n  using First", main.source)[1])
            each = pack * case.dtype.itemsize * int(main.constant("Items")) * main.threads
        assert blocks >= 2, case
        # Only loads wait, and they are but a share of the traffic.
        read, written = traffic(case, case.make_input(torch.device("meta")))
        assert blocks * each >= (kib_in_flight << 10) * read / (read + written), case


@needs_nvrtc
@pytest.mark.parametrize(
    "case",
    [
        cases.Case("wide", "cummax", (2**31 + 1,), torch.int8, (0,)),
        cases.Case("wide", "argmin", (3, 2**30 + 16), torch.uint8, (1,)),
        cases.Case("strided", "cumprod", (512, 4001), torch.float64, (1,), layout="sliced"),
        cases.Case("strided", "min", (2, 2**22), torch.uint8, (1,), layout="sliced"),
        cases.Case("cast", "mean", (9, 999, 7, 7), torch.int16, (0, 2, 3), out_dtype=torch.half),
        cases.Case("complex", "cumprod", (3, 50001), torch.complex128, (1,)),
        cases.Case("complex", "prod", (5000, 64), torch.complex64, (0,)),
        cases.Case("tiny", "cumsum", (1,), torch.bool, (0,)),
    ],
    ids=name,
)
def test_rarer_kernels_compile_without_spills(case):
    for launch in launches(case) + launches(case, forward_progress=False):
        assert nvrtc.machine_code(launch.source, 90).stack_bytes == 0


# Smaller than `LARGE`, so as to be emulated, but with the same kernels and tiles.
@pytest.mark.parametrize("op", ["cumsum", "cummax", "sum", "argmax", "var_mean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((128, 2000), 1),
        ((5, 50257), 1),
        ((2000, 128), 0),
        ((90001, 3), 0),
        ((20000, 12), 1),
        ((300001,), 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("platform", ["cuda", "metal"])
def test_traffic_is_near_the_minimum(op, dtype, shape, dim, platform):
    case = cases.Case("", op, shape, dtype, (dim,))
    x = case.make_input(torch.device("cpu"))
    with emulate(platform, shrunk=False, counts_traffic=True, checks_kernels=False) as gpu:
        getattr(lanefold, op)(x, dim)
    least = sum(traffic(case, x))
    bound = 1.6 if gpu.launches[-1].constant("Schedule") == "kRescan" else 1.1
    assert least <= sum(launch.moved for launch in gpu.launches) <= bound * least
    # A warp's request that is not aligned to sectors touches one more, of 16 or so.
    assert sum(32 * launch.sectors for launch in gpu.launches) <= (bound + 0.1) * least


@needs_nvrtc
@pytest.mark.parametrize("shape", [(2**24,), (2**22, 3), (2**12, 2**12)], ids=str)
@pytest.mark.parametrize("op", ["cumsum", "cummax", "linear_recurrence", "mean"])
def test_options_compile_without_spills(op, shape):
    x, mask = torch.empty(shape), torch.empty(shape, dtype=torch.bool)
    offsets = {"offsets": torch.tensor([0, shape[0]])}
    variants = [{"where": mask}, offsets]
    if op != "mean":
        variants = [
            {"reset": mask, "reverse": True},
            {**offsets, "initial": 1, "return_state": True},
        ]
    with emulate("cuda", shrunk=False, executes=False) as gpu:
        for options in variants:
            call(op, x, 0, **options, **{"a": x} if op == "linear_recurrence" else {})
    assert {nvrtc.machine_code(launch.source, 90).stack_bytes for launch in gpu.launches} == {0}


@needs_nvrtc
@pytest.mark.parametrize("shape", [(2**24,), (2**22, 3), (2**12, 2**12)], ids=str)
def test_functions_of_users_compile_without_spills(shape):
    x = torch.empty(shape)
    with emulate("cuda", shrunk=False, executes=False) as gpu:
        lanefold.scan(RECURRENCE.combine, (x, x), 0, identity=RECURRENCE.identity, initial=(1, 2))
        lanefold.reduce(torch.add, x, 0, identity=0)
        lanefold.map_reduce(lambda p, q: (p - q) ** 2, "sum", x, x[0], dim=0)
    codes = [nvrtc.machine_code(launch.source, 90) for launch in gpu.launches]
    assert {code.stack_bytes for code in codes} == {0}
    assert re.search(r"LDGSTS\.E\.BYPASS\.128", codes[0].text)
