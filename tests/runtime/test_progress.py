"""A long wait says what it is for, and the report says where the time has gone."""

import gc
import logging
import time

import pytest
import torch
from support import BF16, batch, eager, sgd, textbook

import amppass
from amppass import progress


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 0.0)


def test_each_stage_of_a_slow_call_is_named_once(impatient, caplog):
    step = eager(textbook(*sgd()), dtype=BF16)
    step(*batch())
    said = [message.split(" (")[0].removesuffix(" ...") for message in caplog.messages]
    assert said[:3] == [
        "amppass: tracing train_step",
        "amppass: rewriting train_step",
        "amppass: auditing train_step against float32",
    ]
    assert len(said) == 4 and said[3].startswith("amppass: this call of train_step took")
    caplog.clear()
    step(*batch())
    assert not caplog.messages
    step(*batch(5))
    assert "tracing train_step again, because x was torch.float32[16, 8]" in caplog.text


def test_a_quick_call_says_nothing(caplog, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 1e6)
    eager(textbook(*sgd()), dtype=BF16)(*batch())
    assert not caplog.messages


def test_a_handler_of_the_users_is_no_part_of_the_step(impatient):
    class Counting(logging.Handler):
        count = 0

        def emit(self, record):
            self.count += 1
            self.last = record.getMessage()

    handler, logger = Counting(), logging.getLogger("amppass")
    handler.last = ""
    step = eager(lambda x: x + (handler.level == 0))
    logger.addHandler(handler)
    try:
        step(torch.ones(2))
        count = handler.count
        handler.last = "reset"
        assert step(torch.ones(2)).tolist() == [2, 2]
    finally:
        logger.removeHandler(handler)
    assert handler.count == count >= 2 and handler.last == "reset"


def test_the_report_has_the_seconds_of_each_stage():
    step, start = amppass.compile(textbook(*sgd()), dtype=BF16), time.monotonic()
    step(*batch())
    waited, seconds = time.monotonic() - start, step.explain().start_up_seconds
    assert list(seconds) == ["tracing", "rewriting", "auditing", "compiling"]
    assert min(seconds.values()) > 0 and sum(seconds.values()) <= waited
    step(*batch())
    assert step.explain().start_up_seconds == seconds and gc.isenabled()
    assert f"{seconds['compiling']:.1f}" in str(step.explain()).partition("Start-up")[2]
