"""An `except` in the step is taken when plain PyTorch takes it, and never for a stand-in."""

import contextlib
import datetime
import decimal
import re
import sys

import pytest
import torch
from support import both_ways, eager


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


@pytest.mark.parametrize("read", [by_pattern, by_date, with_a_bare_except, raising_another_error])
def test_a_string_that_changes_is_read_inside_a_try(read):
    def scenario(wrap):
        step = wrap(lambda x, text: x * read(text))
        return [step(torch.ones(2), f"2020-01-{day}") for day in (11, 12, 13, 14)]

    both_ways(scenario)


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
