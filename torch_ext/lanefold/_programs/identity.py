"""Checks an identity on sample values, and not on the user's, which would wait for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lanefold._programs.associativity import holds_on_every_sample
from lanefold._programs.building import real_tensors
from lanefold._programs.expressions import Function, Number, evaluate, widened
from lanefold._programs.source import commutes

_SAMPLES = 64


def _typed(value: Number, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not limits[0] <= value <= limits[1] or value != int(value):
            raise ValueError(f"the identity {value} is no value of {dtype}")
    return torch.tensor(value, dtype=widened(dtype))


@real_tensors()
def check_identity(
    combine: Function, identity: Sequence[Number], numbers: Sequence[Number], mapped: bool
) -> None:
    """Raises ValueError if the identity changes most results of combining positive values.

    A function may be meant for some values only, so a few failures say nothing. One that commutes
    and has a single field, such as a maximum, is held to every sample and to negative ones too,
    unless a map may have narrowed the range. One that is not associative on every sample is known
    to be meant for some values only, and passes if the identity leaves any result as it is.
    """
    random = torch.Generator().manual_seed(0)
    unit = [_typed(value, dtype) for value, dtype in zip(identity, combine.dtypes, strict=True)]

    def draw(sign: int, dtype: torch.dtype) -> Tensor:
        x = torch.randint(1, 12, (_SAMPLES,), generator=random)
        x = x % 2 if dtype == torch.bool else sign * x
        return (x / 4 if dtype.is_floating_point else x).to(dtype)

    def apply(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        results = evaluate(combine.results, [*left, *right].__getitem__, numbers, unit[0].device)
        return [result.expand(_SAMPLES) for result in results]

    strict = len(unit) == 1 and commutes(combine) and not mapped
    for sign in (1, -1) if strict else (1,):
        x = apply(*([draw(sign, e.dtype) for e in unit] for _ in range(2)))
        finite = torch.stack([field.isfinite() for field in x]).all(0)
        for side, operands in ("identity, x", (unit, x)), ("x, identity", (x, unit)):
            y = apply(*operands)
            same = [
                torch.isclose(a, b, 1e-3, 1e-5) if a.is_floating_point() else a == b
                for a, b in zip(x, y, strict=True)
            ]
            wrong = (finite & ~torch.stack(same).all(0)).nonzero().flatten()
            if len(wrong) > (0 if strict else finite.sum() / 2) and (
                len(wrong) == finite.sum() or holds_on_every_sample(combine, numbers)
            ):
                shown = identity, *([field[wrong[0]].item() for field in z] for z in (x, y))
                given, before, after = (row[0] if len(row) == 1 else tuple(row) for row in shown)
                raise ValueError(
                    f"{given} is not the identity: for x = {before}, combine({side}) is {after}"
                )
