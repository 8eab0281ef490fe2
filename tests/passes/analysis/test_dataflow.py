"""Which matmuls stay in fp32 for positions and for discrete choices, and which do not."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, assert_same, both_ways, eager, sgd, textbook
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass

FREQUENCIES = torch.logspace(0, -3, 8)[None]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.lift, self.table = nn.Linear(1, 8), nn.Embedding(8, 8)
        self.conv = nn.Conv1d(1, 8, 1)


def widened(forward, *args):
    """The module of each op that stays in fp32, or "step" for an op outside any."""
    model, opt = sgd(Layers())

    def step(*args):
        out, *returned = result if type(result := forward(model, *args)) is tuple else [result]
        out.square().mean().backward()
        opt.step()
        return returned

    graph = amppass.rewrite(step, *args, dtype=BF16).graph
    kept = [n for n in graph.nodes if n.meta.get("precision", "").startswith("fp32")]
    return [[*n.meta["nn_module_stack"], "step"][0].rpartition(".")[2] for n in kept]


def rotary(model, positions):
    return model.first((positions[:, None].float() @ FREQUENCIES).cos())


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, i: rotary(m, i[0]), ["step"]),
        (lambda m, i: rotary(m, i[0].int() / 4 + 1), ["step"]),
        (lambda m, i: rotary(m, torch.arange(8.0) * 0.5), ["step"]),
        (lambda m, i: rotary(m, (i[0] > 0).cumsum(0) - 1), ["step"]),
        (lambda m, i: rotary(m, torch.rand(8) * 1000), ["step"]),
        (lambda m, i: m.first((i[:, :2].float() @ FREQUENCIES.expand(2, 8) * 6).sin()), ["step"]),
        (lambda m, i: m.lift(i[0, :, None] / 1000), ["lift", "lift"]),
        (lambda m, i: m.second(m.first(torch.arange(8.0).expand(8, 8))), ["first", "first"]),
        (lambda m, i: m.first(i / 255), []),
        (lambda m, i: m.lift(i[0, :, None] / 255), []),
        (lambda m, i: m.first(i.byte().float()).sin(), []),
        (lambda m, i: m.conv(i[:1].float()), []),
        (lambda m, i: m.first(i[:1].float()), []),
        (lambda m, i: m.first(F.one_hot(torch.arange(8), 8).float()), []),
        (lambda m, i: (torch.arange(8) < i).float() @ m.table(i[0]), []),
        (lambda m, i: (i / i.sum(1, keepdim=True)) @ m.table(i[0]), []),
        (lambda m, i: m.first(m.table(torch.arange(8))), []),
        (lambda m, i: m.first(m.table(i[0]) + torch.arange(8) / 8), []),
        (lambda m, i: m.first((torch.arange(8)[:, None] * FREQUENCIES).sin()), []),
    ],
)
def test_positions(forward, expected):
    assert widened(forward, torch.randint(8, (8, 8))) == expected


def route(model, x, choose):
    hidden = model.first(x)
    return model.third(hidden) * model.table(choose(model.second(hidden)))


def residual(model, x):
    x = x + model.first(x)
    return model.table((x + model.second(x)).argmax(1))


def quantise(model, x, distances):
    z = model.first(x)
    codes = model.table(distances(z, model.table.weight).argmin(1))
    return model.second(z + (codes - z).detach())


def expanded_distances(z, codes):
    return z.square().sum(1, keepdim=True) - 2 * z @ codes.t() + codes.square().sum(1)


def hard_attention(model, x):
    scores = model.first(x)
    return (scores == scores.amax(1, keepdim=True)) * model.second(x)


def written_out_softmax(model, x):
    scores = model.first(x)
    weights = (scores - scores.max(1, keepdim=True).values).exp()
    return model.second(weights / weights.sum(1, keepdim=True))


def accuracy(model, x):
    logits = model.first(x)
    return logits, (logits.argmax(1) == 0).float().mean(), logits.topk(2), logits.max(1).indices


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: route(m, x, lambda s: s.softmax(1).topk(1).indices[:, 0]), ["second"]),
        (lambda m, x: route(m, x, lambda s: s.argsort()[:, 0]), ["second"]),
        (lambda m, x: route(m, x, lambda s: s.max(1).indices), ["second"]),
        (lambda m, x: route(m, x, lambda s: s.kthvalue(2).indices), ["second"]),
        (lambda m, x: m.second(m.first(x)).topk(2).values, ["second"]),
        (lambda m, x: (m.first(x) + m.second(x)).sort().values, ["first", "second"]),
        (lambda m, x: F.gumbel_softmax(m.first(x), hard=True), ["first"]),
        (lambda m, x: m.table(m.conv(x[:1]).argmax(0)), ["conv"]),
        (lambda m, x: quantise(m, x, expanded_distances), ["step"]),
        (lambda m, x: quantise(m, x, torch.cdist), ["first"]),
        (residual, ["second"]),
        (hard_attention, ["first"]),
        (accuracy, []),
        (written_out_softmax, []),
        (lambda m, x: m.second(F.max_pool1d(m.conv(x[:1]).relu(), 2).t()), []),
        (lambda m, x: m.second(m.first(x).max(0).values), []),
        (lambda m, x: m.second(m.first(x).amax(0)) + m.third(x).max(), []),
        (lambda m, x: m.first(x) + torch.zeros_like(m.second(x).argmax(1)), []),
    ],
)
def test_choices(forward, expected):
    assert widened(forward, torch.randn(8, 8)) == expected


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("chooses_inside", [False, True])
def test_a_recomputed_router_has_the_dtype_of_the_original(reentrant, chooses_inside):
    def forward(model, x):
        def scores(hidden):
            gates = model.second(F.dropout(hidden)).softmax(1)
            return gates.topk(2).values if chooses_inside else gates

        gates = checkpoint(scores, model.first(x), use_reentrant=reentrant)
        return gates if chooses_inside else gates.topk(2).values

    assert widened(forward, torch.randn(8, 8)) == ["second", "second"]


def test_far_positions_train_as_in_fp32():
    def scenario(wrap):
        model, opt = sgd(Layers())
        step = wrap(textbook(model, opt, lambda i, y: F.mse_loss(rotary(model, i), y)))
        step(torch.arange(4000, 4016), torch.randn(16, 8))
        return model.first.weight.grad

    both_ways(scenario, 0.02, dtype=BF16)


def test_a_router_with_near_ties_picks_as_in_fp32_without_a_backward():
    model, x = Layers(), torch.randn(64, 8)
    nn.init.normal_(model.first.weight, std=0.005)
    nn.init.constant_(model.first.bias, 4.0)

    @torch.no_grad()
    def evaluate(x):
        chosen = model.first(x).argmax(1)
        return chosen, model.second(model.table(chosen))

    assert_same(eager(evaluate, dtype=BF16)(x)[0], evaluate(x)[0])
