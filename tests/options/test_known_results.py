"""Options on inputs whose results are known, their promises, and their errors."""

import math

import lanefold
import pytest
import torch

from tests.support.inputs import DTYPES, SCANS, draw
from tests.support.marks import on, on_cpu, on_emulators
from tests.support.reference import assert_equal, assert_same_bits
from tests.support.seeded_calls import ALL_SCANS, call, check_reduction, check_scan, run

NAN, INF = math.nan, math.inf


def values(backend, op, x, dim=0, **options):
    return [result.tolist() for result in run(backend, op, torch.as_tensor(x), dim, **options)]


def test_known_scans(backend):
    assert values(backend, "cumsum", [1e9, 1, 1], reverse=True) == [[1e9, 2, 1]]
    assert values(backend, "cumsum", [1, 2], include_initial=True, initial=5) == [[5, 6, 8]]
    assert values(backend, "cumsum", [1, 2], include_initial=True, reverse=True) == [[3, 2, 0]]
    assert values(backend, "cumprod", [[2, 3], [4, 5]], None) == [[[2, 6], [24, 120]]]
    assert values(backend, "cummax", [1, 7, 3], initial=5) == [[5, 7, 7], [-1, 1, 1]]
    assert values(backend, "cummin", [2, 2, 3], reverse=True) == [[2, 2, 3], [0, 1, 2]]
    assert values(backend, "cumsum", [1 + 2j, 1], initial=3 + 5j) == [[4 + 7j, 5 + 7j]]
    huge = values(backend, "cumsum", torch.tensor([-6e4]).half(), include_initial=True, initial=7e4)
    assert huge == [[INF, 1e4]]
    done = torch.tensor([True, False, True, False])
    assert values(backend, "cumsum", [1, 2, 3, 4], reset=done, initial=9) == [[1, 3, 3, 7]]
    assert values(backend, "cumsum", [1, 2, 3, 4], reset=done, initial=9, reverse=True) == [
        [1, 5, 3, 13]
    ]
    gains = torch.tensor([2.0, 3, 4])
    assert values(backend, "linear_recurrence", [1.0] * 3, a=gains) == [[1, 4, 17]]
    assert values(backend, "linear_recurrence", [1.0] * 3, a=gains, reverse=True) == [[9, 4, 1]]
    assert_same_bits(
        run(backend, "cumsum", torch.ones(2), 0, exclusive=True), torch.tensor([0.0, 1])
    )


def test_known_reductions(backend):
    offsets, x = torch.tensor([0, 2, 2, 3]), [4.0, 6, NAN]
    assert values(backend, "max", x, offsets=offsets, ignore_nan=True) == [
        [6, -INF, -INF],
        [1, -1, -1],
    ]
    assert values(backend, "sum", [1, 2, 3], offsets=offsets, initial=10) == [[13, 10, 13]]
    assert values(backend, "argmin", [3, 3], initial=3) == [-1]
    assert values(backend, "any", [0, NAN], ignore_nan=True) == [False]
    assert values(backend, "sum", [1.5, NAN], ignore_nan=True, dtype=torch.int32) == [1]
    spread = run(backend, "var_mean", torch.tensor(x), 0, offsets=offsets, ignore_nan=True)
    assert_equal(spread, torch.tensor([[2, NAN, NAN], [5, NAN, NAN]]).unbind())


@pytest.mark.parametrize("inner", [(), (3,), (32,)])
def test_initial_counts_once_however_a_line_is_split(backend, inner):
    x = torch.ones(backend.long // 2, *inner, dtype=torch.int32)
    for initial in (10**9, torch.full(inner or (), 10**9, device=backend.device)):
        assert (run(backend, "sum", x, 0, initial=initial)[0] == 10**9 + len(x)).all()
        assert (run(backend, "cumsum", x, 0, initial=initial)[0][-1] == 10**9 + len(x)).all()


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.itemsize < 8], ids=str)
@pytest.mark.either_emulator
def test_identities_are_those_of_the_dtype(backend, dtype):
    x = draw("max", (3, 40), dtype)
    check_reduction(backend, "aminmax", x, [1], {"where": torch.tensor([[False], [True], [False]])})
    check_scan(backend, "cummin", x, 1, {"exclusive": True, "reset": torch.rand(40) < 0.2})
    check_scan(backend, "cummax", x, 1, {"include_initial": True}, indices=False)


@pytest.mark.parametrize("order", [0, 1, 3, -2, INF, -INF])
def test_norms_with_a_mask(backend, order):
    x, keep = torch.randn(2, 50), torch.stack([torch.rand(50) < 0.5, torch.zeros(50).bool()])
    (result,) = run(backend, "vector_norm", x, 1, ord=order, where=keep)
    right = torch.linalg.vector_norm(x[0, keep[0]], order).item()
    torch.testing.assert_close(result, torch.tensor([right, INF if order < 0 else 0]))


def test_nothing_to_fold(backend):
    x, none = torch.empty(2, 0), torch.tensor([0, 0, 0])
    for op in ALL_SCANS:
        gain = {"a": 0.5} if op == "linear_recurrence" else {}
        check_scan(backend, op, x, 1, {"include_initial": True, **gain}, return_state=True)
        check_scan(backend, op, x, 1, {"offsets": none, "initial": 3.0, **gain}, return_state=True)
    for op in ("max", "aminmax", "prod", "var_mean"):
        check_reduction(backend, op, x, [1], {"offsets": none})
    check_reduction(backend, "min", x, [1], {"initial": torch.tensor([1.0, 2])})


def test_crowds_of_empty_segments(backend):
    counts = torch.randint(0, 3, (40,)).repeat_interleave(100) * (torch.rand(4000) < 0.1)
    offsets = torch.cat([torch.zeros(500).long(), counts.cumsum(0)])
    x = torch.randint(9, (int(offsets[-1]),))
    for reverse in (False, True):
        check_scan(
            backend, "cumsum", x, 0, {"offsets": offsets, "reverse": reverse}, return_state=True
        )
    check_reduction(backend, "max", x, [0], {"offsets": offsets})


@pytest.mark.parametrize("op", ALL_SCANS)
@pytest.mark.either_emulator
def test_a_state_continues_a_scan_unrounded(backend, op):
    x = (torch.rand(3, 600) / 64 + 127 / 128).bfloat16()
    gain = {"a": 0.999} if op == "linear_recurrence" else {}
    state, parts = None, []
    for chunk in x.split(40, 1):
        part, *_, state = run(backend, op, chunk, 1, initial=state, return_state=True, **gain)
        parts.append(part)
    assert state.dtype == (torch.bfloat16 if "cumm" in op else torch.float32)
    whole, *_, last = run(backend, op, x, 1, return_state=True, **gain)
    torch.testing.assert_close(state, last, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.cat(parts, 1), whole, rtol=2**-7, atol=0)


@on_cpu
def test_the_cpu_carries_float32_in_float64(backend):
    _, state = lanefold.cumsum(torch.tensor([1, 2.0**-40]), 0, return_state=True)
    assert state.item() == 1 + 2**-40
    assert lanefold.cumsum(torch.tensor([-1.0]), 0, initial=state).item() == 2**-40


@pytest.mark.parametrize(("shape", "dim"), [((2, 1), 1), ((1, 3), 0)])
def test_a_cumsum_never_steps_down_within_a_segment(backend, shape, dim):
    sizes = [backend.long if size == 1 else size for size in shape]
    x = torch.rand(sizes) ** 20 * (torch.rand(sizes) < 0.7)
    reset = torch.rand(sizes) < 4 / backend.long
    for options in ({"initial": 0.3}, {"reset": reset}):
        (sums,) = run(backend, "cumsum", x, dim, **options)
        (earlier,) = run(backend, "cumsum", x, dim, exclusive=True, **options)
        assert (sums >= earlier).all()
        assert (sums == earlier)[x == 0].all()
        continues = ~options.get("reset", torch.zeros_like(reset)).narrow(dim, 1, backend.long - 1)
        assert (earlier.narrow(dim, 1, backend.long - 1) == sums.narrow(dim, 0, backend.long - 1))[
            continues
        ].all()


@pytest.mark.parametrize("inner", [1, 3, 32])
def test_grouping_never_overflows_a_recurrence(backend, inner):
    length = 2000
    a, b = torch.full((length, inner), 1e10), torch.zeros(length, inner)
    b[-2] = 1
    assert_equal(
        run(backend, "linear_recurrence", b, 0, a=a)[0][-3:, 0], torch.tensor([0, 1, 1e10])
    )
    # Nor does it lose a state to gains whose product is out of range.
    a = torch.tensor([2.0**-120, 2.0**-120, 2.0**120, 2.0**120]).repeat(length // 4)[:, None]
    (h,) = run(backend, "linear_recurrence", b * 0, 0, a=a, initial=2.0**120)
    assert (h[3::4] == 2.0**120).all()


@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_reset_stops_what_is_not_finite(backend, poison, reverse):
    a, b = torch.rand(2, 2, 900)
    reset = torch.arange(900) == 500
    clean = slice(None, 501) if reverse else slice(500, None)

    def results(a, b):
        leaves = [backend.put(x).requires_grad_() for x in (a, b)]
        h = lanefold.linear_recurrence(*leaves, 1, reset=backend.put(reset), reverse=reverse)
        return [x[:, clean] for x in (h, *torch.autograd.grad(h, leaves, torch.ones_like(h)))]

    expected = results(a.clone(), b.clone())
    a[:, 500] = a[0, 700 if reverse else 100] = b[1, 501 if reverse else 499] = poison
    assert_equal(results(a, b), expected)


def test_a_number_as_gain_is_not_rounded_to_16_bits(backend):
    (h,) = run(backend, "linear_recurrence", torch.ones(3000).bfloat16(), 0, a=0.99)
    assert (h.dtype, h[-1].item()) == (torch.bfloat16, 100)


def test_a_recurrence_promotes_as_a_product_does(backend):
    b = torch.randn(4, 30)
    assert (
        run(backend, "linear_recurrence", b.half(), 1, a=torch.rand(30))[0].dtype == torch.float32
    )
    check_scan(backend, "linear_recurrence", b, 1, {"a": torch.randint(-1, 2, (30,))})
    torch.testing.assert_close(
        run(backend, "linear_recurrence", b, 1, a=0.5j),
        run(backend, "linear_recurrence", b.cfloat(), 1, a=0.5j),
    )


@pytest.mark.parametrize("op", ["cumsum", "logcumsumexp", "linear_recurrence", "var"])
@pytest.mark.parametrize("inner", [(), (3,)])
@pytest.mark.either_emulator
def test_same_bits_with_options(backend, op, inner):
    x = torch.randn(3, backend.long // 3, *inner)
    offsets = torch.tensor([0, 7, 7, 100, x.shape[1] - 50, x.shape[1]])
    extra = {"a": 0.9} if op == "linear_recurrence" else {}
    variants = [{"offsets": offsets}, {"ignore_nan": True}]
    if op != "var":
        variants[1:] = [{"offsets": offsets, "initial": 0.1, "reverse": True, "return_state": True}]
    for options in variants:
        torch.set_num_threads(1)
        expected = [result[2] for result in run(backend, op, x, 1, **options, **extra)]
        torch.set_num_threads(5)
        with backend.context(forward_progress=False):
            assert_same_bits(run(backend, op, x[2].clone(), 0, **options, **extra), expected)


@pytest.mark.parametrize("op", SCANS)
def test_out_with_options(backend, op):
    x = backend.put(draw(op, (4, 70), torch.float32))
    further = {"indices": False} if "cumm" in op else {}
    for dim, options in [
        (1, {"reverse": True, "exclusive": True}),
        (None, {}),
        (0, {"return_state": True}),
    ]:
        expected = call(op, x, dim, **options, **further)
        own = x.clone()
        for source, out in [(own, own), (x, x.new_empty(70, 4).t())]:
            results = call(op, source, dim, out=out, **options, **further)
            assert results[0].data_ptr() == out.data_ptr()
            assert_same_bits(results, expected)


def test_out_may_be_the_gain(backend):
    a, b = backend.put(torch.rand(2, 3, 500))
    expected = lanefold.linear_recurrence(a, b, 1)
    assert_same_bits(lanefold.linear_recurrence(a, b, 1, out=a), expected)


def test_torch_ops_take_numbers_and_choose_overloads():
    ops, x = torch.ops.lanefold, torch.tensor([1.0, 3, 2])
    assert ops.cumsum(x, 0, initial=1).tolist() == [2, 5, 7]
    assert ops.cummax(x, 0, indices=False, initial=2.0).tolist() == [2, 3, 3]
    assert ops.linear_recurrence(2, x, 0, initial=1, return_state=True)[1] == 20
    assert ops.amax(x, initial=9) == 9


@on_emulators
def test_each_is_one_launch_and_copies_nothing(backend):
    a, b = torch.rand(40, 1, requires_grad=True), torch.rand(40, 12, requires_grad=True)
    with backend.context(checks_kernels=False) as gpu:
        h = lanefold.linear_recurrence(a, b, 1, reset=b < 0.1, reverse=True)
        h.backward(torch.ones_like(h))
        lanefold.cummax(b, 1, indices=False, exclusive=True, initial=0.5)
    folds = [next(w for w in launch.name.split("_") if w[0].isupper()) for launch in gpu.launches]
    assert folds == [
        "Recurrence",
        "UnboundedRecurrence",
        "UnboundedAdjoint",
        "Total",  # over the dim that `a` is broadcast along
        "RunningMax",
    ]


BAD_OFFSETS = [[0, 5, 3, 8], [0, -1, 8], [0, 4, 7], [0, 4, 2**30], [1, 8], [0, 2**30, 8]]


# A failed assertion ends a real CUDA context, so test_cuda_runtime.py has that in a process.
@on(lambda backend: backend.device != "cuda")
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("op", ["cumsum", "sum"])
def test_bad_offsets(backend, op, offsets):
    error = RuntimeError if backend.emulated == "cuda" else ValueError
    with pytest.raises(error, match="offsets must"):
        run(backend, op, torch.ones(8), 0, offsets=torch.tensor(offsets))


MASK, OFFSETS = torch.ones(4).bool(), torch.tensor([0, 4])


@pytest.mark.parametrize(
    ("op", "dim", "options", "error", "message"),
    [
        ("cumsum", 1, {"exclusive": True, "include_initial": True}, ValueError, "not both"),
        ("cumsum", 1, {"reset": MASK, "offsets": OFFSETS}, ValueError, "not both"),
        ("cumsum", 1, {"reset": MASK, "include_initial": True}, ValueError, "does not go with"),
        ("cumsum", None, {"include_initial": True}, ValueError, "needs a dim"),
        ("cumsum", 1, {"reset": MASK.float()}, TypeError, "reset must be bool"),
        ("cumsum", 1, {"reset": MASK[:3]}, RuntimeError, "reset has shape"),
        ("cumsum", 1, {"initial": torch.ones(4)}, RuntimeError, "initial has shape"),
        ("cumsum", 1, {"initial": 1j}, TypeError, "can't be cast"),
        ("cumsum", 1, {"initial": 0.5, "dtype": torch.int32}, TypeError, "can't be cast"),
        ("cumsum", 1, {"offsets": OFFSETS.float()}, TypeError, "int32 or int64"),
        ("cumsum", 1, {"offsets": OFFSETS[:1]}, ValueError, "must be 1-D"),
        ("cumsum", 1, {"where": MASK}, TypeError, "where"),
        ("sum", (0, 1), {"offsets": OFFSETS}, ValueError, "exactly one dim"),
        ("sum", 1, {"where": MASK.to("meta")}, RuntimeError, "where is on meta"),
        ("mean", 1, {"initial": 1.0}, TypeError, "initial"),
        ("linear_recurrence", 1, {"a": torch.ones(5, 3, 4)}, RuntimeError, "a has shape"),
    ],
)
def test_bad_options(op, dim, options, error, message):
    out = torch.full((3, 4), 7, dtype=options.get("dtype", torch.float32))
    with pytest.raises(error, match=message):
        call(op, torch.ones(3, 4), dim, out=out, **options)
    assert (out == 7).all()


def as_number_and_tensors(backend, value, dtype=torch.int64):
    return [
        value,
        *(torch.full(shape, value, dtype=dtype, device=backend.device) for shape in ((), (1,))),
    ]


@pytest.mark.parametrize(
    ("op", "dtype", "initial", "right"),
    [
        ("amax", torch.uint8, -1, [1]),
        ("amax", torch.bool, -1, [True]),
        ("amin", torch.int32, 2**63 - 1, [0]),
        ("amin", torch.int8, 128, [0]),
        ("cummax", torch.uint8, -1, [[0, 1]]),
        ("cummin", torch.int32, 2**32 - 1, [[0, 0]]),
    ],
)
@pytest.mark.either_emulator
def test_an_initial_out_of_range_loses_to_every_element(backend, op, dtype, initial, right):
    for seed in as_number_and_tensors(backend, initial):
        found, *positions = values(backend, op, torch.tensor([[0, 1]]).to(dtype), 1, initial=seed)
        assert found == right
        assert all(p[0][0] == 0 for p in positions)


@pytest.mark.parametrize(
    ("op", "initial", "options"),
    [
        ("amax", 256, {}),
        ("amin", -1, {}),
        ("aminmax", -1, {}),
        ("argmax", -1, {}),
        ("min", 256, {}),
        ("amax", -1, {"where": torch.tensor(False)}),
        ("amax", -1, {"offsets": torch.tensor([0, 0, 2])}),
        ("cummax", 256, {}),
        ("cummax", -1, {"exclusive": True}),
        ("cummin", 256, {"include_initial": True, "indices": False}),
    ],
)
@on(lambda backend: backend.device == "cpu")  # a GPU would assert, which ends its context
def test_an_initial_out_of_range_that_could_show_is_an_error(backend, op, initial, options):
    x = torch.tensor([[0, 255]], dtype=torch.uint8)
    for seed in as_number_and_tensors(backend, initial):
        with pytest.raises(RuntimeError, match="initial cannot be converted to Byte"):
            getattr(lanefold, op)(x, dim=1, initial=seed, **options)


@on(lambda backend: backend.device == "cpu")
def test_the_range_of_initial_is_checked_on_every_path(backend):
    x, out = torch.tensor([[4, 9]], dtype=torch.uint8), torch.zeros(0, dtype=torch.uint8)
    for seed in as_number_and_tensors(backend, 300):
        for fold in (
            lambda **options: lanefold.amax(x, 1, **options),
            lambda **options: lanefold.amin(x[:, :0], 1, **options),
            lambda **options: lanefold.map_reduce(torch.abs, "amax", x, dim=1, **options),
            lambda **options: lanefold.scan(torch.maximum, x, 1, identity=0, **options),
        ):
            with pytest.raises(RuntimeError, match="without overflow"):
                fold(initial=seed, out=out)
            assert out.numel() == 0
        # Sums wrap, as their elements do.
        assert lanefold.sum(x, 1, dtype=torch.uint8, initial=seed).tolist() == [313 - 256]


@on(lambda backend: backend.device == "cpu")
def test_an_initial_past_the_range_of_float32(backend):
    x = torch.tensor([[2.0**-100, 2.0**-100]])
    assert lanefold.amax(x, 1, initial=2**70).tolist() == [2**70]
    for seed in as_number_and_tensors(backend, 2.0**200, torch.float64):
        assert lanefold.amin(x, 1, initial=seed).tolist() == [2**-100]
        assert lanefold.logsumexp(x[:, :1] * 0, 1, initial=-seed).tolist() == [0]
        if backend.is_gpu:
            with pytest.raises(RuntimeError, match="without overflow"):
                lanefold.cumprod(x, 1, initial=seed)
        else:
            assert lanefold.cumprod(x, 1, initial=seed).tolist() == [[2**100, 1]]
            assert lanefold.prod(x, 1, initial=seed).tolist() == [1]
