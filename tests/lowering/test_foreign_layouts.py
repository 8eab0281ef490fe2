"""A custom op gets the strides that it had in the trace."""

import torch
from support import BF16, assert_same
from torch import nn

import amppass


@torch.library.custom_op("amppass_tests::flat_memory", mutates_args=())
def flat_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


flat_memory.register_fake(lambda x: x.new_empty(x.numel()))


@torch.no_grad()
def test_behind_a_convolution_in_channels_last():
    conv, x = nn.Conv2d(4, 8, 3), torch.randn(2, 4, 6, 6)

    def function():
        return flat_memory(conv(x).contiguous()), flat_memory(conv(x).relu()[1])

    want = function()
    assert_same(amppass.compile(function, dtype=BF16)(), want, 0.02)
