"""`fallback=True` covers every failure that comes before the first write."""

import pytest
import torch
import torch.nn.functional as F
from support import FP32, assert_same, batch, eager, mlp, sgd, state_of, textbook
from torch import nn

import amppass
from amppass import _torch, pipeline


def broken(*_):
    raise KeyError("a bug")


def trained(wrap):
    torch.manual_seed(0)
    model, optimizer = sgd(nn.Sequential(nn.Dropout(), mlp()))
    step = wrap(textbook(model, optimizer))
    return [step(*batch()) for _ in range(3)], state_of(model)


def fails_after_its_draws(graph, *_):
    return lambda inputs: broken(torch.rand(3))


@pytest.mark.parametrize(
    ("module", "name", "stand_in"),
    [
        (pipeline, "clean_up", broken),
        (_torch, "inductor_compile", broken),
        (_torch, "inductor_compile", fails_after_its_draws),
        (_torch, "has_cpp_compiler", lambda _: False),
    ],
)
def test_a_failure_before_the_first_write(module, name, stand_in, monkeypatch):
    monkeypatch.setattr(module, name, stand_in)
    with pytest.warns(RuntimeWarning, match=r"plain PyTorch.*(a bug|C\+\+)") as caught:
        got = trained(amppass.compile(dtype=FP32, fallback=True))
    assert len(caught) == 1
    assert_same(got, trained(lambda step: step))


def test_a_failure_after_a_write_does_not_update_twice(monkeypatch):
    model, optimizer = sgd()

    def writes_and_fails(inputs):
        model[0].bias.data += 1
        broken()

    monkeypatch.setattr(_torch, "inductor_compile", lambda *_: writes_and_fails)
    before = state_of(model[2])
    with pytest.raises(KeyError, match="a bug"):
        amppass.compile(textbook(model, optimizer), dtype=FP32, fallback=True)(*batch())
    assert_same(state_of(model[2]), before)


@pytest.mark.filterwarnings("error")
def test_a_bad_label_is_no_reason_to_fall_back():
    model, optimizer = sgd()
    step = eager(
        textbook(model, optimizer, lambda x, y: F.cross_entropy(model(x), y)), fallback=True
    )
    with pytest.raises(IndexError, match="got 9"):
        step(torch.randn(2, 8), torch.tensor([1, 9]))
    step(torch.randn(2, 8), torch.tensor([1, 2]))
    assert step.status.applied
