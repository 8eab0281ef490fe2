"""A skipped call is a transaction that did not happen."""

import types

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    batch,
    eager,
    mlp,
    nan_batch,
    sgd,
    state_of,
    textbook,
)
from torch import nn


def grads(model):
    return [p.grad.clone() for p in model.parameters()]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_cleared_grad_holds_nothing_of_the_call(set_to_none):
    model, opt = sgd()

    @eager
    def step(x, y):
        opt.zero_grad(set_to_none)
        F.mse_loss(model(x), y).backward()
        opt.step()

    step(*batch()), step(*batch()), step(*nan_batch())
    assert step.skipped and not any(grad.any() for grad in grads(model))


def test_what_earlier_calls_accumulated_stays():
    model = mlp()
    step = eager(lambda x, y: F.mse_loss(model(x), y).backward())
    step(*batch())
    before = grads(model)
    step(*nan_batch())
    assert_same(grads(model), before)


def test_state_that_the_call_would_create_does_not_exist():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    step = eager(textbook(model, opt))
    step(*nan_batch())
    assert not opt.state
    for make in (batch, nan_batch, batch):
        step(*make())
    assert [state["step"] for state in opt.state.values()] == [2] * 4


def test_assigned_state_is_kept_and_records_are_made():
    model, opt = sgd()
    update, log = textbook(model, opt), types.SimpleNamespace(calls=0, average=None, last=None)
    model.register_buffer("seen", torch.zeros(8))

    @eager
    def step(x, y):
        log.last = update(x, y)
        log.calls += 1
        model.seen = x.mean(0)
        weight = model[0].weight.detach()
        log.average = weight.clone() if log.average is None else 0.9 * log.average + 0.1 * weight

    step(*nan_batch())
    assert log.average is None
    step(*batch())
    before = log.average.clone(), state_of(model)
    step(*nan_batch())
    assert_same((log.average, state_of(model)), before)
    assert log.calls == 3 and log.last.isnan()


def test_assigned_data_is_kept():
    model = mlp()

    @eager
    def step(x, y):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for p in model.parameters():
            p.data = p.data - p.grad

    before = state_of(model)
    step(*nan_batch())
    assert_same(state_of(model), before)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_a_hook_cannot_hide_an_infinity(dtype):
    model, opt = sgd()

    def loss_fn(x, weight):
        hidden = model[:2](x)
        hidden.register_hook(lambda grad: grad.nan_to_num().clamp(-1, 1))
        return (model[2].weight.detach() @ hidden.T).mean() * weight

    step = eager(
        textbook(model, opt, loss_fn), dtype=dtype, loss_scale=8.0 if dtype == FP16 else None
    )
    step(batch()[0], torch.tensor(torch.inf))
    assert step.skipped


def test_a_large_finite_gradient_is_no_overflow():
    weight = nn.Parameter(torch.ones(64))
    step = eager(lambda: weight.backward(torch.full((64,), 3e38)))
    step()
    assert not step.skipped and weight.grad[0] == 3e38


def test_without_the_check_there_is_no_gate():
    model, opt = sgd()
    step = eager(textbook(model, opt), skip_nonfinite=False)
    step(*nan_batch())
    assert not step.skipped and model[0].weight.isnan().any()
    assert "finite_check" not in step.graph.code and "commit" not in step.graph.code


def test_converting_an_item_of_the_batch_is_no_part_of_the_update():
    update = textbook(*sgd())

    @eager
    def step(item):
        item["x"] = item["x"].float()
        update(item["x"], item["y"])

    item = dict(zip("xy", nan_batch(), strict=True))
    item["x"] = item["x"].double()
    step(item)
    assert step.skipped and item["x"].dtype == FP32


def test_a_finite_record_is_made_even_by_a_skipped_first_call():
    update, last = textbook(*sgd()), None

    @eager(dtype=FP16, loss_scale=2.0**30, accumulation_steps=2)
    def step(x, y):
        nonlocal last
        last = update(x, y)

    step(*batch())
    assert step.skipped and last.isfinite()


def test_a_skipped_first_call_starts_no_running_value():
    update, running = textbook(*sgd()), types.SimpleNamespace(mean=None)

    @eager
    def step(x, y):
        update(x, y)
        running.mean = x.mean(0) if running.mean is None else running.mean.lerp(x.mean(0), 0.1)

    for make in (nan_batch, batch, nan_batch, batch):
        step(*make())
    assert running.mean.isfinite().all()


@pytest.mark.parametrize("base", [object, torch.optim.SGD])
def test_a_handwritten_optimizer_counts_applied_updates(base):
    class Decaying(base):
        def __init__(self, parameters):
            self.weights, self.stats = list(parameters), {"steps": 0}
            super().__init__(*[] if base is object else [self.weights])

        @torch.no_grad()
        def step(self):
            self.stats["steps"] += 1
            for p in self.weights:
                p -= p.grad / self.stats["steps"]

    model = mlp()
    opt = Decaying(model.parameters())
    step = eager(lambda x, y: (model.zero_grad(), F.mse_loss(model(x), y).backward(), opt.step()))
    for make in (batch, nan_batch, batch):
        step(*make())
    assert opt.stats == {"steps": 2}
