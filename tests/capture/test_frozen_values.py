"""However the step reaches a number, it sees each change."""

import builtins
import collections
import contextvars
import enum
import functools
import importlib
import logging
import mmap
import operator
import os
import random
import sys
import threading
import types
import weakref
from xml.etree import ElementTree

import pytest
import torch
from support import eager

GAIN = 1.0


class Box:
    def __init__(self, held):
        self.held = held


def with_attribute(instance, held):
    instance.held = held
    return instance


def in_context(held):
    variable = contextvars.ContextVar("variable")
    variable.set(held)
    return variable


def of_metaclass(held):
    return type("Meta", (type,), {"held": staticmethod(held)})("Class", (), {})


def weakly(make):
    return lambda held: (box := Box(held), make(box))


# Each puts a value into a holder, and gets it out again.
HOLDERS = {
    "attribute": (Box, lambda x: x.held),
    "mapping proxy": (lambda v: types.MappingProxyType({"key": v}), lambda x: x["key"]),
    "chain map": (lambda v: collections.ChainMap({}, {"key": v}), lambda x: x["key"]),
    "view": (lambda v: {"key": v}.values(), lambda x: next(iter(x))),
    "set": (lambda v: {Box(v)}, lambda x: next(iter(x)).held),
    "frozenset": (lambda v: frozenset([Box(v)]), lambda x: next(iter(x)).held),
    "key": (lambda v: {Box(v): 0}, lambda x: next(iter(x)).held),
    "cell": (types.CellType, lambda x: x.cell_contents),
    "exception": (ValueError, lambda x: x.args[0]),
    "context": (in_context, lambda x: x.get()),
    "context's method": (lambda v: in_context(v).get, lambda x: x()),
    "context's default": (lambda v: contextvars.ContextVar("name", default=v), lambda x: x.get()),
    "method wrapper": (lambda v: (v,).__getitem__, lambda x: x(0)),
    "weak proxy": (weakly(weakref.proxy), lambda x: x[1].held),
    "weak reference": (weakly(weakref.ref), lambda x: x[1]().held),
    "thread local": (lambda v: with_attribute(threading.local(), v), lambda x: x.held),
    "enum": (lambda v: with_attribute(enum.Enum("Kind", "A").A, v), lambda x: x.held),
    "str": (lambda v: with_attribute(type("Text", (str,), {})("a"), v), lambda x: x.held),
    "tuple": (lambda v: with_attribute(type("Row", (tuple,), {})(), v), lambda x: x.held),
    "metaclass": (of_metaclass, lambda x: x.held),
    "attrgetter": (lambda v: (operator.attrgetter("held"), Box(v)), lambda x: x[0](x[1])),
    "name": (lambda v: ("held", Box(v)), lambda x: operator.attrgetter(x[0])(x[1])),
    "lru_cache": (lambda v: functools.lru_cache(lambda: Box(v)), lambda x: x().held),
    "closure": (lambda v: lambda: v, lambda x: x.__closure__[0].cell_contents),
    "singledispatch": (lambda v: functools.singledispatch(lambda _: v), lambda x: x(0)),
    "getattr": (lambda v: functools.partial(getattr, Box(v), "held"), lambda x: x()),
}


def assert_follows(read, change):
    step = eager(lambda x: x * read())
    for value in (2.0, 3.0, 4.0, 5.0):
        change(value)
        assert step(torch.ones(())) == read() == value


def assert_follows_through(names):
    holder = table = {"gain": 1.0}
    for name in names:
        holder = HOLDERS[name][0](holder)
    getters = [HOLDERS[name][1] for name in reversed(names)]

    def read():
        return functools.reduce(lambda inner, get: get(inner), getters, holder)["gain"]

    assert_follows(read, lambda value: table.update(gain=value))


@pytest.mark.parametrize("name", HOLDERS)
def test_each_holder(name):
    assert_follows_through([name])


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_holders(seed):
    assert_follows_through(random.Random(seed).choices(list(HOLDERS), k=4))


def test_a_number_that_is_replaced_inside_an_object_written_in_c():
    table, cell, error = {}, types.CellType(), ValueError()
    proxy = types.MappingProxyType(table)
    assert_follows(lambda: proxy["gain"], lambda value: table.update({"gain": value, value: 0}))
    assert_follows(lambda: cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
    assert_follows(lambda: error.args[0], lambda value: setattr(error, "args", (value,)))


@pytest.mark.parametrize("read", [lambda: os.getenv("GAIN"), lambda: os.path.expandvars("$GAIN")])
def test_the_environment_through_the_standard_library(read, monkeypatch):
    assert_follows(lambda: float(read()), lambda value: monkeypatch.setenv("GAIN", str(value)))


@pytest.mark.parametrize(
    "read",
    [
        lambda name="GAIN": globals()[name],
        lambda: sys.modules[__name__].GAIN,
        lambda: __import__("test_frozen_values").GAIN,
        lambda: importlib.import_module("test_frozen_values").GAIN,
    ],
)
def test_a_global_by_its_name(read, monkeypatch):
    assert_follows(read, lambda value: monkeypatch.setitem(globals(), "GAIN", value))


def test_an_object_that_only_a_cache_holds():
    @functools.lru_cache
    def settings(name, *, kind=Box):
        return kind(1.0)

    assert_follows(
        lambda: settings("a", kind=Box).held,
        lambda value: setattr(settings("a", kind=Box), "held", value),
    )


def test_the_settings_of_python_and_torch_themselves(monkeypatch):
    logger, patch = (
        logging.getLogger("frozen"),
        functools.partial(monkeypatch.setattr, raising=False),
    )
    assert_follows(lambda: float(sys.argv[0]), lambda value: patch(sys, "argv", [str(value)]))
    assert_follows(lambda: BUILTIN, functools.partial(patch, builtins, "BUILTIN"))  # noqa: F821
    assert_follows(lambda: torch.gain, functools.partial(patch, torch, "gain"))
    assert_follows(lambda: logger.level, lambda value: logger.setLevel(int(value)))


def test_state_that_only_a_function_of_python_or_torch_returns(monkeypatch):
    logger, thread = logging.getLogger("frozen.getters"), threading.current_thread()
    set_on_thread = functools.partial(monkeypatch.setattr, thread, "gain", raising=False)
    assert_follows(lambda: threading.current_thread().gain, set_on_thread)
    assert_follows(lambda: torch.initial_seed(), torch.manual_seed)
    for read in (lambda: logging.getLogger("frozen.getters").level, logger.getEffectiveLevel):
        assert_follows(read, lambda value: logger.setLevel(int(value)))


def test_a_container_that_is_written_in_c():
    memory, element = mmap.mmap(-1, 1), ElementTree.Element("gain")
    assert_follows(lambda: memory[0], lambda value: memory.__setitem__(0, int(value)))
    assert_follows(lambda: float(element.text), lambda value: setattr(element, "text", str(value)))
