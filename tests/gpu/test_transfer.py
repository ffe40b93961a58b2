"""A copy of a temporary from the host is asynchronous only where that is safe."""

from pathlib import Path
from unittest import mock

import lanefold
import pytest
import torch
from lanefold._transfer import to_device


@pytest.mark.parametrize(("name", "waits"), [("cuda:1", False), ("mps", True), ("cpu", True)])
def test_only_cuda_copies_without_waiting(name, waits):
    x, device = mock.Mock(torch.Tensor), torch.device(name)
    assert to_device(x, device) is x.to.return_value
    x.to.assert_called_once_with(device, non_blocking=not waits)


def test_no_other_module_makes_that_choice():
    modules = Path(lanefold.__file__).parent.rglob("*.py")
    assert [path.name for path in modules if "non_blocking" in path.read_text()] == ["_transfer.py"]
