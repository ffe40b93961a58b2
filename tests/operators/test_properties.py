"""Shapes, strides, dtypes and values drawn at random."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.inputs import COMPLEXES, DTYPES, OPS, SCANS, accepts, draw
from tests.support.reference import check


@st.composite
def calls(draw_from, backend, op):
    dtype = draw_from(
        st.sampled_from([d for d in DTYPES + COMPLEXES if accepts(op, d) and backend.has(d)])
    )
    sizes = draw_from(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    rank = len(sizes)
    sizes[draw_from(st.integers(0, rank - 1))] = draw_from(st.integers(1, 300))
    torch.manual_seed(draw_from(st.integers(0, 1000)))
    x = draw(op, sizes, dtype)
    if dtype.is_floating_point:
        for special in draw_from(
            st.lists(st.sampled_from([torch.nan, torch.inf, 0, -0.0]), max_size=2)
        ):
            x.view(-1)[draw_from(st.integers(0, x.numel() - 1))] = special

    slices = [
        slice(draw_from(st.integers(0, min(1, n - 1))), None, draw_from(st.integers(1, 2)))
        for n in sizes
    ]
    if draw_from(st.booleans()):
        x = x[tuple(slices)]
    x = x.permute(draw_from(st.permutations(range(rank))))
    if draw_from(st.booleans()):
        x = x.expand([3 if size == 1 else size for size in x.shape])

    one = st.integers(-rank, rank - 1)
    if op in SCANS:
        return x, draw_from(one), None
    several = st.lists(st.integers(0, rank - 1), min_size=1, unique=True)
    return x, draw_from(one | several | st.none()), draw_from(st.booleans())


@pytest.mark.either_emulator
@pytest.mark.parametrize("op", OPS)
def test_any_call(backend, op):
    # On a GPU nearly every example compiles a kernel.
    @settings(max_examples=8 if backend.is_gpu else 150)
    @given(calls(backend, op))
    def run(call):
        x, dim, keepdim = call
        check(backend, op, x, dim, keepdim=keepdim)

    run()
