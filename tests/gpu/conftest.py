"""These tests need a GPU, or the simulated one of `./run gpu --simulate`."""

import pytest
import torch


@pytest.fixture(autouse=True)
def cuda_in_true_fp32():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
