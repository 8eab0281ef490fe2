"""A value that changes and leaves the graph as it is costs no trace. One that is read does."""

import collections
import copy
import dataclasses
import datetime
import operator
import pathlib
import random
import types

import numpy as np
import pytest
import torch
from support import both_ways, eager
from torch import nn

X = torch.ones(3)


@dataclasses.dataclass
class Tracker:
    count: int = 0
    is_last: bool = False

    def add(self):
        self.count += 1


class Aliasing:
    def __init__(self):
        self.count, self.is_last = 0, False

    def __getattribute__(self, name):
        return super().__getattribute__("is_last" if name == "is_final" else name)


def test_an_attribute_that_is_read_only_on_another_object():
    def scenario(wrap):
        batches, epochs = Tracker(), Tracker()
        both = types.SimpleNamespace(batches=batches, epochs=epochs)

        @wrap
        def step():
            both.batches.add()
            return X * (2 if both.batches.is_last else 1) if both.batches.count else both.epochs

        seen = []
        for call in range(9):
            epochs.count, epochs.is_last = call // 3, call % 3 == 2
            seen.append(step())
        return seen, batches.count, epochs.count

    assert both_ways(scenario).trace_count == 2


READS = {
    "attribute": lambda x: x.is_last,
    "getattr": lambda x: getattr(x, "is_" + "last"[:9]),
    "attrgetter": operator.attrgetter("is_last"),
    "vars": lambda x: vars(x)["is_last"],
    "dict": lambda x: x.__dict__["is_last"],
    "around the hook": lambda x: object.__getattribute__(x, "is_last"),
    "copy": lambda x: copy.copy(x).is_last,
    "deepcopy": lambda x: copy.deepcopy(x).is_last,
    "asdict": lambda x: dataclasses.asdict(x)["is_last"],
    "eq": lambda x: x != Tracker(),
    "format": lambda x: "{0.is_last}".format(x) == "True",  # noqa: UP030, UP032
}


@pytest.mark.parametrize("read", READS)
def test_however_it_is_read(read):
    tracker, function = Tracker(), READS[read]
    step = eager(lambda: X * (2 if function(tracker) else 1))
    for is_last in (False, True, False):
        tracker.is_last = is_last
        assert step()[0] == 1 + is_last


def test_under_another_name_or_through_the_dict_itself():
    def names_it(x):
        return x.is_last if x is None else 0

    aliasing, tracker = Aliasing(), Tracker()
    table = vars(tracker)
    step = eager(
        lambda: X * (names_it(tracker) + aliasing.is_final + 2 * table["is_last"] + tracker.count)
    )
    for aliasing.is_last, tracker.is_last in ((False, False), (True, False), (True, True)):
        assert step()[0] == aliasing.is_last + 2 * tracker.is_last
    assert "__getattribute__" not in vars(Tracker) and "__setattr__" not in vars(Aliasing)


def test_an_assignment_of_what_is_there_already_is_made_later_too():
    tracker = Tracker()

    @eager
    def step():
        tracker.is_last = False
        return X + 1

    step()
    tracker.is_last = True
    step()
    assert tracker.is_last is False


def test_a_result_that_is_kept_in_a_module_and_reset_between_epochs():
    class Metric(nn.Module):
        def __init__(self):
            super().__init__()
            self.latest = None

        def forward(self, x):
            self.latest = x.sum()
            return self.latest

    def scenario(wrap):
        metric, seen = Metric(), []
        step = wrap(lambda x: metric(x) * 2)
        for call in range(9):
            seen += [step(X * call), metric.latest]
            metric.latest = None if call % 3 == 2 else metric.latest
        return seen

    assert both_ways(scenario).trace_count == 2


@pytest.mark.parametrize("reads", [False, True])
def test_logs_that_are_emptied_now_and_then(reads):
    def scenario(wrap):
        logs, seen = collections.defaultdict(list), []

        @wrap
        def step(x):
            logs["loss"].append(x.sum().item())
            logs["sizes"].extend(x.shape)
            logs["latest"] = [x.max().item()]
            return len(logs["loss"]) if reads else 0

        for call in range(8):
            seen += [step(X * call), copy.deepcopy(dict(logs))]
            if call % 3 == 2:
                logs.clear()
        return seen

    assert both_ways(scenario).trace_count == 1 or reads


def cutmix(x):
    cx, cy, half = np.random.randint(6), np.random.randint(6), int(6 * np.random.beta(1, 1)) // 2
    left, right, top, bottom = (np.clip(c + d, 0, 6) for c in (cx, cy) for d in (-half, half))
    x[:, :, top:bottom, left:right] = x[torch.randperm(len(x)), :, top:bottom, left:right]
    return x


def cutout(x):
    x[..., random.randint(-7, 7) : random.randint(-7, 7), :] = 0
    return x


def by_torchs_draws(x):
    side = int(torch.randint(7, ()))
    x[..., :side, side:] = x.roll(1, 0)[..., :side, side:]
    return x


def one_colour_for_each_channel(x):
    x[0, :, random.randint(0, 6) :] = x.mean((0, 2, 3))[:, None, None]
    return x


def moving_a_strip(x):
    a, b = random.randint(2, 3), random.randint(2, 3)
    x[..., a : a + 2] = x.flip(0)[..., b : b + 2]
    return x


def into_a_list(x):
    rows, a = [x, x], random.randint(2, 3)
    rows[0:2] = x[0:a]
    return torch.cat([each.flatten() for each in rows])


@pytest.mark.parametrize(
    ("augment", "is_box"),
    [
        *((each, True) for each in (cutmix, cutout, by_torchs_draws, one_colour_for_each_channel)),
        *((each, False) for each in (moving_a_strip, into_a_list)),
    ],
)
def test_a_box_whose_corners_are_drawn(augment, is_box):
    def scenario(wrap):
        random.seed(0), np.random.seed(0)
        weight = nn.Parameter(torch.randn(4, 2, 6, 6))

        @wrap
        def step(x):
            mixed = augment(x * weight)
            return mixed.detach(), torch.autograd.grad(mixed.square().sum(), weight)[0]

        return [step(torch.randn(4, 2, 6, 6)) for _ in range(9)]

    assert both_ways(scenario).trace_count == 1 or not is_box


def test_of_torchs_own_modules_only_what_is_read_is_guarded():
    def scenario(wrap):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(3, 3), nn.Dropout(1.0), nn.Linear(3, 3)])
        # The slice makes a module, whose code names every table that modules have.
        step = wrap(lambda: nn.Sequential(*layers[:2])(X).detach())
        changes = [
            lambda: None,
            lambda: layers[0].register_state_dict_pre_hook(print),
            lambda: layers[2].register_forward_hook(print),
            layers[0].eval,
            layers[1].eval,
            lambda: layers[0].register_forward_hook(lambda module, args, result: -result),
        ]
        return [(change(), step())[1] for change in changes]

    assert both_ways(scenario).trace_count == 3


DATA_SETS = {
    "a list": lambda batches: (batches, batches),
    "a tuple": lambda batches: (tuple(batches), batches),
    "a dict": lambda batches: (dict(enumerate(batches)), batches),
    "a loader": lambda batches: (loader := torch.utils.data.DataLoader(batches, None), loader),
}


@pytest.mark.parametrize("record", [dict, collections.UserDict])
@pytest.mark.parametrize("kind", DATA_SETS)
def test_a_step_that_knows_the_list_of_its_batches(kind, record):
    def scenario(wrap):
        data, batches = DATA_SETS[kind]([record(x=torch.randn(3)) for _ in range(6)])
        step = wrap(lambda x: x / len(data))
        return [step(**batch) for _ in range(2) for batch in batches]

    assert both_ways(scenario).trace_count == 2


def test_a_step_that_also_reads_and_writes_one_of_its_batches():
    def scenario(wrap):
        batches = [torch.randn(3) for _ in range(6)]
        step = wrap(lambda x: batches[2].add_(1) * x / len(batches))
        return [step(batch) for _ in range(2) for batch in batches], batches

    assert both_ways(scenario).trace_count == 3


def test_a_batch_that_the_step_finds_in_the_loops_variable():
    def scenario(wrap):
        batches = [(torch.randn(3), torch.randn(3)) for _ in range(6)]
        step, results = wrap(lambda: x * y / len(batches)), []
        for x, y in batches * 2:  # noqa: B007
            results.append(step())
        return results

    assert both_ways(scenario).trace_count == 2


FIELDS = {
    "paths": (lambda i: [pathlib.Path(f"{i}.png")], lambda field: int(field[0].stem)),
    "a date": (lambda i: datetime.date(2020, 1, 1 + i), lambda field: field.day),
    "flags": (lambda i: [bool(i >> k & 1) for k in range(3)], lambda field: field[2] is True),
}


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("kind", FIELDS)
def test_a_field_that_a_batch_carries_along(kind, is_read):
    def scenario(wrap):
        make, read = FIELDS[kind]
        step = wrap(lambda batch: (batch["x"] * (is_read and read(batch["field"])), batch["field"]))
        return [step({"x": X, "field": make(i)}) for i in range(7)]

    assert both_ways(scenario).trace_count == 2 or is_read


def test_watching_a_class_hides_no_mixin_of_its_subclass():
    class Halving(nn.Module):
        def __setattr__(self, name, value):
            super().__setattr__(name, value / 2 if name == "last" else value)

        def __getattribute__(self, name):
            return 3 if name == "factor" else super().__getattribute__(name)

    class Layer(nn.Linear, Halving):
        def forward(self, x):
            self.last = x * self.factor
            return self.last

    def scenario(wrap):
        return wrap(nn.Sequential(nn.Linear(3, 3), Layer(3, 3)).requires_grad_(False).forward)(X)

    both_ways(scenario)


def test_torchs_code_that_reads_all_attributes_of_a_module():
    def scenario(wrap):
        layer = nn.Identity()
        step = wrap(lambda: X * ("factor" in dir(layer)))
        before, layer.factor = step(), 2
        return before, step()

    both_ways(scenario)
