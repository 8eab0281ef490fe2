"""An operand that would trip a device-side assert never reaches its kernel."""

import contextlib
import copy
import gc
import logging

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, backends, eager, line_marked, sgd, state_of, textbook
from torch import nn
from torch._subclasses import FakeTensorMode

import amppass
from amppass.runtime.skips import GPU_LAG


def ints(*values):
    return torch.tensor(values).cuda()


def classifier():
    return sgd(nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4)).cuda(), momentum=0.9)


def classify(model):
    def loss(ids, labels):
        return F.cross_entropy(model(ids), labels)  # here

    return loss


@backends
def test_a_wrong_guess_gives_an_embedding_no_id_out_of_range(backend):
    model, optimizer = classifier()

    def with_clamp(model):
        loss = classify(model)
        return lambda ids, y: loss(ids.clamp(max=9) if ids.max() >= 10 else ids, y)

    twin, labels = copy.deepcopy((model, optimizer)), ints(0, 3)
    step = eager(textbook(model, optimizer, with_clamp(model)), backend=backend, dtype=FP16)
    plain = textbook(*twin, with_clamp(twin[0]))
    step.set_scale(64)
    for top in (9, 9, 12, 3):
        assert_same(step(ints(1, top), labels), plain(ints(1, top), labels), 0.01)


@backends
def test_a_bad_label_is_skipped_and_named_in_the_next_call(backend):
    model, optimizer = classifier()
    loss, ids = classify(model), ints(1, 9)
    step = eager(textbook(model, optimizer, loss), backend=backend, dtype=FP16, loss_scale=64.0)
    for _ in range(2):
        step(ids, ints(0, 3))
    before, bad = state_of(model, optimizer), ints(0, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(ids, bad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.skipped
    with pytest.raises(IndexError, match=r"(?s)got 4, but that label .* in call 3 of") as raised:
        step(ids, ints(0, 3))
    assert line_marked(loss) in str(raised.value)
    assert_same(state_of(model, optimizer), before)
    step(ids, ints(0, 3))
    assert not step.skipped


def test_a_bad_label_drops_its_window():
    model, optimizer = classifier()
    step = eager(textbook(model, optimizer, classify(model)), accumulation_steps=2)
    before, ids, good = state_of(model), ints(1, 9), ints(0, 3)
    step(ids, ints(0, 4))
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        step(ids, good)
    step(ids, good)
    assert step.skipped
    assert_same(state_of(model), before)
    twin = copy.deepcopy((model, optimizer))
    step(ids, good), step(ids, good), textbook(*twin, classify(twin[0]))(ids, good)
    assert_same(state_of(model), state_of(twin[0]), 1e-5)


@pytest.mark.parametrize("around", [contextlib.nullcontext, FakeTensorMode])
def test_a_bad_id_in_the_last_call_is_logged(caplog, around):
    """It may be collected in a trace. Below autograd, even `tolist` goes through the modes."""
    table = torch.randn(10, 8).cuda()
    step = eager(lambda ids: table[ids])
    step(ints(1, 11))
    with caplog.at_level(logging.ERROR, "amppass"), around(), torch.inference_mode():
        del step
        gc.collect()
    assert "index got 11" in caplog.text


@backends
def test_an_overflow_in_front_of_binary_cross_entropy_is_a_skip(backend):
    model, optimizer = sgd(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).cuda())

    def loss(x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), y)

    x, y = torch.randn(16, 8).cuda(), torch.rand(16, 1).cuda()
    step = eager(textbook(model, optimizer, loss), backend=backend, dtype=FP16, loss_scale=64.0)
    for _ in range(GPU_LAG + 2):
        want, got = loss(x * 1e6, y).detach(), step(x * 1e6, y)
    assert not step.skipped
    assert_same(got, want, 0.01)
    step(x * torch.nan, y)
    torch.cuda.synchronize()
    with pytest.raises(amppass.AmpError, match=r"got nan, but .* between 0 and 1"):
        step(x, y)


def test_an_operand_that_only_rounding_has_spoiled_is_a_skip_and_a_repair():
    weight = nn.Parameter(torch.tensor([[0.6, 0.4]] * 16).cuda())

    def train(shares):
        weight.grad = None
        chance = 1 + 100 * (weight @ shares - 0.9999)
        F.binary_cross_entropy(chance, torch.ones_like(chance)).backward()
        return weight.grad

    step = eager(train, dtype=BF16, audit=1000)
    close = torch.tensor([[1.0042], [0.9930]]).cuda()  # the product is 0.99972, and 1 in bf16
    step(close)
    assert step.skipped
    with pytest.warns(RuntimeWarning, match="raises an error that it does not raise in float32"):
        assert_same(step(close), train(close), 0.01)
