"""Numbers and texts, as people write them into a step."""

import collections
import json
import math
import types

import numpy as np
import pytest
import torch
from support import assert_same, backends, batch, both_ways, changes, eager, mlp, textbook, weights

import amppass

NUMBERS = {
    "arithmetic": lambda i, v: (i // 2 + i % 3 - v) ** 2 / (1 + abs(v)) + divmod(i, 2)[1],
    "math": lambda i, v: math.exp(min(v, 20)) + math.log(i + 1, 2) + math.floor(v) + math.sqrt(i),
    "conversions": lambda i, v: float(i) + int(v * 10) + round(v) + max([v, 0.5, i]),
    "numpy": lambda i, v: float(np.cos(i * np.pi / 7) + np.exp(v)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_flow_into_tensor_ops_and_back_into_python(name):
    def scenario(wrap):
        state = types.SimpleNamespace(calls=0, last=None)

        @wrap
        def step(x):
            state.calls += 1
            state.last = NUMBERS[name](state.calls, x.sum().item())
            return x * (state.calls if name == "numpy" else state.last)

        return [(step(torch.rand(3)), state.last, state.calls) for _ in range(6)]

    assert both_ways(scenario).trace_count == 2


TEMPLATE = "%d: %.3f"
TEXTS = {
    "f_string": lambda i, x: f"{i:03d} {i} {x.item():8.3e} {x:.2f} {x.item()!r}",
    "format": lambda i, x: "{} {:.1%} {v}".format(i, float(x), v=x),  # noqa: UP032
    "percent": lambda i, x: "[%d/%d] %6.4f %s" % (i, 9, x.item(), "ok"),  # noqa: UP031
    "percent_from_a_slot": lambda i, x: TEMPLATE % (i, x),
    "joined": lambda i, x: ", ".join([str(i), str(round(x.item(), 2)), str({"v": x.item()})]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_strings_show_real_values(name):
    def scenario(wrap):
        step = wrap(TEXTS[name])
        return [step(i, torch.rand(())) for i in range(5)]

    assert both_ways(scenario).trace_count == 2


def test_a_formatted_int_that_serves_as_a_key():
    heads = {"task0": 1.0, "task1": 2.0}
    step = eager(lambda x, task: x * heads.get(f"task{task}", -1.0))
    assert [step(torch.ones(()), task).item() for task in (0, 1, 2, 1)] == [1, 2, -1, 2]


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_long_schedule_is_looked_up_on_every_call(kind):
    def scenario(wrap):
        schedule = kind(np.linspace(1, 0, 100))
        step = wrap(lambda i, x: x * schedule[i])
        return [step(i, torch.ones(2)) for i in range(8)]

    assert both_ways(scenario).trace_count == 2


def test_a_numpy_batch_is_an_input():
    def scenario(wrap):
        step = wrap(
            lambda a: (
                torch.from_numpy(a).sum() + torch.as_tensor(a),
                torch.tensor(a, dtype=torch.float32),
            )
        )
        return [step(np.arange(n) / n) for n in (3, 3, 4, 5, 6)]

    assert both_ways(scenario).trace_count == 2


def test_a_dict_and_a_set_keyed_by_the_step_number():
    def scenario(wrap):
        history, seen = {}, set()
        step = wrap(lambda i, x: (history.__setitem__(i, x.item()), seen.add(i)))
        for i in range(8):
            step(i, torch.rand(()))
        return history, sorted(seen)

    assert both_ways(scenario).trace_count == 2


def test_a_formatted_int_that_is_a_key_and_is_also_handed_out():
    def scenario(wrap):
        totals, gains = collections.defaultdict(float), {"task01": 3.0}

        @wrap
        def step(task, x):
            totals[f"{task}"] += x.item()
            name = f"task{task:02d}"
            return name, x * gains.get(name, 1.0)

        return [step(i % 3, torch.rand(())) for i in range(9)], dict(totals)

    both_ways(scenario)


def test_a_counter_in_a_name_stops_retracing():
    step = eager(lambda i: f"checkpoint_{i}.pt")
    assert [step(i) for i in range(40)] == [f"checkpoint_{i}.pt" for i in range(40)]
    assert step.trace_count < 20


def test_texts_survive_repr_and_json():
    def scenario(wrap):
        step = wrap(lambda x: (repr({"loss": f"{x:.2f}"}), json.dumps([f"{x:.2f}"])))
        return [step(torch.rand(())) for _ in range(3)]

    both_ways(scenario)


def test_the_step_can_catch_an_arithmetic_error():
    def perplexity(loss):
        try:
            return math.exp(loss.item())
        except OverflowError:
            return -1.0

    step = eager(perplexity)
    assert [step(torch.tensor(loss)) for loss in (0.0, 1e4, 0.0)] == [1, -1, 1]


def test_any_except_catches_an_arithmetic_error():
    def broadly(x):
        try:
            return x * (1 / x.item())
        except Exception:
            return x - 1

    def barely(x):
        try:
            return x * math.log(x.item())
        except:  # noqa: E722
            return x - 1

    for function in (broadly, barely):
        step, given = eager(function), torch.tensor([2.0, 0.0, 2.0])
        assert_same(list(map(step, given)), list(map(function, given)), 1e-6)


@backends
def test_arithmetic_that_python_raises_for_raises_and_changes_nothing(backend):
    total = torch.zeros(())
    step = eager(lambda x: total.add_(1 / x.item() + math.sqrt(x.item())), backend=backend)
    step(torch.tensor(4.0))
    for bad, name in ((0.0, "truediv"), (-1.0, "sqrt")):
        with pytest.raises(amppass.AmpError, match=f"Python raises for {name}.*test_numbers.py"):
            step(torch.tensor(bad))
    assert total == 2.25
    assert step(torch.tensor(math.inf)) == math.inf


def test_a_comparison_of_a_changing_size_is_a_bool():
    def function(x):
        is_long, has_many = len(x) > 3, x[x > 0].shape[0] >= 4
        return is_long is True, (x.shape[0] == 3) is False, has_many is True

    step, given = eager(function), [torch.ones(n) for n in (2, 3, 4, 5, 3)]
    assert list(map(step, given)) == list(map(function, given))


def test_a_window_of_recent_values_and_an_interpolated_warmup():
    def scenario(wrap):
        recent = collections.deque(maxlen=5)

        @wrap
        def step(i, x):
            recent.append(x.item())
            return sum(recent) / len(recent), x * np.interp(i, [0, 8], [0.0, 1.0])

        return [step(i, torch.rand(())) for i in range(12)]

    assert both_ways(scenario).trace_count == 2


SCHEDULES = {
    "cosine": lambda i: 0.005 * (1 + np.cos(np.pi * i / 100)),
    "clipped": lambda i: np.clip(0.01 * np.exp(-i / 5), 0.004, 1.0),
    "where": lambda i: np.where(i < 3, 0.001 * (i + 1), 0.01 / np.sqrt(i + 1)),
    "interpolated": lambda i: np.interp(i, [0, 4, 100], [0.001, 0.01, 0.0]),
    "item": lambda i: (0.01 * np.power(0.9, i)).item(),
    "single": lambda i: np.float32(0.01) / (i + 1),
}


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        *(("AdamW", schedule) for schedule in SCHEDULES),
        *((name, "cosine") for name in ("SGD", "NAdam", "RAdam", "Adamax", "Adagrad", "ASGD")),
    ],
)
def test_a_learning_rate_from_numpy(name, schedule):
    def scenario(wrap):
        model = mlp()
        start, opt = weights(model), getattr(torch.optim, name)(model.parameters())
        update = textbook(model, opt)

        @wrap
        def step(i, x, y):
            for group in opt.param_groups:
                group["lr"] = SCHEDULES[schedule](i)
            return update(x, y)

        for i in range(8):
            step(i, *batch())
        return changes(model, start), float(opt.param_groups[0]["lr"])

    # The first trace creates state, and a condition has a trace for each way.
    assert both_ways(scenario, 1e-4).trace_count <= 3 + (schedule == "where")


def test_an_optimizer_whose_settings_are_numpy_scalars():
    def scenario(wrap):
        model, settings = mlp(), np.array([0.8, 0.9, 1e-6, 0.1])
        opt = torch.optim.AdamW(model.parameters(), 0.01, tuple(settings[:2]), *settings[2:])
        step = wrap(textbook(model, opt))
        for i in range(6):
            opt.param_groups[0]["lr"] = np.where(i < 2, 0.01, 0.1 / (i + 1))
            step(*batch())
        return weights(model)

    assert both_ways(scenario).trace_count <= 3


OF_AN_ITEM = {
    "scalars": lambda v: np.float64(2) / v - np.float64(3) ** v + np.int64(2) * v,
    "functions": lambda v: np.maximum(np.sqrt(v), np.abs(np.log(v))) + np.square(np.arctan(v)),
    "clip": lambda v: np.clip(v, 0.2, 0.7) + math.log(v, 2),
    "comparison": lambda v: 2.0 if np.float64(2) > v and np.isfinite(v) else 3.0,
}


@pytest.mark.parametrize("name", OF_AN_ITEM)
def test_numpy_functions_of_an_item_enter_the_graph(name):
    def scenario(wrap):
        step = wrap(lambda x: x * OF_AN_ITEM[name](x[0].item()))
        return [step(torch.rand(2)) for _ in range(6)]

    assert both_ways(scenario).trace_count == 1


def test_tolist_of_a_result_gives_numbers_that_change():
    def scenario(wrap):
        step = wrap(lambda x: ((x * 2).tolist(), x.argmax(1).tolist(), x.sum().tolist()))
        return [step(torch.rand(2, 3)) for _ in range(5)]

    assert both_ways(scenario).trace_count == 1
