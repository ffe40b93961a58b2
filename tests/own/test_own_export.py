"""Users' functions go through torch.export, and programs that were saved keep running."""

import io
import math

import lanefold
import pytest
import torch

from tests.support.marks import on_hardware
from tests.support.monoids import RECURRENCE, assert_same
from tests.support.own_gradients import compare, leaves


@on_hardware
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_out(backend, strict):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            out = torch.empty_like(a), torch.empty_like(b)
            lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=(1.0, 0.0), out=out)
            return out[1] + 1

    xs = tuple(x.detach() for x in leaves(RECURRENCE.draw((2, 9)), backend))
    assert_same(torch.export.export(Model(), xs, strict=strict).module()(*xs), Model()(*xs))


@on_hardware
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(backend, strict):
    """Its lists of numbers are empty, or mix integers with floats."""
    scale, step = 0.375, 2**53 + 1

    def best(a, b):
        return torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return (
                lanefold.map_reduce(lambda v: v * v, "sum", a, dim=1),
                lanefold.scan(RECURRENCE.combine, (a, b), 1, identity=(1, 0.0))[1],
                *lanefold.reduce(
                    best,
                    a,
                    1,
                    identity=(-math.inf, 2**63 - 1),
                    map=lambda v: (v * scale, (v > 0).long() + step),
                ),
            )

    def reloaded(program):
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        return torch.export.load(file).module()

    variables = leaves(RECURRENCE.draw((2, 9)), backend)
    xs = tuple(x.detach() for x in variables)
    program = torch.export.export(Model(), xs, strict=strict)
    found, expected = reloaded(program)(*variables), Model()(*variables)
    assert_same(found, expected)
    compare(found[1:2], expected[1:2], variables)
    assert_same(reloaded(program.run_decompositions())(*xs), Model()(*xs))


# A map as a decomposed export held it, before its dtypes were arguments of the operator.
SAVED_SOURCE = """struct UserProgram {
  using Inputs = Types<float>;
  using Numbers = Types<>;
  using Fields = Types<float>;
  LF_CONST int kResults = 0;
  LF_CONST bool kCommutes = false;
  LF_CONST bool kWide = false;
  template <class L>
  static LF_FN Values<L, Fields> map(Values<L, Inputs> x, Values<L, Numbers> n) {
    const auto v0 = Math<L, float>::mul(at<0>(x), at<0>(x));
    return tuple_of(v0);
  }
};
"""


def test_programs_of_earlier_exports_still_run():
    x, run = torch.tensor([1.0, 2, 3]), torch.ops.lanefold._run
    for overload, none in ((run.default, []), (run.text, "[]")):
        assert overload("sum", SAVED_SOURCE, [x], none, None, False, [], None, None, none) == [14]
