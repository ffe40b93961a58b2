"""torch's own samples, reference inputs and error inputs, with the swap-in on."""

import math
import random
import warnings

import lanefold
import pytest
import torch

from tests.support.inputs import COMPLEXES, DTYPES, OPS, accepts
from tests.support.reference import as_tuple

pytestmark = pytest.mark.slow
# Of the samples that an emulator runs without --all-combinations. Each may compile a kernel.
EMULATED_SHARE = 0.02


def op_infos(op):
    # Importing this freezes some of torch's global flags, so it waits until a test needs it.
    from torch.testing._internal.common_methods_invocations import op_db

    name = "linalg.vector_norm" if op == "vector_norm" else op
    return [info for info in op_db if info.name == name and info.variant_test_name != "binary"]


def samples(op, backend):
    for info in op_infos(op):
        for dtype in DTYPES + COMPLEXES:
            if info.supports_dtype(dtype, backend.device) and backend.has(dtype):
                for sample in info.reference_inputs(backend.device, dtype):
                    if backend.has(sample.kwargs.get("dtype")):
                        yield info, sample


def run(info, sample, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return as_tuple(info(x, *sample.args, **sample.kwargs))


def check_sample(info, sample):
    """Returns whether the sample was served."""
    expected = run(info, sample, sample.input)
    lanefold.reset_stats()
    with lanefold.enabled():
        results = run(info, sample, sample.input)
    stats = lanefold.stats().values()
    for result, stock in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
        assert result.stride() == stock.stride() or result.numel() <= 1
    try:
        torch.testing.assert_close(results, expected, equal_nan=True)
    except AssertionError:
        # Stock may be the one that is off. Then double precision decides.
        x = sample.input.cpu().to(sample.kwargs.get("dtype") or sample.input.dtype)
        wide = torch.complex128 if x.is_complex() else torch.float64
        keywords = {name: value for name, value in sample.kwargs.items() if name != "dtype"}
        right = as_tuple(info(x.to(wide), *sample.args, **keywords))
        rounded = [r.to(result.dtype) for r, result in zip(right, results, strict=True)]
        torch.testing.assert_close(
            list(results),
            rounded,
            equal_nan=True,
            check_device=False,
            msg=lambda m: f"{m}\n{sample}",
        )
    return any(s.served for s in stats) and not any(s.handed_back for s in stats)


def is_ours(op, sample):
    x = sample.input
    return x.numel() > 0 and (not x.is_complex() or accepts(op, x.dtype))


@pytest.mark.either_emulator
@pytest.mark.parametrize("op", OPS)
def test_samples_agree_with_stock_and_are_served(backend, op, pytestconfig):
    chosen = list(samples(op, backend))
    if backend.emulated and not pytestconfig.getoption("all_combinations"):
        chosen = random.Random(0).sample(chosen, math.ceil(EMULATED_SHARE * len(chosen)))
    assert chosen
    for info, sample in chosen:
        assert check_sample(info, sample) or not is_ours(op, sample), sample


@pytest.mark.parametrize("op", OPS)
def test_error_inputs_raise_torchs_errors(backend, op):
    for info in op_infos(op):
        for case in info.error_inputs(backend.device) if info.error_inputs_func else ():
            sample = case.sample_input
            with lanefold.enabled(), pytest.raises(case.error_type, match=case.error_regex or None):
                info(sample.input, *sample.args, **sample.kwargs)
