"""The captures that look for a value that no guard covers."""

import gc
import types

import pytest
import torch
from support import batch, eager, sgd, textbook
from torch import nn

from amppass.runtime import recheck, variants


@pytest.fixture
def no_timed_rechecks():
    """These tests keep the real share of time."""


@pytest.mark.parametrize(
    "use", [lambda x, n: x * n, lambda x, n: x * torch.tensor([n])[0], lambda x, n: n]
)
def test_a_later_capture_finds_a_value_that_no_guard_covers(use):
    held = torch.zeros(())
    step = eager(lambda x: use(x, held._version))
    for _ in range(20):
        step(torch.ones(()))
    assert step.trace_count == 1
    held.add_(1).add_(1)
    with pytest.warns(RuntimeWarning, match="cannot see it.*test_recheck.py") as caught:
        results = [step(torch.ones(())) for _ in range(100)]
    assert (len(caught), results[-1], step.trace_count) == (1, 2, 2)


def test_a_later_capture_finds_such_a_value_in_an_assignment():
    held, log = torch.zeros(()), types.SimpleNamespace()

    @eager
    def step():
        log.seen = held._version

    step()
    held.add_(1)
    with pytest.warns(RuntimeWarning, match="cannot see it"):
        for _ in range(12):
            step()
    assert log.seen == 1


@pytest.mark.filterwarnings("error")
def test_an_attribute_that_the_first_call_creates_is_no_change():
    log = types.SimpleNamespace()

    @eager
    def step(x):
        log.has_started = True
        return x + 1

    for _ in range(12):
        step(torch.ones(()))
    assert log.has_started and step.trace_count == 1


@pytest.mark.parametrize(
    ("capture_seconds", "checked_uses"),
    [
        (0.1, [10, 100, 200, 400, 800, 1600, 3200]),
        # 0.5% of 800 s pays for a third check of 1.1 s, and 0.5% of 400 s does not.
        (1.1, [10, 100, 800, 1600, 3200]),
        (100.0, [10, 100]),
    ],
)
def test_the_checks_keep_to_their_share_of_time(capture_seconds, checked_uses, monkeypatch):
    now, uses, checked = 0.0, 0, []

    def taking_time(*args, capture=recheck.capture):
        nonlocal now
        now += capture_seconds
        checked.append(uses)
        return capture(*args)

    for module in (recheck, variants):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(module, "capture", taking_time)
    step = eager(lambda x: x + 1)
    for uses in range(4000):  # noqa: B007
        step(torch.ones(()))
        now += 1
    assert checked == [0, *checked_uses]


def test_a_check_keeps_no_tensor_and_no_graph(monkeypatch):
    monkeypatch.setattr(recheck, "FIRST_CHECKS", (3, 10, 11, 12))
    step = eager(textbook(*sgd(nn.Linear(8, 4))))

    def alive_after(calls):
        for call in range(calls):
            step(*batch(size=2 + call))
        gc.collect()
        return sum(issubclass(type(x), (torch.Tensor, torch.fx.Graph)) for x in gc.get_objects())

    assert alive_after(8) == alive_after(8)
