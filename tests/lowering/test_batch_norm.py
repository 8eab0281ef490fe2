"""Batch norm in channels-last on a CPU, against ATen's kernels."""

import pytest
import torch
from support import both_ways, changes, nodes, sgd, textbook, weights
from torch import nn


def is_left_to_inductor(graph):
    names = ("_native_batch_norm_legit_functional", "native_batch_norm_backward")
    return any(nodes(graph, name) for name in names)


def normalize(norm, shapes, offset=0.0, tolerance=1e-5):
    """Compares the result, all gradients and the running statistics."""

    def scenario(wrap):
        model = norm()
        for parameter in model.parameters():
            nn.init.normal_(parameter)

        @wrap
        def step(x, direction):
            y = model(x)
            return y.detach(), torch.autograd.grad((y * direction).sum(), [x, *model.parameters()])

        images = (torch.randn(n, *rest, 3).movedim(-1, 1) + offset for n, *rest in shapes)
        results = [step(x.requires_grad_(), torch.randn(x.shape)) for x in images]
        return results, [y.stride() for y, _ in results], model.state_dict()

    both_ways(scenario, tolerance, backend="inductor", skip_nonfinite=False)


@pytest.mark.parametrize(
    ("norm", "shapes"),
    [
        (lambda: nn.BatchNorm2d(3, momentum=0.3, eps=0.1), [(2, 4, 5)] * 2),
        (lambda: nn.BatchNorm2d(3, affine=False), [(2, 9, 10)]),
        (lambda: nn.BatchNorm3d(3), [(2, 2, 9, 10)]),
        (lambda: nn.BatchNorm2d(3), [(2, 4, 5), (5, 6, 7), (4, 12, 9)]),
    ],
    ids=["small", "without weights", "volumes", "changing sizes"],
)
def test_it_gives_what_aten_gives(norm, shapes, graphs):
    normalize(norm, shapes)
    assert not is_left_to_inductor(graphs[-1])


def test_a_large_mean_does_not_spoil_the_variance(graphs):
    # In fp32, these values are themselves known to one part in 10,000 of their spread.
    normalize(lambda: nn.BatchNorm2d(3), [(4, 9, 10)], offset=1000.0, tolerance=1e-3)


def test_running_statistics_are_used_in_evaluation(graphs):
    normalize(lambda: nn.BatchNorm2d(3).eval(), [(2, 4, 5)])
    assert is_left_to_inductor(graphs[-1])


def test_an_fp32_conv_net_trains_in_channels_last(graphs):
    def scenario(wrap):
        stage = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        model, opt = sgd(nn.Sequential(*stage, nn.MaxPool2d(2), nn.Flatten()))
        step, start = wrap(textbook(model, opt)), weights(model)
        loss = step(torch.randn(8, 2, 6, 6), torch.randn(8, 36))
        return loss, changes(model, start), [p.grad.stride() for p in model.parameters()]

    both_ways(scenario, backend="inductor")
    [graph], [sign] = graphs, nodes(graphs[0], "threshold_backward")
    assert not is_left_to_inductor(graph) and not nodes(graph, "max_pool2d_with_indices")
    assert sign.args[1] not in nodes(graph, "relu")  # it reads the pooled map
