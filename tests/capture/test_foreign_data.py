"""Data from NumPy, files and Python's containers, in the forms that training scripts use."""

import collections
import csv
import io
import random
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import batch, both_ways, eager, sgd, textbook, weights

Float = torch.FloatTensor


def trained(loss_of, before_call=lambda world: None, world=dict):
    def scenario(wrap):
        random.seed(1), np.random.seed(2)
        (model, opt), held = sgd(), types.SimpleNamespace(**world())
        step = wrap(textbook(model, opt, lambda x, y: loss_of(model(x), y, held)))
        losses = [before_call(held) or step(*batch()) for _ in range(12)]
        return losses, weights(model), random.random(), np.random.rand()

    return scenario


CONSTRUCTED = {
    "drawn": lambda out, y, world: (out * torch.FloatTensor(np.random.randn(16, 4))).sum(),
    "untyped": lambda out, y, world: (out * torch.Tensor(np.random.randn(4))).sum(),
    "alias": lambda out, y, world: (out * Float(np.random.randn(4))).type(Float).sum(),
    "labels": lambda out, y, world: F.cross_entropy(out, torch.LongTensor(world.array.argmax(1))),
    "array": lambda out, y, world: F.mse_loss(out, torch.FloatTensor(world.array)),
    "numbers": lambda out, y, world: (
        out.sum() * torch.FloatTensor([random.random(), y[0, 0]]).sum()
    ),
    "shape": lambda out, y, world: (out * torch.FloatTensor(y.size()).fill_(2)).sum(),
}


@pytest.mark.parametrize("name", CONSTRUCTED)
def test_a_legacy_constructor_takes_data_that_changes(name):
    def refill(world):
        world.array = np.random.rand(16, 4)

    assert both_ways(trained(CONSTRUCTED[name], refill)).trace_count == 1
    assert globals()["torch"].__name__ == "torch" and Float is torch.FloatTensor


def test_a_tensor_type_that_is_not_called_is_the_real_one():
    step = eager(lambda x: x.as_subclass(torch.Tensor) * (torch.Tensor in type(x).__mro__))
    assert step(torch.ones(())) == 1


def test_a_step_can_name_a_class_that_is_written_in_c():
    def loss_of(out, y, world):
        assert isinstance(world.generator, np.random.Generator)
        return out.sum() * world.generator.random()

    scenario = trained(loss_of, world=lambda: {"generator": np.random.default_rng(0)})
    assert both_ways(scenario).trace_count == 1


@pytest.mark.parametrize("most", [None, 40])
def test_a_replay_buffer_that_grows_or_is_full(most):
    def remember(world):
        while len(world.memory) < 40:
            world.memory.append((np.random.rand(4), random.randrange(4)))
        world.memory.append((np.random.rand(4), random.randrange(4)))

    def loss_of(out, y, world):
        states, actions = zip(*random.sample(world.memory, 16), strict=True)
        return F.cross_entropy(out * torch.FloatTensor(np.array(states)), torch.LongTensor(actions))

    scenario = trained(loss_of, remember, lambda: {"memory": collections.deque(maxlen=most)})
    assert both_ways(scenario).trace_count == 2


def test_a_drawn_size_goes_into_an_op_that_is_written_in_cpp():
    def loss_of(out, y, world):
        return F.interpolate(out[None], size=random.randrange(9, 30)).square().mean()

    assert both_ways(trained(loss_of)).trace_count == 1


def test_values_of_the_graph_are_sorted_in_python():
    def loss_of(out, y, world):
        return out.sum() * sorted(out[:, 0].tolist(), reverse=True)[3]

    assert both_ways(trained(loss_of)).trace_count == 1


@pytest.mark.parametrize("is_stdout", [False, True])
def test_code_in_c_writes_to_a_file_on_every_call(is_stdout, capsys):
    file = io.StringIO()
    step = eager(lambda x: csv.writer(sys.stdout if is_stdout else file).writerow([x.item(), "a"]))
    for value in range(3):
        step(torch.tensor(value))
    written = capsys.readouterr().out if is_stdout else file.getvalue()
    assert written.split() == ["0,a", "1,a", "2,a"]


def test_a_mock_records_each_call():
    logger = mock.Mock()
    step = eager(lambda x: logger(x.item()))
    for value in range(3):
        step(torch.tensor(value))
    assert [call.args for call in logger.call_args_list] == [(0,), (1,), (2,)]
