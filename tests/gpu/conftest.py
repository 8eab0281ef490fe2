"""These tests need a GPU, or the simulated one of `./run gpu --simulate`."""

import pytest
import torch

from gpu import simulator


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
