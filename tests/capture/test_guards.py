"""Whatever changes between calls is noticed, and what need not retrace does not."""

import ctypes
import dataclasses
import functools
import gc
import logging
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, batch, both_ways, eager, mlp, sgd, state_of, textbook
from torch import nn, optim

import amppass

GAIN = 1.0


class Config:
    gain = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def with_default(gain=1.0):
    return gain


def holder_scenarios():
    """Each gives a function that reads a number, and one that changes it."""
    space, slotted, table, items = (
        types.SimpleNamespace(g1=1.0),
        Slotted(),
        {"a": [1.0]},
        [1.0] * 99,
    )
    module, late, array = types.ModuleType("settings"), Config(), np.ones(3)
    module.gain, name, bound = 1.0, "g", types.SimpleNamespace(f=functools.partial(max, 1.0))

    shared = ctypes.c_double(1.0)

    def shadow(value):
        vars(late).clear() if value == Config.gain else setattr(late, "gain", value)

    return {
        "global": (lambda: GAIN, lambda v: setattr(sys.modules[__name__], "GAIN", v)),
        "class": (lambda: Config().gain, lambda v: setattr(Config, "gain", v)),
        "shadowed_class": (lambda: late.gain, shadow),
        "slots": (lambda: slotted.gain, lambda v: setattr(slotted, "gain", v)),
        "computed_name": (lambda: getattr(space, name + "1"), lambda v: setattr(space, "g1", v)),
        "vars": (lambda: sum(vars(space).values()), lambda v: setattr(space, "g1", v)),
        "dunder_dict": (lambda: sum(space.__dict__.values()), lambda v: setattr(space, "g1", v)),
        "asdict": (
            lambda: sum(dataclasses.asdict(slotted).values()),
            lambda v: setattr(slotted, "gain", v),
        ),
        "nested": (lambda: table["a"][0], lambda v: table["a"].__setitem__(0, v)),
        "long_list": (lambda: items[50], lambda v: items.__setitem__(50, v)),
        "module": (lambda: module.gain, lambda v: setattr(module, "gain", v)),
        "default": (with_default, lambda v: setattr(with_default, "__defaults__", (v,))),
        "partial": (lambda: bound.f(0), lambda v: setattr(bound, "f", functools.partial(max, v))),
        "raw_memory": (lambda: shared.value, lambda v: setattr(shared, "value", v)),
        "numpy": (lambda: float(array[1]), lambda v: array.fill(v)),
    }


@pytest.mark.parametrize("kind", holder_scenarios())
def test_a_number_is_followed_wherever_it_lives(kind):
    read, write = holder_scenarios()[kind]
    step = eager(lambda x: x * read())
    for gain in (1.0, 2.0, 3.5, 1.0):
        write(gain)
        assert step(torch.ones(())) == gain


def replace_layer(model, opt):
    model[1] = nn.Sigmoid()


def replace_weight(model, opt):
    model[0].weight = opt.param_groups[0]["params"][0] = nn.Parameter(torch.randn(16, 8))


def transpose_storage(model, opt):
    model[0].weight.data = model[0].weight.data.t().contiguous().t()


CHANGES = {
    "layer": replace_layer,
    "weight": replace_weight,
    "strides": transpose_storage,
    "forward": lambda model, _: setattr(model[1], "forward", torch.sin),
    "forward_hook": lambda model, _: model[0].register_forward_hook(lambda *args: args[2] * 2),
    "tensor_hook": lambda model, _: model[0].bias.register_hook(lambda grad: -grad),
    "optimizer_hook": lambda model, opt: opt.register_step_post_hook(
        lambda *_: model[0].bias.data.zero_()
    ),
    "frozen": lambda model, _: model[0].requires_grad_(False),
    "momentum": lambda _, opt: opt.param_groups[0].update(momentum=0.5, weight_decay=0.1),
    "state_dropped": lambda _, opt: opt.state.clear(),
    "tensor_lr": lambda _, opt: opt.param_groups[0].update(lr=torch.tensor(0.3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(change):
    def scenario(wrap):
        model, opt = sgd(momentum=0.9)
        step = wrap(textbook(model, opt))
        for i in range(5):
            if i == 3:
                CHANGES[change](model, opt)
            step(*batch())
        return state_of(model)

    both_ways(scenario)


def test_global_hooks_and_grad_mode_are_guarded():
    model = nn.Identity()
    step = eager(lambda x: model(x) + torch.is_grad_enabled())
    assert step(torch.ones(())) == 2
    with nn.modules.module.register_module_forward_hook(lambda *args: args[2] * 5):
        assert step(torch.ones(())) == 6
    with torch.no_grad():
        assert step(torch.ones(())) == 1


def test_aliasing_between_arguments_is_guarded():
    step = eager(lambda a, b: a.add_(1) + b)
    x = torch.zeros(2)
    assert step(torch.zeros(2), torch.zeros(2)).tolist() == [1, 1]
    assert step(x, x).tolist() == [2, 2]
    assert step(x, x.detach()).tolist() == [4, 4]
    assert step(torch.zeros(2), torch.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "Adagrad", "RMSprop"])
def test_a_changing_lr_never_retraces(name):
    model = mlp()
    opt = getattr(optim, name)(model.parameters(), lr=1)
    step = eager(textbook(model, opt))
    for lr in (0, 1e-3):
        opt.param_groups[0]["lr"] = lr
        step(*batch())
    traces = step.trace_count
    for lr in (0.0, np.float64(0.01), 1, 1e-4):
        opt.param_groups[0]["lr"] = lr
        step(*batch())
    assert step.trace_count == traces


USES = {
    "arithmetic": lambda x, v: (v * x + 1 / v - x / v) ** 2 + (v - x) + v**x,
    "scalar": lambda x, v: x.sum() * v,
    "integers": lambda x, v: x.long() * v,
    "alpha": lambda x, v: torch.sub(x, x.flip(0), alpha=v),
    "clamp": lambda x, v: x.clamp(-v, 0.5) + x.clamp(max=v) + torch.where(x > v, v, x),
    "fill": lambda x, v: x.masked_fill(x < 0, v) + torch.full_like(x, v) + torch.full((4,), v),
    "constructor": lambda x, v: x[:2] + torch.tensor([v, 1]) + torch.as_tensor(v) + x.new_tensor(v),
    "noise": lambda x, v: torch.normal(0, v, x.shape) + x.clone().uniform_(-v, v),
    "functional": lambda x, v: F.leaky_relu(x, v) + F.gumbel_softmax(x, tau=v),
    "smoothing": lambda x, v: F.cross_entropy(x[None], torch.tensor([1]), label_smoothing=v),
    "builtins": lambda x, v: x * max(0.25, min(float(v), 0.45)) * abs(-v) * round(v, 1),
}


@pytest.mark.parametrize("use", USES)
def test_a_changing_float_is_traced_twice_at_most(use):
    def scenario(wrap):
        step = wrap(USES[use])
        return [step(torch.randn(4) * 2, v / 10) for v in range(1, 6)]

    assert both_ways(scenario).trace_count == 2


def test_a_changing_clip_threshold_is_an_input():
    def scenario(wrap):
        model = mlp()

        @wrap
        def step(x, y, limit):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=True)
            nn.utils.clip_grad_value_(model.parameters(), limit / 10)

        return [step(*batch(), limit) or model[0].weight.grad for limit in (0.1, 0.2, 0.3, 0.4)]

    assert both_ways(scenario).trace_count == 2


def test_unused_parts_of_a_batch_may_vary():
    step = eager(lambda item: item["x"] * 2)
    for i in range(1, 7):
        item = {
            "x": torch.ones(()),
            "id": f"doc{i}",
            "files": ["a"] * i,
            "raw": torch.ones(i),
            "n": i,
        }
        assert step(item) == 2
    assert step.trace_count == 2


def test_a_string_that_is_read_is_guarded():
    step = eager(lambda x, reduction: F.l1_loss(x, 0 * x, reduction=reduction))
    assert [step(torch.ones(4), r).item() for r in ("sum", "mean", "sum", "mean")] == [4, 1, 4, 1]
    assert step.trace_count == 2


def test_a_retrace_logs_its_cause(caplog):
    model, opt = sgd()
    step = eager(textbook(model, opt))
    with caplog.at_level(logging.INFO, "amppass"):
        step(*batch())
        model[0].bias.requires_grad_(False)
        step(*batch())
        step(*batch(size=5))
    frozen, resized = caplog.messages
    assert "requires grad, and is now" in frozen
    assert "x was torch.float32[16, 8] on cpu, and is now torch.float32[5, 8]" in resized


def test_the_trace_that_created_state_is_let_go_and_made_once_more_if_needed():
    def scenario(wrap):
        model = mlp()
        opt = optim.Adam(model.parameters())
        steps.append(step := wrap(textbook(model, opt)))
        for call in range(12):
            if call % 3 == 0:
                opt.state.clear()
            step(*batch())
        return state_of(model, opt)

    steps = []
    both_ways(scenario)
    assert steps[-1].trace_count == 3

    model = mlp()
    step = eager(textbook(model, optim.Adam(model.parameters())))
    step(*batch())
    first = weakref.ref(step._runner.last.launcher.trace)
    step(*batch())
    gc.collect()
    assert first() is None


def test_the_default_device_of_a_with_block_is_guarded():
    step = eager(lambda: torch.zeros(2).device.type)
    assert step() == "cpu"
    with torch.device("meta"):
        assert step() == "meta"


def test_a_lazy_module_is_refused_until_it_has_run():
    layer, x = nn.LazyLinear(2), torch.ones(3)
    step = eager(lambda: layer(x).detach())
    with pytest.raises(amppass.CaptureError, match="lazy module that has not been initialized"):
        step()
    assert_same(layer(x).detach(), step())
