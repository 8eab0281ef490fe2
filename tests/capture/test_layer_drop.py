"""Branches that skip layers share one trace, and mean what they mean in plain PyTorch."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    assert_same,
    batch,
    both_ways,
    changes,
    eager,
    if_thorough,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass

DEPTH, CALLS = 4, 8
DRAWS = {
    "torch": lambda: torch.rand([]),
    "item": lambda: torch.rand(1).item(),
    "random": lambda: random.random(),
    "numpy": lambda: np.random.uniform(0, 1),
}


def layer():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh())


class Dropping(nn.Module):
    def __init__(self, draw=DRAWS["torch"], make=layer):
        super().__init__()
        self.layers, self.head = nn.ModuleList(make() for _ in range(DEPTH)), nn.Linear(8, 4)
        self.draw = draw

    def forward(self, x):
        for each in self.layers:
            if self.training and self.draw() < 0.4:
                continue
            x = self.run(each, x)
        return self.head(x)

    def run(self, each, x):
        return each(x)


class Residual(Dropping):
    def run(self, each, x):
        return x + each(x)


class Checkpointed(Dropping):
    def run(self, each, x):
        return checkpoint(each[0], x, use_reentrant=False)


class Block(nn.Module):
    """Stochastic depth, as its paper has it."""

    def __init__(self):
        super().__init__()
        self.body = layer()

    def forward(self, x):
        if torch.rand(()) > 0.6:
            return x
        out = self.body(x).clone()
        out += x
        return out.relu_()


def blocks():
    return nn.Sequential(*(Block() for _ in range(DEPTH)), nn.Linear(8, 4))


class Attending(Dropping):
    """Each layer reads one more tensor, and all their results are used."""

    def forward(self, x):
        memory, total = self.layers[0](x), x
        for each in self.layers[1:]:
            if self.draw() > 0.4:
                x = each(x * memory)
            total = total + x
        return self.head(total)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-2, weight_decay=0.5)


def momentum(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, dampening=0.5, weight_decay=0.1)


class Counting(torch.optim.Optimizer):
    """Its state is a Python number and a tensor that it replaces."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["sum"] = state.get("sum", 0) + p.grad + 0.1 * p
                p -= 0.1 * state["sum"] / state["count"]


def training(make_model, make_optimizer=adamw, make_step=textbook, sizes=(16,)):
    def scenario(wrap):
        random.seed(0), np.random.seed(0)
        model = make_model()
        opt = make_optimizer(model.parameters())
        step, seen = wrap(make_step(model, opt)), []
        for call in range(CALLS):
            seen += [
                step(*batch(sizes[call % len(sizes)])),
                [p.grad is None for p in model.parameters()],
            ]
        state = [dict(opt.state[p]) for p in model.parameters()]
        return seen, dict(*state_of(model)), state, torch.rand(()), random.random()

    return scenario


@pytest.mark.parametrize("draw", ["item", "random", *if_thorough("torch", "numpy")])
def test_whatever_draws_the_number(draw):
    assert both_ways(training(lambda: Dropping(DRAWS[draw])), 1e-4).trace_count == 2


@pytest.mark.parametrize("make", [Residual, blocks, Attending])
def test_wherever_the_branch_stands(make):
    assert both_ways(training(make), 1e-4).trace_count == 2


def test_with_a_checkpoint_around_each_layer_and_sizes_that_change():
    assert both_ways(training(Checkpointed, sizes=(16, 9, 12)), 1e-4).trace_count == 2


@pytest.mark.parametrize("optimizer", [momentum, Counting])
def test_state_that_starts_from_a_gradient_is_made_when_its_layer_first_runs(optimizer):
    assert both_ways(training(Residual, optimizer), 1e-4).trace_count <= 7


def test_the_caller_may_choose_the_layers_and_evaluate_in_between():
    def scenario(wrap):
        model, seen = Residual(), []
        opt = adamw(model.parameters())

        @wrap
        def step(x, y, draws):
            model.draw = iter(draws).__next__
            result = textbook(model, opt)(x, y) if model.training else model(x).detach()
            model.draw = None
            return result

        for call in range(3 * CALLS):
            model.train(call != 2 * CALLS)
            seen.append(step(*batch(), torch.rand(DEPTH)))
        return seen, weights(model)

    assert both_ways(scenario, 1e-4).trace_count <= 8


def test_an_average_follows_the_weights_that_were_left_alone():
    def make_step(model, opt):
        average, train = weights(model), textbook(model, opt)

        def step(x, y):
            train(x, y)
            for kept, p in zip(average, model.parameters(), strict=True):
                kept.lerp_(p.detach(), 0.5)
            return torch.cat([each.flatten() for each in average])

        return step

    assert both_ways(training(Residual, make_step=make_step), 1e-4).trace_count == 2


def test_zeros_that_are_left_in_grad_get_their_update():
    def make_step(model, opt):
        def step(x, y):
            opt.zero_grad(set_to_none=False)
            F.mse_loss(model(x), y).backward()
            opt.step()

        return step

    assert both_ways(training(Residual, make_step=make_step), 1e-4).trace_count <= 7


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_layer_is_updated_if_any_call_of_a_window_has_run_it(by_hand):
    def run(wrap, steps):
        torch.manual_seed(0)
        model = Residual()
        opt = adamw(model.parameters())

        def step(x, y, updates):
            (F.mse_loss(model(x), y) * steps / 2).backward()
            if updates:
                opt.step()
                opt.zero_grad()

        step = wrap(step)
        for call in range(2 * CALLS):
            step(*batch(), steps == 2 or call % 2 == 1)
        return weights(model), [opt.state[p]["step"] for p in model.parameters()], step

    steps = 1 if by_hand else 2
    *got, step = run(lambda fn: eager(fn, accumulation_steps=steps), steps)
    *want, _ = run(lambda fn: fn, 1)
    assert_same(got, want, 1e-4)
    assert min(want[1]) < CALLS and step.trace_count <= 4


class Averaging(Dropping):
    def forward(self, x):
        count = 1
        for each in self.layers:
            if self.draw() > 0.4:
                x, count = x + each(x), count + 1
        return self.head(x / count)


class Tallying(Dropping):
    runs = 0

    def run(self, each, x):
        self.runs += 1
        return each(x) * (1 + self.runs / 100)


class Overwriting(Dropping):
    def run(self, each, x):
        return x.add_(each(x.clone()))


class NeverTwice(Dropping):
    def forward(self, x):
        has_skipped = False
        for each in self.layers:
            has_skipped = bool(self.draw() < 0.4) and not has_skipped
            x = x if has_skipped else each(x)
        return self.head(x)


@pytest.mark.filterwarnings("ignore:.*keeps being traced again")
@pytest.mark.parametrize("make", [Averaging, Tallying, Overwriting, NeverTwice])
def test_a_branch_that_does_more_than_skip_keeps_a_trace_for_each_path(make):
    def scenario(wrap):
        random.seed(0)
        model = make(DRAWS["random"], lambda: nn.Linear(8, 8))
        step = wrap(textbook(model, torch.optim.SGD(model.parameters(), 0.01)))
        return [step(*batch()) for _ in range(5)], weights(model)

    assert both_ways(scenario).trace_count > 2


@pytest.mark.parametrize(("stored", "backend"), [(torch.float32, "inductor"), (BF16, "eager")])
def test_in_bf16(stored, backend):
    torch.manual_seed(0)
    twin = Residual(DRAWS["random"], lambda: nn.Linear(8, 8)).to(stored).float()
    model, start = copy.deepcopy(twin).to(stored), weights(twin)
    opt, twin_opt = adamw(model.parameters()), adamw(twin.parameters())
    step = amppass.compile(textbook(model, opt), dtype=BF16, backend=backend)
    batches = [[x.to(stored) for x in batch()] for _ in range(8)]
    random.seed(0)
    for x, y in batches:
        textbook(twin, twin_opt)(x.float(), y.float())
    random.seed(0)
    for x, y in batches:
        step(x, y)
    counts = [
        [each["step"].item() for each in map(o.state.get, o.param_groups[0]["params"])]
        for o in (opt, twin_opt)
    ]
    assert counts[0] == counts[1] and min(counts[0]) < 8 and step.trace_count == 2
    assert_same([x.float() for x in changes(model, start)], changes(twin, start), 0.1)


def test_wav2vec2_as_it_is_published():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 6}
    front = {"conv_dim": (4,), "conv_stride": (4,), "conv_kernel": (4,)}
    places = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        **sizes, **front, **places, num_hidden_layers=3, layerdrop=0.4
    )

    def scenario(wrap):
        np.random.seed(0)
        model = transformers.Wav2Vec2ForCTC(config).train()
        opt = adamw(model.parameters())
        step = wrap(textbook(model, opt, lambda x, y: model(x, labels=y).loss))
        batches = ((torch.randn(2, 128), torch.randint(1, 6, (2, 3))) for _ in range(6))
        return [step(*each) for each in batches], weights(model.lm_head)

    # The first call skips the layers, so only the second shows what the branch is for.
    assert both_ways(scenario, 1e-3).trace_count == 3
