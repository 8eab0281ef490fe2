"""`step.flush()`"""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    FP16,
    assert_same,
    backends,
    batch,
    eager,
    if_thorough,
    mlp,
    parameter,
    sgd,
    state_of,
    textbook,
)
from test_windows import linear_step
from torch import nn, optim, tensor

import amppass


@backends
def test_it_updates_from_the_mean_of_the_calls_so_far(backend):
    w = parameter(0)
    step = linear_step(w, accumulation_steps=4, backend=backend)
    step(tensor([2.0])), step(tensor([6.0]))
    with torch.inference_mode():
        step.flush()
    assert (w.item(), bool(step.status.applied), step.status.mean_loss.item()) == (-4, True, 4)
    for _ in range(4):
        assert w.item() == -4
        step(tensor([1.0]))
    assert (w.item(), step.status.mean_loss.item(), step.trace_count) == (-5, 1, 1)


@pytest.mark.parametrize(("window", "calls"), [(1, 1), (2, 0), (2, 2)])
def test_with_no_open_window_it_does_nothing(window, calls):
    model, opt = sgd(momentum=0.9)
    step = eager(textbook(model, opt), dtype=FP16, accumulation_steps=window)
    for _ in range(calls):
        step(*batch())
    before, traces = state_of(model, opt, step), step.trace_count
    step.flush()
    assert_same(state_of(model, opt, step), before)
    assert step.trace_count == traces


def test_a_window_that_has_overflowed_is_dropped_with_one_backoff():
    w = parameter(0)
    step = linear_step(w, accumulation_steps=3, loss_scale=amppass.DynamicScale(8.0))
    step(tensor([torch.inf])), step(tensor([1.0])), step.flush()
    assert (w.item(), bool(step.skipped), step.get_scale()) == (0, True, 4)
    assert step.status.consecutive_skips == 1
    step(tensor([3.0])), step.flush()
    assert (w.item(), bool(step.skipped), step.get_scale()) == (-3, False, 4)


@pytest.mark.parametrize("zeroing", ["first", "last", "fill"])
@pytest.mark.parametrize("name", ["AdamW", *if_thorough("RAdam")])
def test_it_makes_the_whole_update_and_nothing_else(name, zeroing, capsys):
    def train(window):
        torch.manual_seed(0)
        model, losses = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), mlp()), []
        opt = getattr(optim, name)(model.parameters(), lr=0.05)
        scheduler = optim.lr_scheduler.ExponentialLR(opt, 0.8)

        @eager(accumulation_steps=window)
        def step(x, y):
            if zeroing != "last":
                opt.zero_grad(set_to_none=zeroing == "first")
            loss = F.mse_loss(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            scheduler.step()
            if zeroing == "last":
                opt.zero_grad()
            losses.append(loss.item())
            print(len(losses))

        for _ in range(3):
            step(*batch()), step(*batch()), step.flush()
        grads = [p.grad for p in model.parameters()]
        seen = losses, grads, torch.get_rng_state(), capsys.readouterr().out
        return state_of(model, opt, scheduler), seen

    assert_same(train(5), train(2))


def test_it_takes_the_learning_rate_of_the_moment_and_the_gradients_of_all_calls():
    a, b = parameter(0), parameter(0)
    opt = optim.SGD([a, b], lr=1)

    @eager(accumulation_steps=3)
    def step(data):
        if "x" in data:
            (data.pop("x") * (a if data["head"] == "a" else b)).sum().backward()
            opt.step()
            opt.zero_grad()

    step({"x": tensor(2.0), "head": "a"}), step({"x": tensor(6.0), "head": "b"}), step({})
    opt.param_groups[0]["lr"] = 10
    a.requires_grad_(False)
    step.flush()
    assert (a.item(), b.item(), a.requires_grad) == (-10, -30, False)


def test_a_scheduler_that_reads_the_loss_gets_that_of_the_last_call():
    w = parameter(1)
    opt = optim.SGD([w], lr=1)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(opt)

    @eager(accumulation_steps=3)
    def step(x):
        loss = (w * x).sum()
        loss.backward()
        opt.step()
        scheduler.step(loss.detach())

    step(tensor(2.0)), step(tensor(4.0)), step.flush()
    assert (w.item(), scheduler.best, scheduler.last_epoch) == (-2, 4, 1)


def test_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    opt = optim.SGD(table.parameters(), lr=1)
    step = eager(textbook(None, opt, lambda i, _: table(i).sum()), accumulation_steps=3)
    step(tensor([0, 1]), None), step(tensor([1, 1]), None), step.flush()
    assert table.weight.flatten().tolist() == [-0.5, -1.5, 0]


def test_a_loaded_window_needs_a_batch():
    w = parameter(0)
    first, second = (linear_step(w, accumulation_steps=3) for _ in range(2))
    first(tensor([2.0]))
    second.load_state_dict(first.state_dict())
    with pytest.raises(amppass.AmpError, match=r"Pass a batch, as in flush\(x, y\)"):
        second.flush()
    second.flush(tensor([100.0]))
    assert w.item() == -2


def test_a_step_that_would_only_evaluate_keeps_its_window():
    model, opt = sgd()
    twin, data = sgd(copy.deepcopy(model)), batch()
    train = textbook(model, opt)
    step = eager(lambda x, y: train(x, y) if model.training else model(x), accumulation_steps=2)
    step(*data)
    model.eval()
    with pytest.raises(amppass.AmpError, match="Flush before you switch to evaluation"):
        step.flush()
    model.train()
    step.flush(), textbook(*twin)(*data)
    assert_same(state_of(model), state_of(twin[0]))


def test_a_step_cannot_flush_itself():
    inner = eager(textbook(*sgd()), accumulation_steps=2)
    with pytest.raises(amppass.CaptureError, match="Call it between two calls"):
        eager(lambda: inner.flush())()
