"""A running mean stays right through a skipped call, and what training reads stays as it was."""

import types

import pytest
import torch
from support import BF16, FP32, assert_same, eager, parameter
from torch import tensor

import amppass

SCALE = amppass.DynamicScale(4.0)
RUNNING = {
    "in place": lambda log, loss: log.total.add_(loss),
    "assigned": lambda log, loss: setattr(log, "total", log.total + loss),
    "weighted": lambda log, loss: log.total.add_(loss, alpha=0.5).add_(0.5 * loss),
    "averaged": lambda log, loss: log.total.copy_(log.total * 1 + loss),
    "indexed": lambda log, loss: log.total.view(1)[0].add_(loss),
}


def step_with(log, **options):
    """Its loss is 1 + x. At x = 0 the gradient is infinite."""
    w = parameter(0)

    def step(x):
        loss = (1 + (x * x + w - w.detach()).sqrt()).sum()
        loss.backward()
        log(loss.detach(), w)
        w.data -= w.grad
        w.grad = None

    return eager(step, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"retries": 2, "loss_scale": SCALE}, {"accumulation_steps": 2}],
)
@pytest.mark.parametrize("kind", RUNNING)
def test_a_total_moves_with_its_count(kind, options):
    meter = types.SimpleNamespace(total=tensor(0.0), count=0, seen=tensor(0))

    def log(loss, _):
        RUNNING[kind](meter, loss)
        meter.count += 1
        meter.seen += 1

    step, skips = step_with(log, **options), []
    for x in (2.0, 4.0, 6.0, 0.0):
        step(tensor(x))
        skips.append(bool(step.skipped))
    assert skips == [False, False, False, True]
    assert (meter.total.item(), meter.count, meter.seen.item()) == (16, 4, 4)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("eager", FP32), pytest.param("inductor", BF16, marks=pytest.mark.slow)]
)
def test_only_a_sum_takes_a_nan(backend, dtype):
    total, smooth = tensor(0.0, dtype=dtype), tensor(0.0, dtype=dtype)

    def log(loss, _):
        total.add_(loss)
        smooth.mul_(0.5).add_(loss)

    step = step_with(log, backend=backend)
    step(tensor(3.0)), step(tensor(0.0))
    assert (total.item(), smooth.item()) == (5, 3)
    step(tensor(torch.nan))
    assert total.isnan() and smooth.item() == 3


def test_a_count_stays_with_the_sums_that_a_skip_holds_back():
    squares, weights, count = torch.zeros(1), torch.zeros(1), tensor(0)

    def log(_, w):
        squares.add_(w.grad**2), weights.add_(w.detach()), count.add_(1)

    step = step_with(log)
    step(tensor(0.5)), step(tensor(0.5)), step(tensor(0.0))
    assert_same((squares, weights, count), (tensor([2.0]), tensor([-1.0]), tensor(2)))


def test_a_count_that_the_update_reads_is_no_log():
    count = tensor(0)
    step = step_with(lambda _, w: w.grad.div_(count.add_(1)))
    step(tensor(1.0)), step(tensor(0.0))
    assert count.item() == 1
