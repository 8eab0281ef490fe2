"""The cause of a retrace names the user's variable, what became of it, and the line."""

import logging
import types

import numpy as np
import pytest
import torch
from support import BF16, FP32, eager, line_marked, matmul_dtypes
from torch import nn

X = torch.ones(4)


def setting(config):
    x = X + 1
    return x.mean() if config.training else x.sum()  # here


def counter(it):
    x = X + 1
    if it % 10 == 0:  # here
        x = x * 2
    return x


def loop_bound(count):
    x = X + 1
    for _ in range(count + 1):  # here
        x = x * 2
    return x


def whole(table):
    x = X + 1
    return x * sorted(table)[-1]  # here


def keys(table):
    x = X + 1
    return x * len(list(table))  # here


def data_branch(x):
    loss = x.sum()
    if loss > 5:  # here
        return loss
    return -loss


def data_integer(x):
    repeats = (x @ x).long().item()
    return [x] * repeats  # here


def resized(x):
    y = X + 1
    return x.sum() + y  # here


def size_branch(x):
    y = X + 1
    return y if x.shape[0] > 7 else x  # here


def text(prompt):
    x = X + 1
    return x * prompt.count("b")  # here


def layer(model):
    x = X + 1
    return model(x)  # here


def shared(a, b):
    y = X + 1
    return a.add_(b), y  # here


def but(size, index, value):
    return [value if n == index else 0.5 for n in range(size)]


space, ones = types.SimpleNamespace, torch.ones
LONG = "a" * 100
CASES = [
    (
        setting,
        [space(training=True), space(training=False)],
        "config.training was True, and is now",
    ),
    (counter, [1, 2, 10], "(it % 10) == 0 was False, and is now True"),
    (loop_bound, [0, 1, 2], "count + 1 was 2, and is now 3"),
    (whole, [but(2000, 17, 0.5), but(2000, 17, 0.7)], "table[17] was 0.5, and is now 0.7"),
    (whole, [but(1000, 17, 0.5), but(1000, 17, 0.7)], "table[17] was 0.5, and is now 0.7"),
    (whole, [[1] * 40, [1] * 41], "len(table) was 40, and is now 41"),
    (whole, [[1, 2], [1, 2, 3]], "table no longer has 2 entries"),
    (whole, [{1, 2}, {1, 3}], "table has gained the item 3"),
    (keys, [{"a": 1, "b": 2}, {"b": 2, "a": 1}], "table has another order, with 'b' where 'a' was"),
    (keys, [{"a": 1, "b": 2}, {"a": 1}], "table has lost the key 'b'"),
    (keys, [{1: 0}, {1.0: 0}], "the key 1 of table is now 1.0"),
    (keys, [np.zeros((2000, 2)), np.eye(2000, 2, 1)], "table[0, 1] was 0.0, and is now 1.0"),
    (data_branch, [X, X * 2], "a condition on loss was False, and is now True"),
    (data_integer, [X, X * 2], "an integer read from repeats was 4, and is now 16"),
    (resized, [ones(2), ones(3)], "x was torch.float32[2] on cpu, and is now torch.float32[3]"),
    (size_branch, [ones(2), ones(3), ones(9)], "x.shape[0] is now 9, but the trace is for x.shape"),
    (resized, [ones(2), ones(3), ones(1)], "x.shape[0] was 2 or more, and is now 1"),
    (text, [LONG + "a" + LONG, LONG + "b" + LONG], "prompt[88:112] was 'aaaaaaaaaaaaaaaaaaaaaaaa'"),
    (layer, [nn.Dropout(0.1), nn.Dropout(0.1).eval()], "model.training was True, and is now False"),
    (layer, [nn.ReLU(), nn.Tanh()], "model was a ReLU, and is now a Tanh"),
]


@pytest.mark.parametrize(("function", "arguments", "cause"), CASES, ids=[c for *_, c in CASES])
def test_the_cause_of_a_retrace(function, arguments, cause, caplog):
    step = eager(function)
    with caplog.at_level(logging.INFO, "amppass"):
        for argument in arguments:
            step(argument)
    assert f"because {cause}" in caplog.messages[-1]
    assert line_marked(function) in caplog.messages[-1]
    assert cause in str(step.explain())


def test_tensors_that_have_come_to_share_memory(caplog):
    step, both = eager(shared), torch.zeros(4)
    with caplog.at_level(logging.INFO, "amppass"):
        step(torch.zeros(2), torch.zeros(2)), step(both[:2], both[2:])
    assert "because a and b now share memory" in caplog.text and line_marked(shared) in caplog.text


def test_a_method_speaks_of_self(caplog):
    class Trainer:
        mode = "sum"

        @eager
        def step(self, x):
            x = x + 1
            return getattr(x, self.mode)()  # here

    trainer = Trainer()
    with caplog.at_level(logging.INFO, "amppass"):
        trainer.step(X)
        trainer.mode = "mean"
        trainer.step(X)
    assert "because self has gained the attribute 'mode'" in caplog.text
    assert line_marked(Trainer.step.__wrapped__) in caplog.text


def test_an_autocast_that_is_also_used_between_calls_is_guarded_by_its_settings_alone():
    layer = nn.Linear(4, 4)
    holder = types.SimpleNamespace(forward=torch.autocast("cpu")(layer.forward))
    step = eager(lambda x: holder.forward(x).sum().backward(), dtype=BF16, audit=False)
    for is_nested in (False, True, False):
        layer.zero_grad()
        step(X[None])
        with torch.autocast("cpu", enabled=is_nested):
            holder.forward(X)
    assert step.trace_count == 1 and set(matmul_dtypes(step.graph)) == {BF16}
    holder.forward = torch.autocast("cpu", enabled=False)(layer.forward)
    layer.zero_grad()
    step(X[None])
    assert set(matmul_dtypes(step.graph)) == {FP32}
