"""These tests need a GPU, or the simulated one of `./run gpu --simulate`."""

import os

import pytest
import torch

from gpu import simulator
from gpu.parts import DEADLINE


@pytest.fixture(autouse=True)
def cuda_in_true_fp32():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def context_survives():
    """A test fails even if the error was caught. The simulated GPU then serves the next one."""
    yield
    if simulator.is_running():
        from gpu.simulator import faults

        assert not (cause := faults.reset()), f"the CUDA context has ended in {cause}"


def pytest_runtest_logreport(report):
    """A part that runs out of time never gets to pytest's summary."""
    if report.failed and DEADLINE in os.environ:
        print(f"\n{report.nodeid} has failed:\n{report.longreprtext}", flush=True)
