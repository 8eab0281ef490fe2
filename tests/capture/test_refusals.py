"""What a graph cannot repeat is refused at the user's line, and nothing of the user's is lost."""

import io
import math
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, batch, eager, line_marked, sgd, state_of, textbook
from torch import nn

import amppass


@torch.library.custom_op("amppass_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def python_rng(world, loss):
    return random.uniform(0, 1)  # here


def numpy_rng(world, loss):
    return np.random.rand()  # here


def numpy_generator(world, loss):
    return world.generator.normal()  # here


def iterator(world, loss):
    for item in world.stream:  # here
        return item


def clock(world, loss):
    return time.perf_counter()  # here


def open_file(world, loss):
    return open(world.path, "w")  # here


def write_file(world, loss):
    world.file.write("x")  # here


def swallowed(world, loss):
    try:
        return time.time()  # here
    except Exception:
        return 0


def to_numpy(world, loss):
    return loss.numpy()  # here


def write_array(world, loss):
    world.array[0] = 5  # here


def seeding(world, loss):
    torch.manual_seed(1)  # here


def no_fake_kernel(world, loss):
    return opaque(loss)  # here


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


def packed(world, loss):
    nn.utils.rnn.pack_padded_sequence(loss.expand(2, 1, 1), [2])  # here


REFUSED = {
    packed: "packs a sequence",
    python_rng: "Python's random generator",
    numpy_rng: "NumPy's random generator",
    numpy_generator: "NumPy's random generator",
    iterator: "advances an iterator",
    clock: "reads the clock",
    open_file: "uses files",
    write_file: "uses a file",
    swallowed: "reads the clock",
    to_numpy: "converts a tensor",
    write_array: "writes to the NumPy array",
    seeding: "seeds torch's random generator",
    no_fake_kernel: "(?s)amppass_tests.opaque.*register_fake",
    scaler: r"(?s)GradScaler.*scaler.update\(\) +->  \(delete\)",
    lbfgs: "(?s)LBFGS.*another optimizer",
    lasting_hook: "changes the hooks",
    change_dtype: "another shape, dtype or device",
    outside_graph: "computed before the call",
    overlap: "overlap in memory",
}


@pytest.mark.parametrize("action", REFUSED, ids=lambda action: action.__name__)
def test_refusal(action, tmp_path):
    model, opt = sgd(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), momentum=0.9)
    flat = torch.zeros(4)
    world = types.SimpleNamespace(
        model=model,
        calls=0,
        generator=np.random.default_rng(0),
        stream=iter([1, 2]),
        path=str(tmp_path / "log"),
        file=io.StringIO(),
        array=np.zeros(2),
        flat=(flat[:3], flat[1:]),
        scaler=torch.amp.GradScaler("cpu"),
        lbfgs=torch.optim.LBFGS(model.parameters()),
        computed=torch.ones(2, requires_grad=True) * 2,
    )
    update = textbook(model, opt)

    @eager
    def step(x, y, act):
        loss = update(x, y)
        world.calls += 1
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
    assert (world.calls, world.file.getvalue(), list(world.stream)) == (0, "", [1, 2])
    assert not world.array.any() and not list(tmp_path.iterdir())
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
