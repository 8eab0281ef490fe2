"""Max pooling in channels-last, against ATen's kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import nodes

import amppass

SETTINGS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 3, "stride": 2, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "padding": 1, "ceil_mode": True},
    {"kernel_size": (2, 3), "stride": (1, 2), "padding": (1, 0)},
]
LEFT_TO_INDUCTOR = [{"kernel_size": 2, "dilation": 2}, {"kernel_size": 3, "stride": 1}]


def assert_pools_as_aten(settings):
    def step(x):
        pooled = F.max_pool2d(x, **settings)
        weights = torch.arange(pooled.numel()).view(pooled.shape)
        return pooled.detach(), *torch.autograd.grad((pooled * weights).sum(), x)

    x = torch.randint(3, (2, 4, 8, 7)).float()  # most windows have a tie
    x[0, 0], x[0, 1, 2:4, 3] = -math.inf, math.nan
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    compiled = amppass.compile(step, dtype=torch.float32, skip_nonfinite=False, backend="inductor")
    torch.testing.assert_close(compiled(x), step(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("settings", SETTINGS + LEFT_TO_INDUCTOR)
def test_the_same_pixels_win_and_get_the_gradient(settings, graphs):
    assert_pools_as_aten(settings)
    is_left = bool(nodes(graphs[-1], "max_pool2d_with_indices_backward"))
    assert is_left == (settings in LEFT_TO_INDUCTOR)


def test_the_kernels_that_inductor_makes_of_it_agree():
    assert_pools_as_aten(SETTINGS[1])
