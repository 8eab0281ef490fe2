"""`accumulation_steps`"""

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
    line_marked,
    mlp,
    nan_batch,
    nodes,
    parameter,
    sgd,
    state_of,
    textbook,
)
from torch import nn, optim, tensor

import amppass
from amppass import _torch


def linear_step(w, **options):
    """The loss and the gradient are both the argument."""
    opt = optim.SGD([w], lr=1)

    def step(x):
        opt.zero_grad()
        (x * (1 + w - w.detach())).sum().backward()
        opt.step()

    return eager(step, dtype=FP16, **options)


@backends
def test_every_nth_call_updates_from_the_mean(backend):
    w = parameter(0)
    step, rows = linear_step(w, accumulation_steps=3, backend=backend), []
    for loss in (2, 4, 6, 10, 20, 30):
        step(tensor([float(loss)]))
        rows.append((bool(step.status.applied), step.status.mean_loss.item(), w.item()))
    assert rows == [
        (False, 2, 0),
        (False, 3, 0),
        (True, 4, -4),
        (False, 10, -4),
        (False, 15, -4),
        (True, 20, -24),
    ]
    assert step.trace_count == 1


def test_a_call_that_accumulates_by_hand_has_applied_nothing():
    w = parameter(0.0)
    optimizer = torch.optim.SGD([w], lr=1.0)

    @eager
    def step(is_last):
        w.sum().backward()
        if is_last:
            optimizer.step(), optimizer.zero_grad()

    seen = [(step(i % 2 == 1), w.item(), bool(step.status.applied))[1:] for i in range(4)]
    assert seen == [(0, False), (-2, True), (-2, False), (-4, True)]


def test_the_accumulating_graph_is_compiled_once(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        _torch,
        "inductor_compile",
        lambda graph, *_: compiled.append(graph) or (lambda x: graph(*x)),
    )
    step = amppass.compile(textbook(*sgd(momentum=0.9)), accumulation_steps=2)
    for _ in range(6):
        step(*batch())
    assert (step.trace_count, len(compiled)) == (2, 2)


def test_overflow_sticks_for_the_window():
    w = parameter(0)
    step, rows = (
        linear_step(
            w, accumulation_steps=3, loss_scale=amppass.DynamicScale(8.0, growth_interval=2)
        ),
        [],
    )
    for call in "FTFTTTFFFFFF":
        step(tensor([3.0 if call == "F" else torch.inf]))
        status = step.status
        rows.append(
            ("FT"[status.found_inf], status.scale.item(), status.consecutive_skips.item(), w.item())
        )
    found, scales, skips, values = zip(*rows, strict=True)
    assert "".join(found) == "FTTTTTFFFFFF"
    assert scales == (8, 8, 4, 4, 4, 2, 2, 2, 2, 2, 2, 4)
    assert skips == (0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0)
    assert values == (0,) * 8 + (-3,) * 3 + (-6,)


@pytest.mark.parametrize("zeroing", ["first", "last", "fill", "outside"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RAdam"])
def test_micro_batches_match_one_large_batch(name, zeroing):
    def train(micro):
        torch.manual_seed(0)
        model = mlp()
        model.register_buffer("marker", torch.ones(1))
        ema = optim.swa_utils.AveragedModel(model, use_buffers=True)
        opt = getattr(optim, name)(model.parameters(), lr=0.05, weight_decay=0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(opt, 0.8)
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))

        def step(x, y):
            if zeroing in ("first", "fill"):
                opt.zero_grad(set_to_none=zeroing == "first")
            F.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            scheduler.step()
            ema.update_parameters(model)
            if zeroing == "last":
                opt.zero_grad()

        run = eager(step, accumulation_steps=micro, loss_scale=64.0) if micro > 1 else step
        for _ in range(7):
            for part in zip(*(x.chunk(micro) for x in batch(24)), strict=True):
                run(*part)
                if zeroing == "outside":
                    opt.zero_grad()
        return state_of(model, opt, ema, scheduler)

    assert_same(train(3), train(1), 1e-4)


def test_a_call_that_accumulates_does_no_optimizer_work_but_updates_buffers():
    model = nn.Sequential(nn.BatchNorm1d(8), mlp())
    opt = optim.Adam(model.parameters())
    step = eager(textbook(model, opt), accumulation_steps=2)
    step(*batch())
    assert not opt.state and model[0].num_batches_tracked == 1
    step(*batch())
    before = state_of(model[1], opt)
    step(*batch())
    assert_same(state_of(model[1], opt), before)
    assert model[0].num_batches_tracked == 3
    assert not any(nodes(step.graph, op) for op in ("sqrt", "lerp", "addcdiv", "pow"))
    step(*nan_batch())
    assert model[0].num_batches_tracked == 3 and model[0].running_mean.isfinite().all()


def test_a_parameter_that_the_last_call_does_not_use_is_updated_too():
    a, b = parameter(0), parameter(0)
    opt = optim.SGD([a, b], lr=1, weight_decay=0.5)

    @eager(accumulation_steps=2)
    def step(x, head):
        if head != "evaluate":
            (x * (a if head == "a" else b)).sum().backward()
            opt.step()
            opt.zero_grad()

    for x, head in [(2.0, "a"), (0.0, "evaluate"), (6.0, "b")]:
        step(tensor(x), head)
    assert (a.item(), b.item()) == (-1, -3)
    step(tensor(1.0), "b"), step(tensor(1.0), "b")
    assert (a.item(), b.item()) == (-1, -2.5)


@pytest.mark.parametrize("kind", ["sparse", "half", "manual", "penalty"])
def test_other_kinds_of_gradient_in_a_window(kind):
    table = nn.Embedding(10, 4, sparse=kind == "sparse").to(
        FP16 if kind == "half" else torch.float32
    )
    twin = copy.deepcopy(table).float()

    def build(net):
        opt = (optim.SparseAdam if kind == "sparse" else optim.Adam)(net.parameters(), lr=0.1)

        def step(ids):
            rows = net(ids)
            loss = rows.float().sin().mean()
            if kind == "penalty":
                loss = (
                    loss
                    + torch.autograd.grad(rows.cos().sum(), rows, create_graph=True)[0]
                    .square()
                    .mean()
                )
            if kind == "manual":
                (net.weight.grad,) = torch.autograd.grad(loss, net.weight)
            else:
                loss.backward()
            opt.step()
            opt.zero_grad()

        return step

    step, plain = eager(build(table), accumulation_steps=2), build(twin)
    for ids in torch.randint(10, (3, 2, 3)):
        step(ids[0]), step(ids[1]), plain(ids.flatten())
    assert_same(table.weight.detach(), twin.weight.detach().to(table.weight.dtype), 1e-5)


def test_a_step_that_cannot_be_split_is_refused():
    model, opt = sgd()

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        opt.step()
        F.mse_loss(model(x), y).backward()  # here

    before = state_of(model)
    with pytest.raises(amppass.CaptureError, match="later backward pass depends on") as refusal:
        eager(step, accumulation_steps=2)(*batch())
    assert line_marked(step) in str(refusal.value)
    assert_same(state_of(model), before)


def test_averages_act_once_per_window_and_tallies_on_every_call():
    def train(micro):
        torch.manual_seed(0)
        model, opt = sgd()
        teacher, running = copy.deepcopy(model).requires_grad_(False), {"norm": 1.0}
        model.register_buffer("seen", torch.zeros((), dtype=torch.long))

        def step(x, y):
            for average, p in zip(teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(p.detach(), 0.3)
            F.mse_loss(model(x), y + teacher(x)).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5 * running["norm"])
            running["norm"] = 0.5 * running["norm"] + 0.5 * norm.item()
            opt.step()
            opt.zero_grad()
            model.seen += len(x)

        run = eager(step, accumulation_steps=micro) if micro > 1 else step
        for _ in range(4):
            for part in zip(*(x.chunk(micro) for x in batch()), strict=True):
                run(*part)
        return state_of(model, teacher), running

    assert_same(train(2), train(1), 1e-5)


def test_a_plain_tensor_that_is_passed_in_and_trained():
    def step(w, x):
        (w * x).backward()
        w.data -= w.grad
        w.grad = None

    w, step = torch.zeros((), requires_grad=True), eager(step, accumulation_steps=2)
    step(w, tensor(1.0)), step(w, tensor(5.0))
    assert w.item() == -3
