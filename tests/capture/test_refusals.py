"""What a graph cannot repeat is refused at the user's line, and nothing of the user's is lost."""

import functools
import gc
import itertools
import math
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    batch,
    both_ways,
    changes,
    eager,
    line_marked,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn

import amppass


def swallowed(world, loss):
    try:
        return torch.manual_seed(1)  # here
    except Exception:
        return 0


def through_numpy_and_back(world, loss):
    return world.model[0].weight * np.exp(world.model[0].bias.detach()[:, None])  # here


def host_with_gradient(world, loss):
    return amppass.host(torch.sin)(world.model[0].bias).sum()  # here


def host_with_new_gradients(world, loss):
    return loss * amppass.host(lambda: world.model[0].bias.grad.sum())()  # here


def seeding(world, loss):
    torch.manual_seed(1)  # here


def generator_state(world, loss):
    return loss * torch.get_rng_state().sum()  # here


def scaler(world, loss):
    return world.scaler.scale(loss)  # here


def lbfgs(world, loss):
    world.lbfgs.step(lambda: loss)  # here


def lasting_hook(world, loss):
    world.model[0].weight.register_hook(abs)  # here


def change_dtype(world, loss):
    world.model.half()  # here


def outside_graph(world, loss):
    world.computed.sum().backward()  # here


def overlap(world, loss):
    return world.flat[0].add_(1) + world.flat[1]  # here


REFUSED = {
    swallowed: "seeds torch's random generator",
    through_numpy_and_back: r"(?s)converts a tensor to an array.*\.numpy\(\)",
    host_with_gradient: "needs a gradient",
    host_with_new_gradients: "works with gradients",
    seeding: "seeds torch's random generator",
    generator_state: "reads the state of torch's random generator",
    scaler: r"(?s)GradScaler.*scaler.update\(\) +->  \(delete\)",
    lbfgs: "(?s)LBFGS.*another optimizer",
    lasting_hook: "changes the hooks",
    change_dtype: "another shape, dtype or device",
    outside_graph: "computed before the call",
    overlap: "overlap in memory",
}


@pytest.mark.parametrize("action", REFUSED, ids=lambda action: action.__name__)
def test_refusal(action):
    model, opt = sgd(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), momentum=0.9)
    flat = torch.zeros(4)
    world = types.SimpleNamespace(
        model=model,
        calls=0,
        flat=(flat[:3], flat[1:]),
        scaler=torch.amp.GradScaler("cpu"),
        lbfgs=torch.optim.LBFGS(model.parameters()),
        computed=torch.ones(2, requires_grad=True) * 2,
    )
    update = textbook(model, opt)

    @eager
    def step(x, y, act):
        world.calls += 1 + (random.random() > 1)
        loss = update(x, y)
        model.eval()
        return action(world, loss) if act else loss

    data, before = batch(), state_of(model, opt)
    draws = random.getstate(), torch.get_rng_state()
    with pytest.raises(amppass.CaptureError, match=REFUSED[action]) as refusal:
        step(*data, True)
    assert line_marked(action) in str(refusal.value)
    assert_same((state_of(model, opt), random.getstate(), torch.get_rng_state()), (before, *draws))
    assert model.training and all(
        p.grad is None and not p._backward_hooks for p in model.parameters()
    )
    assert world.calls == 0
    assert step(*data, False).isfinite() and world.calls == 1


def test_a_disabled_scaler_is_harmless():
    model, opt = sgd()
    off, before = torch.amp.GradScaler("cpu", enabled=False), model[0].weight.clone()

    @eager
    def step(x, y):
        off.scale(F.mse_loss(model(x), y)).backward()
        off.step(opt)
        off.update()

    step(*batch())
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("x", [torch.ones(16, 7), torch.ones(16, 8, dtype=torch.float64)])
def test_the_users_own_error_is_plain_pytorchs(x):
    plain = textbook(*sgd())
    with pytest.raises(RuntimeError) as want:
        plain(x, torch.ones(16, 4))
    with pytest.raises(RuntimeError) as got:
        eager(plain)(x, torch.ones(16, 4))
    assert (got.type, str(got.value)) == (want.type, str(want.value))


def patched_things():
    autograd = torch.autograd
    return (
        sys.getprofile(),
        math.cos,
        torch.is_autocast_enabled,
        torch.get_rng_state,
        dict(globals()),
        autograd._engine_run_backward,
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
    )


def test_an_interrupt_during_capture_leaves_everything_as_it_was():
    model, opt = sgd(momentum=0.9)
    update, interrupts = textbook(model, opt), [True]

    @eager
    def step(x, y):
        update(x, y)
        torch.set_grad_enabled(not interrupts)
        if interrupts and max(math.cos(0), float(0)):
            raise KeyboardInterrupt

    before, patched = state_of(model, opt), patched_things()
    with pytest.raises(KeyboardInterrupt):
        step(*batch())
    assert_same(state_of(model, opt), before)
    assert patched_things() == patched
    interrupts.clear()
    step(*batch())
    assert opt.state


def test_another_thread_is_unaffected_by_a_capture():
    tracing, done, seen = threading.Lock(), threading.Lock(), []
    tracing.acquire(), done.acquire()

    def bystander():
        with tracing:
            weight = torch.ones(2, requires_grad=True)
            with torch.autocast("cpu"):
                product = weight[None] @ weight[:, None]
            product.backward()
            seen.extend([product.dtype, weight.grad.tolist(), math.cos(0), np.random.rand() < 1])
            done.release()

    @eager
    def step(x):
        tracing.release()
        with done:
            return x * math.cos(0)

    thread = threading.Thread(target=bystander)
    thread.start()
    assert step(torch.ones(())) == 1
    thread.join()
    assert seen == [torch.bfloat16, [2, 2], 1, True]


def test_with_fallback_a_refused_step_runs_as_plain_pytorch_and_warns_once():
    def scenario(wrap):
        random.seed(0)
        model, (x, y) = nn.Linear(8, 4), batch()
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure(weight):
            opt.zero_grad()
            loss = weight * F.mse_loss(model(x), y)
            loss.backward()
            return loss

        step = wrap(lambda: opt.step(functools.partial(closure, random.random())).detach())
        return [step() for _ in range(3)], state_of(model)

    with pytest.warns(RuntimeWarning, match="(?s)plain PyTorch.*LBFGS") as caught:
        step = both_ways(scenario, tolerance=0, fallback=True, dtype=torch.bfloat16)
    assert len(caught) == 1 and "LBFGS" in repr(step.explain()) and not step.skipped
    with pytest.raises(amppass.AmpError, match="has no graph"):
        _ = step.graph


def test_fallback_cannot_stand_in_for_a_window():
    with pytest.raises(ValueError, match="would update on every call"):
        eager(fallback=True, accumulation_steps=2)


def test_an_interrupt_at_any_moment_leaves_the_old_weights_or_the_new():
    model, opt = sgd(momentum=0.9)
    step, data = eager(textbook(model, opt)), batch()
    step(*data), step(*data)

    def interrupted_at(moment):
        events = itertools.count()

        def interrupt(frame, event, _):
            frame.f_trace_opcodes = "amppass/lowering" in frame.f_code.co_filename
            if next(events) == moment:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            step(*data)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
            torch.set_grad_enabled(True)  # an interrupt can fall between a `with` and its block

    outcomes = set()
    for moment in itertools.count(0, 3):
        before = weights(model)
        if not interrupted_at(moment):
            break
        assert gc.isenabled()  # it is paused for an audit
        outcomes.add(sum(bool(change.any()) for change in changes(model, before)))
    assert outcomes == {0, 4}
