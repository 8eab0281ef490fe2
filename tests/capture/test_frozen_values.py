"""However the step reaches a number, it sees each change."""

import argparse
import array
import builtins
import collections
import contextlib
import contextvars
import copy
import decimal
import enum
import functools
import gc
import importlib
import inspect
import logging
import mmap
import operator
import os
import pickle
import random
import sqlite3
import sys
import threading
import types
import weakref
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from support import both_ways, eager
from torch import nn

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


def with_field(instance, name, held):
    setattr(instance, name, held)
    return instance


def in_module(held):
    module = types.ModuleType("lazy")
    module.__getattr__ = lambda name: held if name == "lazy" else getattr(object(), name)
    return module


def in_globals(held):
    return types.FunctionType(in_globals.__code__, {"HELD": held})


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
    "module's __getattr__": (in_module, lambda x: x.lazy),
    "function's globals": (in_globals, lambda x: x.__globals__["HELD"]),
    "annotation": (
        lambda v: with_field(lambda: 0, "__annotations__", {"a": v}),
        lambda x: x.__annotations__["a"],
    ),
    "field of an error": (StopIteration, lambda x: x.value),
    "sort key": (functools.cmp_to_key(operator.sub), lambda x: x.obj),
    "generic alias": (lambda v: list[v,], lambda x: x.__args__[0]),
    "super": (lambda v: super(Box, Box(v)), lambda x: x.__self__.held),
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
    for read in (lambda: error.args[0], lambda: float(str(error))):
        assert_follows(read, lambda value: setattr(error, "args", (value,)))


ONE_VARIABLE = [
    lambda: os.getenv("GAIN"),
    lambda: os.path.expandvars("$GAIN"),
    lambda: os.environ["GAIN"],
    lambda: os.environ.get("NO_GAIN", os.environ.get("GAIN")),
]


@pytest.mark.parametrize(
    "read",
    [
        *ONE_VARIABLE,
        lambda: os.environ.copy()["GAIN"],
        lambda: os.environb[b"GAIN"],
        lambda: next(value for name, value in os.environ.items() if name == "GAIN"),
    ],
)
def test_the_environment(read, monkeypatch):
    assert_follows(lambda: float(read()), lambda value: monkeypatch.setenv("GAIN", str(value)))


@pytest.mark.parametrize("read", ONE_VARIABLE)
def test_a_variable_that_the_step_does_not_read_costs_no_trace(read, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    step = eager(lambda x: x * float(read()))
    step(torch.ones(()))
    monkeypatch.setenv("SET_BY_A_COMPILER", "1")
    assert step(torch.ones(())) == 2 and step.trace_count == 1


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


@pytest.mark.parametrize(
    "read",
    [
        lambda boxes, i: operator.attrgetter(f"gain{i}")(boxes[0]),
        lambda boxes, i: object.__getattribute__(boxes[0], f"gain{i}"),
        lambda boxes, i: boxes[0].__dict__[f"gain{i}"],
        lambda boxes, i: sum(sum(box.__dict__.values()) for box in boxes),
        lambda boxes, i: inspect.getmembers(boxes[0])[-2][1],
    ],
)
def test_an_attribute_whose_name_is_built_or_never_spelled(read):
    boxes = [Box(0.0)]
    assert_follows(lambda: read(boxes, 1), functools.partial(setattr, boxes[0], "gain1"))


def test_a_global_whose_name_is_built(monkeypatch):
    assert_follows(
        lambda: globals()["gain".upper()], functools.partial(monkeypatch.setitem, globals(), "GAIN")
    )


def test_one_method_that_opens_several_objects():
    class Settings:
        def first(self):
            return next(iter(self.__dict__.values()))[0]

    one, other = Settings(), Settings()
    one.a, other.b = [0.0], [1.0]
    assert_follows(lambda: one.first() + other.first(), functools.partial(other.b.__setitem__, 0))


@pytest.mark.parametrize("holder", [lambda: 0, type("Kind", (), {})])
def test_the_name_and_the_doc_of_a_function_or_a_class(holder):
    assert_follows(lambda: float(holder.__doc__), lambda v: setattr(holder, "__doc__", str(v)))
    assert_follows(lambda: float(holder.__name__), lambda v: setattr(holder, "__name__", str(v)))


def test_the_decimal_context():
    with decimal.localcontext() as context:
        assert_follows(
            lambda: decimal.getcontext().prec, lambda v: setattr(context, "prec", int(v))
        )


def test_a_bound_method_of_an_array():
    numbers, raw = np.zeros(1), array.array("d", [0])
    total, listed = numbers.sum, raw.tolist
    assert_follows(lambda: float(total()), numbers.fill)
    assert_follows(lambda: listed()[0], functools.partial(raw.__setitem__, 0))


def test_a_part_of_torch_that_is_replaced_between_calls(monkeypatch):
    layer, one, box = nn.Softsign(), torch.ones(()), Box(1.0)
    patch = functools.partial(monkeypatch.setattr, raising=False)

    def replace_later(holder, name, value):
        if value > 2:
            patch(holder, name, lambda *args: args[-1] * value)

    for read, slot in (
        (lambda: torch.nn.functional.softsign(one), (F, "softsign")),
        (lambda: layer(one), (nn.Softsign, "forward")),
    ):
        step = eager(lambda x, read=read: x * read())
        for value, expected in ((2.0, 0.5), (3.0, 3.0), (4.0, 4.0)):
            replace_later(*slot, value)
            assert step(one) == expected
        monkeypatch.undo()
    assert_follows(lambda: layer.gain, functools.partial(patch, nn.Softsign, "gain"))
    # Only torch's own code names this one.
    patch(F, "softsign", lambda x: x * box.held)
    assert_follows(lambda: layer(one), functools.partial(setattr, box, "held"))


def test_a_data_frame_costs_no_trace_for_a_new_value():
    table = pd.DataFrame({"gain": [1.0]})
    step = eager(lambda x: x * table["gain"].iloc[0])
    for value in range(2, 12):
        table.loc[0, "gain"] = value
        assert step(torch.ones(())) == value
    assert step.trace_count <= 2


def test_a_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "gains")) as database:

        def read():
            with contextlib.closing(sqlite3.connect(tmp_path / "gains")) as other:
                return other.execute("pragma user_version").fetchone()[0]

        assert_follows(read, lambda value: database.execute(f"pragma user_version = {value:.0f}"))


def test_an_interpolated_value_of_a_hydra_config():
    config = OmegaConf.create({"base": 1.0, "loss": {"gain": "${base}"}})
    assert_follows(lambda: config.loss.gain, functools.partial(setattr, config, "base"))


@pytest.mark.parametrize("other", [torch.cos, lambda x: x.cos()])
def test_a_part_of_torch_that_the_step_replaces_for_a_while_costs_no_trace(other):
    name = "softsign"

    def forward(x):
        return F.softsign(x)

    @eager
    def step(x):
        original = vars(F)[name]
        vars(F)[name] = other
        result = forward(x)
        vars(F)[name] = original
        return result

    assert [step(torch.zeros(())) for _ in range(3)] == [1, 1, 1]
    assert step.trace_count == 1


def test_a_file_that_numpy_opens_in_c(tmp_path):
    path = tmp_path / "value.bin"
    np.ones(1).tofile(path)
    assert_follows(lambda: float(np.fromfile(path)[0]), lambda value: np.array(value).tofile(path))


@pytest.mark.parametrize("kind", [types.SimpleNamespace, argparse.Namespace])
@pytest.mark.parametrize(
    "read",
    [
        lambda held: f"{[held]}",
        lambda held: list(vars(copy.copy(held)).values()),
        lambda held: list(vars(copy.deepcopy([held])[0]).values()),
        lambda held: list(vars(pickle.loads(pickle.dumps(held))).values()),
    ],
)
def test_an_attribute_that_no_code_names(kind, read):
    held = kind(unnamed=1.0)
    step = eager(lambda: read(held))
    for value in (2.0, 3.0, 4.0):
        held.unnamed = value
        assert step() == read(held)


def test_the_text_of_a_module_follows_its_attributes():
    def scenario(wrap):
        layer, seen = torch.nn.Conv1d(2, 2, 1), []
        step = wrap(lambda: repr(layer))
        for layer.in_channels in (1, 2, 3):
            seen.append(step())
        return seen

    both_ways(scenario)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_trains_and_follows_the_mode_of_each_of_its_parts():
    def scenario(wrap):
        layers = torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        model, seen = torch.jit.script(torch.nn.Sequential(*layers)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            (loss := model(x).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        for drops in (True, False, True):
            getattr(model, "1").train(drops)
            seen.append(step(torch.ones(8, 4)))
        return seen, [p.detach() for p in model.parameters()]

    both_ways(scenario)


def test_two_namespaces_that_are_compared():
    now, before = types.SimpleNamespace(unnamed=1.0), types.SimpleNamespace(unnamed=1.0)
    step = eager(lambda: now == before)
    for value in (1.0, 2.0, 1.0, 3.0):
        now.unnamed = value
        assert step() == (now == before)


def test_a_collection_happens_in_every_call():
    @eager
    def step():
        gc.collect()

    step()
    before = gc.get_stats()[2]["collections"]
    step(), step()
    assert gc.get_stats()[2]["collections"] >= before + 2


def test_state_behind_a_function_in_c():
    before = gc.get_threshold()
    try:
        assert_follows(
            lambda: float(gc.get_threshold()[2]),
            lambda value: gc.set_threshold(*before[:2], int(value)),
        )
    finally:
        gc.set_threshold(*before)


@pytest.mark.parametrize("wrap", [lambda table: table, Box])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda holder, name: operator.attrgetter(name)(holder),
        lambda holder, name: holder.__getattribute__(name),
        lambda _, name: globals()[name],
    ],
)
def test_a_container_whose_name_is_built(wrap, look_up, monkeypatch):
    table, holder, number = {"gain": 1.0}, Box(None), 7
    holder.table7 = wrap(table)
    monkeypatch.setitem(globals(), "table7", holder.table7)

    def read():
        found = look_up(holder, f"table{number}")
        return getattr(found, "held", found)["gain"]

    assert_follows(read, lambda value: table.update(gain=value))
