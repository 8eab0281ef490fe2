"""An `except` in the step is taken when plain PyTorch takes it, and never for a stand-in."""

import contextlib
import datetime
import decimal
import inspect
import os
import re
import sys

import pytest
import torch
from support import both_ways, eager

from amppass.capture.base import Owner
from amppass.capture.rules import caught_errors


def by_pattern(text):
    try:
        return len(re.match(r"\d+", text)[0])
    except TypeError:
        return -1


def by_date(text):
    with contextlib.suppress(Exception):
        return datetime.date.fromisoformat(text).day
    return -1


def with_a_bare_except(text):
    try:
        return int(text[-2:])
    except:  # noqa: E722
        return -1


def raising_another_error(text):
    try:
        return int("".join([text])[-2:])
    except TypeError as error:
        raise ValueError("no number") from error


ERRORS = TypeError, ValueError


def naming_the_errors_elsewhere(text):
    try:
        return datetime.date.fromisoformat(text).day
    except ERRORS as error:
        error.__traceback__ = None
        return -1


class Quiet:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        return True


def in_a_block_that_swallows_errors(text):
    with Quiet():
        return datetime.date.fromisoformat(text).day
    return -1


READERS = [by_pattern, by_date, with_a_bare_except, raising_another_error]
READERS += [naming_the_errors_elsewhere, in_a_block_that_swallows_errors]


@pytest.mark.parametrize("read", READERS)
def test_a_string_that_changes_is_read_inside_a_try(read):
    def scenario(wrap):
        step = wrap(lambda x, text: x * read(text))
        return [step(torch.ones(2), f"2020-01-{day}") for day in (11, 12, 13, 14)]

    both_ways(scenario)


def test_a_library_catches_the_error(monkeypatch):
    owner = caught_errors.owner
    as_library = {Owner.USER: Owner.PACKAGE}
    monkeypatch.setattr(caught_errors, "owner", lambda x: as_library.get(owner(x), owner(x)))
    test_a_string_that_changes_is_read_inside_a_try(naming_the_errors_elsewhere)


def test_a_number_that_changes_is_read_inside_a_try():
    def digits(number):
        try:
            return len(decimal.Decimal(number).as_tuple().digits)
        except TypeError:
            return -1

    def scenario(wrap):
        step = wrap(lambda x, number: x * digits(number))
        return [step(torch.ones(2), number) for number in (1, 20, 300, 4000)]

    both_ways(scenario)


@pytest.mark.parametrize("first_with_the_error", [0, 2])
def test_an_error_of_the_steps_own_leaves_it_its_stand_ins(first_with_the_error):
    @eager
    def step(x, unread, lengths):
        try:
            return x * len(lengths)
        except TypeError:
            return -x

    for call in range(8):
        lengths = None if call >= first_with_the_error else [1, 2]
        assert step(torch.ones(()), f"file{call}", lengths) == (2 if lengths else -1)
    assert step.trace_count == 2 + bool(first_with_the_error)


def test_the_same_error_is_first_the_steps_own_and_then_a_stand_ins():
    def scenario(wrap):
        step = wrap(lambda x, factor, text: x * factor * by_date(text))
        texts = None, None, "2020-01-11", "2020-01-12", "2020-01-13"
        return [step(torch.ones(2), call + 0.5, text) for call, text in enumerate(texts)]

    both_ways(scenario)


@pytest.mark.parametrize("fails", [len, list, os.fspath, lambda _: inspect.signature(object())])
def test_a_number_that_fails_like_its_stand_in_takes_no_trace_for_each_value(fails):
    def scaled(x, number):
        try:
            return x * fails(number)
        except TypeError:
            return x * number

    def scenario(wrap):
        step = wrap(scaled)
        return [step(torch.ones(2), call + 0.5) for call in range(5)]

    assert both_ways(scenario).trace_count == 2


def test_a_value_of_the_graph_has_no_length_either():
    def scaled(x):
        try:
            return x * len(x.sum().item())
        except TypeError:
            return -x

    both_ways(lambda wrap: wrap(scaled)(torch.ones(2)))


def test_a_debugger_keeps_its_trace_function():
    def tracer(*_):
        pass

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        eager(lambda x: x * by_pattern("12"))(torch.ones(2))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
