"""The findings of a call arrive later, and its inputs do not stay allocated until then."""

import gc

import pytest
import torch
from support import BF16, FP16, eager, sgd, textbook
from torch import nn

from amppass.runtime.skips import GPU_LAG

# The step's counters, and small batches.
SLACK = 2**17


def held_between_calls(wrap, rows, spoils):
    gc.collect()
    start = torch.cuda.memory_allocated()
    model, optimizer = sgd(nn.Linear(512, 512, bias=False).cuda())
    ema, teacher = ([model.weight.detach().clone()] for _ in range(2))
    update = textbook(model, optimizer, lambda x, _: (model(x) - x @ teacher[0]).square().mean())

    @wrap
    def step(x):
        update(x, None)
        for average in (ema, teacher):
            average[0] = 0.99 * average[0] + 0.01 * model.weight.detach()

    for call in range(GPU_LAG + 3):
        step(torch.full((rows, 512), torch.nan if spoils and call == 1 else 0.1).cuda())
    gc.collect()
    return torch.cuda.memory_allocated() - start


@pytest.mark.parametrize(("rows", "spoils"), [(4, False), (4, True), (600, False), (600, True)])
def test_no_more_is_held_than_by_plain_pytorch(rows, spoils):
    held_between_calls(lambda step: step, rows, spoils)  # cuBLAS takes its workspace
    plain = held_between_calls(lambda step: step, rows, spoils)
    assert held_between_calls(eager(dtype=BF16), rows, spoils) <= plain + SLACK


def test_overflows_are_found_together_though_the_batch_is_gone():
    model = nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 8)).cuda()
    train = textbook(*sgd(model, lr=0.0), lambda x, _: model(x).mean())
    step = eager(train, dtype=FP16, loss_scale=1.0, audit=False)
    for _ in range(GPU_LAG + 1):
        step(1e6 * torch.randn(600, 512).cuda(), None)
    assert len(step.state_dict()["widened"]) == 2
