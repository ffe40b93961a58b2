"""Kernels that take their team, run and lines at launch are right at every length."""

import lanefold
import pytest
import torch

from tests.emulator import compiler, emulate
from tests.support.marks import needs_emulator, on
from tests.support.reference import assert_equal, assert_same_bits

on_gpus = on(lambda backend: backend.is_gpu)


def lengths(unit):
    """Both sides of each change of team, up to two tiles of the full size."""
    steps = [run * team for run in (32, 33) for team in (1, 2, 8, 32, 64, 256)]
    return sorted(
        {*range(unit, 24, unit), *(n // unit * unit + more for n in steps for more in (0, unit))}
    )


@on_gpus
@pytest.mark.either_emulator
@pytest.mark.parametrize("unit", [1, 4])
@pytest.mark.parametrize("op", ["cumsum", "reverse", "sliced", "sum", "argmax"])
def test_rows_of_every_length(backend, op, unit):
    with backend.context(shrunk=False, checks_kernels=False):
        for length in lengths(unit):
            x = torch.randint(-9, 10, (9000 // length + 2, length + 4)).float()[:, 4:]
            x = x if op == "sliced" else x.contiguous()
            if op in ("reverse", "sliced"):
                assert_equal(backend.run("cumsum", x, 1, reverse=True), x.flip(1).cumsum(1).flip(1))
            else:
                assert_equal(backend.run(op, x, 1), getattr(torch, op)(x, 1))


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("op", ["cumsum", "sum"])
@pytest.mark.parametrize("shape", [(1700, 2), (600, 2, 3)], ids=str)
def test_more_lines_for_each_block_change_no_bits(op, shape):
    x = torch.randn(shape)
    with emulate("cuda") as few:
        expected = getattr(lanefold, op)(x, 1)
    with emulate("cuda", multiprocessors=1) as many:
        assert_same_bits(getattr(lanefold, op)(x, 1), expected)
    assert many.launches[-1].source == few.launches[-1].source
    assert many.launches[-1].blocks < few.launches[-1].blocks


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_cumprod_has_the_same_bits_if_every_factor_is_normalised(dtype, tmp_path, monkeypatch):
    # Each row has factors of its own range, from near 1 to the whole of the dtype's.
    most = 126 if dtype == torch.float32 else 1022
    spread = torch.linspace(0, 1, 60, dtype=torch.float64).pow(3).unsqueeze(1) * most
    x = (torch.randn(60, 600).double() * (spread * (2 * torch.rand(60, 600) - 1)).exp2()).to(dtype)
    x[::5, 300], x[1::7, 100], x[2::9, 200] = 0, torch.finfo(dtype).tiny / 64, torch.inf
    with emulate("cuda", shrunk=False, checks_kernels=False):
        quick = lanefold.cumprod(x, 1)

    real, line = compiler.compile_kernel, "using Type = UnscaledSteps<V, I>;"

    def compile_sure_steps(platform, source, *rest):
        assert line in source
        sure = "using Type = SureSteps<ScaledProduct<V, I, false>>;"
        return real(platform, source.replace(line, sure), *rest)

    monkeypatch.setattr(compiler, "compile_kernel", compile_sure_steps)
    with emulate("cuda", shrunk=False, checks_kernels=False, cache=tmp_path):
        assert_equal(lanefold.cumprod(x, 1), quick)
    assert ((quick != 0) & (quick.abs() < torch.finfo(dtype).tiny)).any()
