"""`memory_budget` and the predicted peak, against what the profiler sees."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP32, assert_same, backends, eager, nodes, peak_bytes, state_of, textbook
from torch import nn

import amppass


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(
            nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 16)
        )

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))[:, 0]
        return x + self.mlp(x)


def transformer(layers=6, dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(dropout) for _ in range(layers)))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def sequences(size=32, length=64):
    generator = torch.Generator().manual_seed(length)
    return [torch.randn(size, length, 16, generator=generator) for _ in range(2)]


def measured(step, model, batch):
    """Weights and momentum, the batch, and what the call adds."""
    held = [*model.parameters(), *model.parameters(), *batch]
    model.zero_grad()
    return sum(x.nbytes for x in held) + peak_bytes(lambda: step(*batch))


def least_in(refusal):
    return int(re.search(r"is (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_half_the_peak_from_the_first_audit_on_with_the_same_draws_and_results(dtype):
    runs = []
    for budget in (None, 0.5):
        model, optimizer = transformer(dropout=0.2)
        step = eager(textbook(model, optimizer), dtype=dtype, memory_budget=budget)
        peaks = [measured(step, model, sequences()) for _ in range(2)]
        assert step.explain().peak_bytes == pytest.approx(peaks[1], rel=0.1)
        runs.append((peaks, model.state_dict(), torch.rand(3)))
    assert max(runs[1][0]) <= 0.5 * runs[0][0][1]
    assert_same(runs[1][1:], runs[0][1:])


@pytest.mark.slow
def test_inductor_keeps_to_the_budget_and_to_the_prediction():
    def run(budget):
        model, batch = transformer(3, dropout=0.2)[0], sequences()

        @amppass.compile(dtype=FP32, memory_budget=budget)
        def step(x, y):
            F.mse_loss(model(x), y).backward()

        torch.manual_seed(1)
        step(*batch)
        gradients = [p.grad for p in model.parameters()]
        peak = measured(step, model, batch) - sum(p.nbytes for p in model.parameters())
        assert step.explain().peak_bytes == pytest.approx(peak, rel=0.1)
        return peak, gradients

    (whole, want), (peak, got) = run(None), run(0.8)
    assert peak <= 0.8 * whole
    assert_same(got, want, 1e-4)


@backends
def test_a_budget_that_cannot_be_met_raises_before_anything_runs(backend, graphs):
    model, optimizer = transformer(3)
    before, batch = state_of(model, optimizer), sequences()
    with pytest.raises(amppass.AmpError, match="memory_budget=1000") as refusal:
        eager(textbook(model, optimizer), backend=backend, memory_budget=1000)(*batch)
    assert_same(state_of(model, optimizer), before)
    assert not graphs and all(p.grad is None for p in model.parameters())
    least = least_in(refusal)
    with pytest.raises(amppass.AmpError):
        eager(textbook(model, optimizer), backend=backend, memory_budget=least * 9 // 10)(*batch)
    step = eager(textbook(model, optimizer), backend=backend, memory_budget=least)
    for _ in range(3):
        step(*batch)
        assert step.explain().peak_bytes <= least


def test_larger_batches_get_a_plan_of_their_own_and_smaller_ones_none():
    (model, optimizer), budget = transformer(3), 3_500_000
    twin = copy.deepcopy(model)
    plain = textbook(twin, torch.optim.SGD(twin.parameters(), 0.01, momentum=0.9))
    step = eager(textbook(model, optimizer), memory_budget=budget)
    for length in (16, 20, 24, 56, 8):
        plain(*sequences(length=length))
        assert measured(step, model, sequences(length=length)) <= budget
    with pytest.raises(amppass.AmpError, match="least"):
        step(*sequences(length=256))
    assert_same(model.state_dict(), twin.state_dict(), 1e-4)


def test_a_fraction_is_one_of_the_largest_peak_so_far():
    model, optimizer = transformer(4)
    step = eager(textbook(model, optimizer), memory_budget=0.6, accumulation_steps=2)
    for size in (32, 32, 1):
        step(*sequences(size))
    step.flush()
    assert step.status.applied


def test_a_skipped_call_changes_nothing():
    torch.manual_seed(0)
    layers = (
        each for _ in range(6) for each in (nn.Conv1d(64, 64, 1), nn.BatchNorm1d(64), nn.ReLU())
    )
    model = nn.Sequential(*layers)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.01)
    step, (x, y) = eager(textbook(model, optimizer), memory_budget=0.7), sequences(256)
    step(x, y), textbook(twin, torch.optim.SGD(twin.parameters(), 0.01))(x, y)
    step(x * torch.inf, y)
    assert step.skipped
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_report_gives_the_peak_by_kind_and_plots_it(tmp_path):
    layer, x = nn.Linear(1000, 1000, bias=False), torch.randn(2, 1000)
    step = eager(textbook(layer, torch.optim.Adam(layer.parameters())), memory_budget=10**9)
    assert step.explain().peak_bytes == 0
    step(x, x), step(x, x)
    report = step.explain()
    assert re.search(r"weights +[48](\.\d+)? MB", str(report)) and "budget is 1 GB" in str(report)
    assert all(kind in str(report) for kind in ("optimizer state", "gradients", "activations"))
    assert "<svg" not in str(report) and report._repr_html_().count("<polygon") == 4


@pytest.mark.parametrize("budget", [0, -1, 1.5, 0.0, True, "8GB", float("nan")])
def test_a_wrong_budget_is_rejected(budget):
    with pytest.raises(ValueError, match="memory_budget"):
        amppass.compile(memory_budget=budget)


def test_the_graph_shows_what_a_budget_computes_again():
    plain, thrifty = (eager(textbook(*transformer(3)), memory_budget=b) for b in (None, 0.6))
    for step in (plain, plain, thrifty, thrifty):
        step(*sequences())
    assert len(nodes(thrifty.graph, "gelu")) > len(nodes(plain.graph, "gelu")) == 3
    assert thrifty.traces["memory_budget"].code == thrifty.graph.code
    assert "memory_budget:" in str(thrifty.explain()) and "memory_budget" not in plain.traces
    got, want = (s.graph(*s.graph.inputs_for(*sequences()))[0] for s in (thrifty, plain))
    assert_same(got, want, 1e-6)


@pytest.mark.parametrize("budget", [None, 0.6])
def test_a_pass_can_follow_the_budget(budget):
    gelus = []

    def count_and_use_tanh(module):
        gelus.append(len(found := nodes(module, "gelu")))
        for node in (*found, *nodes(module, "gelu_backward")):
            node.kwargs = {"approximate": "tanh"}

    (model, optimizer), (twin, twins_optimizer) = transformer(3), transformer(3)
    for block in twin:
        block.mlp[2].approximate = "tanh"
    passes = {"memory_budget": [count_and_use_tanh]}
    step = eager(textbook(model, optimizer), memory_budget=budget, passes=passes)
    for _ in range(2):
        step(*sequences()), textbook(twin, twins_optimizer)(*sequences())
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], 1e-5)
    assert (gelus[-1] > 3) == bool(budget)
    assert list(step.traces)[-2:] == ["memory_budget", "count_and_use_tanh"]
    assert "tanh" in step.graph.code and "tanh" not in step.traces["memory_budget"].code


def test_a_pass_that_follows_the_budget_is_verified():
    def decay(module):
        graph = module.graph
        write = next(n for n in nodes(module, "copy_") if n.args[0].meta["role"] == "parameter")
        with graph.inserting_before(nodes(module, "copy_")[0]):
            write.update_arg(1, graph.call_function(torch.ops.aten.neg.default, write.args[1:]))

    step = eager(textbook(*transformer(3)), memory_budget=0.6, passes={"memory_budget": decay})
    with pytest.raises(amppass.AmpError, match=r"your pass decay.*around the gate"):
        step(*sequences())


@pytest.mark.parametrize("stage", ["recompute", "memory_budget"])
def test_reading_the_graph_runs_no_pass_again(stage):
    runs = []
    step = eager(textbook(*transformer(1)), passes={stage: runs.append})
    step(*sequences()), step(*sequences())
    count = len(runs)
    assert nodes(step.graph, "gelu") and step.explain().peak_bytes and len(runs) == count
