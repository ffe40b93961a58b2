"""Each example checks its own result against the workaround that it replaces."""

import os
import subprocess
import sys

import pytest

from examples import advantages, min_gru, transmittance
from tests.support.ranks import LOOPBACK

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("example", [advantages, min_gru, transmittance], ids=lambda m: m.__name__)
def test_it_runs(example, capsys):
    example.main()
    assert "with_lanefold" in capsys.readouterr().out


def test_the_min_gru_learns():
    losses = min_gru.train()
    assert losses[-1] < losses[0] / 20


def test_the_sharded_recurrence_runs_under_torchrun():
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "--nproc-per-node=2", "-m", "examples.sharded_recurrence"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    assert "on 2 ranks" in subprocess.check_output(command, env=env, text=True)
