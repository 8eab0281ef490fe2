"""An unmarked helper becomes opaque, and changes what the step reads."""

import collections

import numpy as np
import pytest
import torch
from support import both_ways, eager, parameter

import amppass


class Holder:
    def __init__(self):
        self.weight, self.items, self.table = 1.0, [1.0], {"weight": 1.0}
        self.recent, self.seen = collections.deque([1.0], 3), set()
        self.array, self.tensor, self.replaced = np.ones(2), torch.ones(2), torch.ones(2)
        self.long, self.unnamed = [1.0] * 5000, 1.0

    def read_elsewhere(self):
        return self.unnamed


# How the helper changes the state, and how the step reads it.
CHANGES = {
    "attribute": ("self.weight = value", "self.weight"),
    "elsewhere": ("self.unnamed = value", "self.read_elsewhere()"),
    "append": ("self.items.append(value)", "self.items[-1] + sum(self.items) / len(self.items)"),
    "item": ("self.items[0] = value", "self.items[0]"),
    "long list": ("self.long[3] = value", "self.long[3]"),
    "key": ("self.table['weight'] = value", "self.table['weight']"),
    "deque": ("self.recent.append(value)", "self.recent[0]"),
    "set": ("self.seen.add(value)", "len(self.seen) + 1"),
    "array": ("self.array[0] = value", "float(self.array[0])"),
    "new tensor": ("self.replaced = torch.full((2,), value)", "self.replaced.sum()"),
}
FILL = "self.tensor.fill_(value)", "self.tensor.sum()"
# The helper needs nothing of the graph, needs a value of it, or has a result that nobody uses.
CALLS = {
    "early": "extra = helper(self, number, given)",
    "in the graph": "extra = helper(self, number, (w * given).detach())",
    "unused": "helper(self, number, (w * given).detach().sum())",
}
SOURCE = """
def helper(self, number, x):
    value = float(np.log1p(x.abs()).sum())
    if {condition}:
        {change}
    return 0.01 * value

def step(self, w, number, given):
    extra, before = 0.0, {read} if {reads_first} else 0.0
    {call}
    loss = (w * ({read})).sum() + extra
    loss.backward()
    w.data -= 0.01 * w.grad
    w.grad = None
    return loss.detach(), before + torch.zeros(())
"""


SOMETIMES = "int(number) % 3 == 2"


def scenario_of(folder, change, read, call, condition, reads_first):
    source = SOURCE.format(**locals())
    (path := folder / "program.py").write_text(source)
    exec(compile(source, path, "exec"), names := {"np": np, "torch": torch})

    def scenario(wrap):
        step, holder, w = wrap(names["step"]), Holder(), parameter(1, 2)
        return [step(holder, w, np.array(n), torch.rand(2) + n) for n in range(7)]

    return scenario


def assert_follows(scenario, **options):
    assert "helper" in str(both_ways(scenario, **options).explain())


@pytest.mark.parametrize(
    ("call", "condition", "reads_first"),
    [("early", SOMETIMES, True), ("in the graph", "True", True), ("unused", SOMETIMES, False)],
)
@pytest.mark.parametrize("kind", CHANGES)
def test_the_step_sees_the_change_in_the_same_call(kind, call, condition, reads_first, tmp_path):
    assert_follows(scenario_of(tmp_path, *CHANGES[kind], CALLS[call], condition, reads_first))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_tensor_that_the_helper_fills_before_the_step_reads_it(backend, tmp_path):
    scenario = scenario_of(tmp_path, *FILL, CALLS["in the graph"], SOMETIMES, False)
    assert_follows(scenario, backend=backend)


def test_a_tensor_that_the_step_has_read_already_is_refused(tmp_path):
    scenario = scenario_of(tmp_path, *FILL, CALLS["in the graph"], SOMETIMES, True)
    with pytest.raises(amppass.CaptureError, match=r"writes to self\.tensor"):
        scenario(eager)


def test_the_helper_sees_what_the_step_has_appended():
    class Weighting:
        def __init__(self):
            self.losses = []

        def recent(self):
            return self.losses[-2:]

        def helper(self, x):
            return float(np.log1p(x).sum() + np.mean(self.recent()))

    def scenario(wrap):
        w, weighting = parameter(1, 2), Weighting()

        @wrap
        def step(x):
            loss = (w * x).sum()
            weighting.losses.append(loss.item())
            (loss * weighting.helper(x)).backward()
            return w.grad.clone()

        return [step(torch.rand(2)) for _ in range(6)], weighting.losses

    assert_follows(scenario)


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("read", [lambda w: w.detach(), lambda w: w.grad])
def test_a_helper_that_reads_a_written_tensor_in_later_calls_only(is_early, read):
    w = parameter(1.0, 2.0)

    def helper(x):
        scale = float(np.abs(x))
        return scale * read(w).sum().item() if scale > 2.5 else scale

    @eager
    def step(x):
        w.grad = None
        (w * x).sum().backward()
        w.data.sub_(0.25 * w.grad)
        return x * helper(x if is_early else x + 0)

    assert [step(torch.tensor(x)) for x in (1.0, 2.0)] == [1, 4]
    with pytest.raises(amppass.CaptureError, match="test_helpers_that_change_state"):
        step(torch.tensor(3.0))
    assert w.tolist() == [0.25, 1.25]
