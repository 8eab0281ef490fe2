"""The layout of a 16-bit convolutional net, and the dtype in which its values are stored."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, both_ways, changes, nodes, sgd, textbook, weights
from torch import nn

import amppass
from amppass import _torch


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        for block in self.blocks:
            x = (block(x) + x).relu()
        return x


def first_stored_map(graph):
    """A batch norm stores its sums before that."""
    cast = torch.ops.amppass.cast.default
    return next(node for node in nodes(graph, "materialized") if node.args[0].target is cast)


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 0.1), (FP16, 0.03)])
def test_no_feature_map_is_held_in_fp32(dtype, tolerance, graphs):
    def scenario(wrap):
        model, opt = sgd(Net())
        step, start = wrap(textbook(model, opt)), weights(model)
        loss = step(torch.randn(32, 2, 8, 8), torch.randn(32, 4, 4, 4))
        strides = [p.grad.stride() for p in model.parameters()]
        return loss, torch.cat([each.flatten() for each in changes(model, start)]), strides

    both_ways(scenario, tolerance, dtype=dtype, loss_scale=None, backend="inductor")
    graph, cast = graphs[-1], torch.ops.amppass.cast.default
    convolutions = sorted(nodes(graph, "convolution") + nodes(graph, "convolution_backward"))
    for convolution in convolutions:
        assert convolution.args[0].kwargs == {"memory_format": torch.channels_last}
    to_pool = first_stored_map(graph).args[0]
    assert to_pool.target is cast and to_pool.args == (nodes(graph, "relu")[0], dtype)
    for value in (*nodes(graph, "relu")[:-1], *nodes(graph, "threshold_backward")[1:]):
        late = [u for u in value.users if any(value < each < u for each in convolutions)]
        assert all(user.target is torch.ops.amppass.overflow_check.default for user in late)


def test_an_image_that_is_added_to_the_output_stays_exact(graphs):
    convolution, image = nn.Conv2d(2, 2, 3, padding=1, bias=False), torch.randn(1, 2, 4, 4)
    nn.init.zeros_(convolution.weight)
    assert_same(
        amppass.compile(lambda x: (y := x * 3) + convolution(y), dtype=BF16)(image), image * 3
    )


def test_results_and_strided_views_keep_the_layout_of_plain_pytorch(graphs):
    def scenario(wrap):
        convolution = nn.Conv2d(2, 4, 1).requires_grad_(False)
        step = wrap(lambda x: ((y := convolution(x).tanh()), y.as_strided((5, 3), (7, 2)) * 2))
        results = step(torch.randn(2, 2, 3, 3))
        return results, results[0].stride()

    both_ways(scenario, 0.02, dtype=BF16, backend="inductor")


def test_the_relu_in_front_of_max_pooling_is_not_held(graphs):
    def scenario(wrap):
        model, opt = sgd(Net())
        step, start = wrap(textbook(model, opt)), weights(model)
        step(torch.randn(32, 2, 8, 8), torch.randn(32, 4, 4, 4))
        return changes(model, start)[0]

    both_ways(scenario, 0.03, dtype=FP16, loss_scale=64.0, backend="inductor")
    to_pool, convolutions = first_stored_map(graphs[-1]), nodes(graphs[-1], "convolution")
    assert max(to_pool.users) < convolutions[1]
