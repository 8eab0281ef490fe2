"""Branches on tensor data, exceptions, and steps that keep changing."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    batch,
    both_ways,
    eager,
    mlp,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn

import amppass
from amppass.runtime import variants


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"step {step}: {loss:.1f}")
        self.loss = loss


def test_an_exception_arrives_with_the_state_that_pytorch_would_leave():
    def scenario(wrap):
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), mlp()))
        update, log = textbook(model, opt), []

        @wrap
        def step(i, x, y):
            loss = update(x, y)
            log.append(i)
            if loss > 50:
                raise Diverged(i, loss.item())
            if loss < 0.1:
                return None
            log.append("kept")
            return model(x)[:, : 4 if i < 9 else 3] @ torch.ones(4)

        seen = []
        for i, gain in enumerate([1, 10, 1, 0, 10, 1, 10, 0, 1, 1]):
            x, y = batch()
            try:
                result = step(i, x, y * gain if gain else model(x).detach())
                seen.append(result if result is None else result.detach())
            except (Diverged, RuntimeError) as error:
                seen.append((type(error), str(error), vars(error)))
        return seen, log, state_of(model)

    assert both_ways(scenario).trace_count <= 6


def test_a_wrong_guess_commits_nothing_and_draws_nothing():
    def scenario(wrap):
        total, calls = torch.zeros(()), []

        @wrap
        def step():
            draw = torch.rand(())
            calls.append(1)
            total.add_(1 if draw > 0.5 else torch.rand(()))

        for _ in range(12):
            step()
        return total, calls, torch.rand(1)

    assert both_ways(scenario, tolerance=0).trace_count <= 4


def test_a_branch_that_protects_an_op_from_bad_data():
    def scenario(wrap):
        step = wrap(lambda x, y: F.cross_entropy(x, y) if y.max() < 4 else x.sum())
        return [step(torch.randn(2, 4), torch.tensor([0, label])) for label in (1, 9, 2, 9)]

    both_ways(scenario)


def test_a_step_that_keeps_retracing_warns_and_then_raises(monkeypatch):
    monkeypatch.setattr(variants, "TRACE_LIMIT", 12)
    step = eager(lambda x, name: x * len(name))
    with (
        pytest.warns(RuntimeWarning, match=r"keeps being traced again.*because name was 'aaa"),
        pytest.raises(amppass.AmpError, match=r"traced again 12 times.*because name was"),
    ):
        for length in range(20):
            step(torch.ones(()), "a" * length)
    assert step(torch.ones(()), "a" * 12) == 12


def test_with_fallback_a_step_that_keeps_retracing_goes_on_as_plain_pytorch(monkeypatch):
    monkeypatch.setattr(variants, "TRACE_LIMIT", 5)

    def scenario(wrap):
        model, opt = sgd()

        def with_many_paths(x, y):
            for _ in range(8):
                x = x.sin() if torch.rand(()) < 0.5 else x
            return F.mse_loss(model(x), y)

        step = wrap(textbook(model, opt, with_many_paths))
        return [step(*batch()) for _ in range(12)], weights(model)

    with pytest.warns(RuntimeWarning, match="(?s)runs as plain PyTorch.*many branches"):
        both_ways(scenario, fallback=True)


@pytest.mark.parametrize("read", [lambda index: index, torch.Tensor.item])
@pytest.mark.parametrize("find", [dict.__getitem__, dict.get])
def test_a_key_that_is_formatted_from_a_tensor_chooses_a_trace(read, find):
    gains = {"expert_0": 2.0, "expert_1": 3.0}
    step = eager(lambda x: x * (find(gains, f"expert_{read(x.argmax())}") or 0))
    assert [step(x).sum().item() for x in torch.eye(2).repeat(2, 1)] == [2, 3, 2, 3]


def test_an_int_of_the_graph_behind_a_name_is_printed_without_a_retrace(capsys):
    step = eager(lambda x: print(f"expert_{x.argmax()}"))
    for x in torch.eye(3):
        step(x)
    assert capsys.readouterr().out.split() == ["expert_0", "expert_1", "expert_2"]
    assert step.trace_count == 1
