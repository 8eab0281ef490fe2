"""The cross entropy on a CPU, against ATen's kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import nodes

import amppass
from amppass.lowering.cpu.cross_entropy import MIN_CLASSES


def assert_as_aten(loss_of, ignored=-100, spoil=lambda logits: None):
    def step(logits, labels):
        loss = loss_of(logits, labels)
        weights = torch.arange(loss.numel()).view(loss.shape) + 0.5
        return loss.detach(), *torch.autograd.grad((loss * weights).sum(), logits)

    compiled = amppass.compile(step, dtype=torch.float32, skip_nonfinite=False, backend="inductor")
    for rows in (6, 9):
        logits, labels = 5 * torch.randn(rows, MIN_CLASSES) + 100, torch.randint(9, (rows,))
        labels[1], labels[2], labels[3] = ignored, 0, MIN_CLASSES - 1
        spoil(logits)
        logits.requires_grad_()
        torch.testing.assert_close(compiled(logits, labels), step(logits, labels), equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_the_loss_and_the_gradient_are_atens(reduction, ignored, graphs):
    options = {"reduction": reduction, "ignore_index": ignored}
    assert_as_aten(lambda x, y: F.cross_entropy(x, y, **options), ignored)
    assert not any(nodes(graph, "_log_softmax") for graph in graphs)


def test_logits_that_are_not_finite_spoil_the_same_rows(graphs):
    def spoil(logits):
        logits[0, 20:], logits[2, 0] = -math.inf, -math.inf
        logits[1, 5], logits[4, 20] = math.nan, math.inf

    assert_as_aten(lambda x, y: F.cross_entropy(x, y, reduction="none"), spoil=spoil)


@pytest.mark.parametrize(
    "options",
    [{"weight": torch.linspace(1, 2, MIN_CLASSES)}, {"label_smoothing": 0.1}],
    ids=["weights", "smoothing"],
)
def test_other_losses_are_left_to_inductor(options, graphs):
    assert_as_aten(lambda x, y: F.cross_entropy(x, y, **options))
    assert nodes(graphs[-1], "_log_softmax")
