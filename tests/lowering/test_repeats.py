"""What a graph repeats is compiled once, and the pieces together do what the whole graph does."""

import collections
import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    changes,
    peak_bytes,
    small_pieces,
    state_of,
    weights,
)
from torch import nn
from torch._inductor import metrics
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import _torch
from amppass.lowering.inductor import backend
from amppass.lowering.repeats.cuts import has_cuts
from amppass.lowering.repeats.outline import outline
from amppass.runtime import versions

WIDTH = 16


class Block(nn.Module):
    def __init__(self, activation=F.gelu, dropout=0.0, width=WIDTH):
        super().__init__()
        self.norm, self.activation, self.dropout = nn.LayerNorm(width), activation, dropout
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + F.dropout(self.down(self.activation(self.up(self.norm(x)))), self.dropout)


def stack(depth, make=lambda _: Block()):
    torch.manual_seed(0)
    return nn.Sequential(*map(make, range(depth)))


def training(model, opt=None, parts=1):
    opt = opt or torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        opt.zero_grad()
        for part, target in zip(x.chunk(parts), y.chunk(parts), strict=True):
            (loss := F.mse_loss(model(part), target)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        return loss.detach()

    return step


def batch(rows=12, width=WIDTH):
    return torch.randn(rows, width), torch.randn(rows, width)


@pytest.fixture(autouse=True)
def small_layers():
    with small_pieces():
        yield


class Compiled(list):
    """The size of each graph that is to be compiled. `calls` counts by the place in this list."""

    def __init__(self):
        self.calls = collections.Counter()

    def by_ops(self, module, *_):
        """Stands in for Inductor, and is much quicker."""
        place = len(self)
        self.append(sum(node.op == "call_function" for node in module.graph.nodes))

        def run(inputs):
            self.calls[place] += 1
            return module.forward(*inputs)

        return run


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(_torch, "inductor_compile", (found := Compiled()).by_ops)
    return found


def assert_trains_alike(model, make_step=training, rows=(12, 12), tolerance=1e-5, **options):
    twin, start = copy.deepcopy(model), weights(model)
    step, plain = amppass.compile(make_step(model), **{"dtype": FP32} | options), make_step(twin)
    for seed, count in enumerate(rows):
        data, losses = batch(count), []
        for each in (step, plain):
            torch.manual_seed(seed)
            losses.append(each(*data))
        assert_same(*losses, tolerance)
    assert_same(changes(model, start), changes(twin, start), 100 * tolerance)
    assert_same(*([p.grad for p in each.parameters()] for each in (model, twin)), 100 * tolerance)
    return step


def work_for(depth, compiled, make=lambda _: Block(), make_step=training, **options):
    """How many nodes are compiled. Each step has a setting of its own, so that none are shared."""
    compiled.clear()
    unshared = {"cpp.min_chunk_size": 4096 + next(_numbers)}
    assert_trains_alike(stack(depth, make), make_step, options=unshared, **options)
    return sum(compiled)


_numbers = itertools.count()


@torch._inductor.config.patch(fx_graph_cache=False)
def test_the_number_of_kernels_does_not_grow_with_depth():
    def kernels(depth):
        metrics.reset()
        own = {"cpp.min_chunk_size": 4096 + next(_numbers)}
        assert_trains_alike(stack(depth), rows=(12,), tolerance=3e-3, dtype=BF16, options=own)
        return metrics.generated_kernel_count

    assert 0 < kernels(24) <= kernels(12)


def test_with_inductor_sizes_that_change_and_a_skip():
    def with_adamw(model):
        return training(model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.01))

    model = stack(8)
    step = assert_trains_alike(model, with_adamw, rows=(12, 7, 30))
    before, versions = state_of(model), [p._version for p in model.parameters()]
    x, y = batch()
    step(x.fill_(torch.nan), y)
    assert step.skipped and step.trace_count == 2
    assert_same(state_of(model), before)
    # Autograd must learn of the write, or an earlier graph would use the new weights unnoticed.
    assert all(p._version > old for p, old in zip(model.parameters(), versions, strict=True))


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Normalizing(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)


KINDS = {
    "plain": lambda _: Block(),
    "dropout": lambda _: Block(dropout=0.3),
    "two kinds": lambda index: Block(F.gelu if index % 3 else torch.tanh),
    "checkpoints": lambda _: Checkpointed(),
    "a number of its own": lambda index: Block(lambda x: x.tanh() / (1.5 + index)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_twice_the_layers_are_hardly_more_to_compile(compiled, kind):
    shallow, deep = (work_for(depth, compiled, KINDS[kind]) for depth in (12, 24))
    assert deep <= 1.1 * shallow


def test_each_layer_drops_at_its_own_rate(compiled):
    rates = [0.05 * (1 + index) for index in range(16)]
    model = stack(16, lambda _: nn.Linear(WIDTH, WIDTH))

    @amppass.compile(dtype=FP32)
    def step(x):
        dropped = []
        for layer, rate in zip(model, rates, strict=True):
            x = F.dropout(layer(x.tanh()).sigmoid().exp(), rate)
            dropped.append((x == 0).float().mean())
        return dropped

    assert_same(torch.stack(step(batch(4096)[0])), torch.tensor(rates), 0.01)
    assert len(compiled) > 1 and sum(compiled) < 100


def test_buffers_follow_plain_pytorch(compiled):
    model = stack(8, lambda _: Normalizing())
    twin, data = copy.deepcopy(model), batch()
    amppass.compile(training(model), dtype=FP32)(*data), training(twin)(*data)
    assert_same(list(model.buffers()), list(twin.buffers()), 1e-5)
    assert len(compiled) > 3


def test_the_turns_of_a_loop_over_micro_batches(compiled):
    few, many = (
        work_for(2, compiled, make_step=lambda model, n=parts: training(model, parts=n))
        for parts in (6, 12)
    )
    assert many <= 1.1 * few


def test_a_layer_that_is_widened_leaves_the_other_layers_compiled(compiled):
    model = stack(12)
    still = torch.optim.SGD(model.parameters(), 0.0)
    step = amppass.compile(training(model, still), dtype=FP16, loss_scale=1.0, audit=False)
    step(*batch())
    at_first = len(compiled)
    with torch.no_grad():
        model[5].up.weight.mul_(3e5), model[5].down.weight.div_(3e5)
    step(*batch()), step(*batch())
    assert "5.up" in str(step.explain()).partition("Widened at run time")[2]
    compiled.calls.clear()
    step(*batch())
    # The loops of the update run more often than there are layers.
    of_layers = [place for place, count in compiled.calls.items() if 1 < count < len(model)]
    assert not step.skipped and len(of_layers) == 2 and max(of_layers) < at_first < len(compiled)


def test_a_size_from_the_data_in_each_layer_keeps_the_graph_whole(compiled):
    class Routing(Block):
        def forward(self, x):
            [rows] = (x[:, 0] > 0).nonzero(as_tuple=True)
            return x.index_add(0, rows, super().forward(x[rows]))

    assert_trains_alike(stack(6, lambda _: Routing()))
    assert max(compiled) > 0.8 * sum(compiled)


def test_a_budget_that_pieces_cannot_meet_gets_one_graph(compiled, monkeypatch):
    # Pieces are made out to need twice as much as one graph.
    monkeypatch.setattr(
        versions.Version,
        "needs",
        lambda self, sizes: 10**7 * (1 + has_cuts(self.footprint.program)),
    )
    model = stack(12, lambda _: Block(width=64))
    amppass.compile(training(model), dtype=FP32, memory_budget=15_000_000)(*batch(2048, 64))
    assert max(compiled) > 0.8 * sum(compiled)


def test_a_budget_holds(monkeypatch):
    outlined = []
    monkeypatch.setattr(backend, "outline", lambda *xs: outlined.append(outline(*xs)) or True)
    model, data, budget = stack(12, lambda _: Block(width=64)), batch(2048, 64), 14_000_000
    step = amppass.compile(training(model), dtype=FP32, memory_budget=budget)
    step(*data)
    peak = sum(x.nbytes for x in (*model.parameters(), *data)) + peak_bytes(lambda: step(*data))
    assert outlined == [True] and peak <= budget
    assert step.explain().peak_bytes == pytest.approx(peak, rel=0.1)


@pytest.mark.slow
def test_the_smallest_budget_holds():
    """Inductor must not merge an activation that is computed again with its derivative."""
    model, data = stack(4, lambda _: Block(width=64)), batch(2048, 64)
    with pytest.raises(amppass.AmpError) as caught:
        amppass.compile(training(model), dtype=FP32, memory_budget=1000)(*data)
    budget = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    step = amppass.compile(training(model), dtype=FP32, memory_budget=budget)
    step(*data)
    peak = sum(x.nbytes for x in (*model.parameters(), *data)) + peak_bytes(lambda: step(*data))
    assert peak <= budget
