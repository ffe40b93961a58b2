"""Each example checks its own result against the workaround that it replaces."""

import pytest

from examples import advantages, min_gru, transmittance


@pytest.mark.parametrize("example", [advantages, min_gru, transmittance], ids=lambda m: m.__name__)
def test_it_runs(example, capsys):
    example.main()
    assert "with_lanefold" in capsys.readouterr().out


def test_the_min_gru_learns():
    losses = min_gru.train()
    assert losses[-1] < losses[0] / 20
