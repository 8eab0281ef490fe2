"""Rows that the step never uses are left out, and nothing else changes."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, both_ways, eager, nodes, sgd, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

TOKENS, WIDTH = 6, 8


def training(model, loss_of, wrap, dtype=FP32):
    _, opt = sgd(model)

    @wrap
    def step(x):
        opt.zero_grad()
        loss = loss_of(x)
        loss.backward()
        opt.step()
        return loss.detach()

    losses = [step(torch.randn(3, TOKENS, WIDTH).to(dtype)) for _ in range(2)]
    return losses, weights(model), [p.grad for p in model.parameters()]


def largest_matmul(graph):
    calls = nodes(graph, "mm") + nodes(graph, "addmm")
    shapes = torch.fx.Interpreter(graph, garbage_collect_values=False)
    with torch.no_grad():
        shapes.run(*graph.meta["inputs"])
    return max(max(shapes.env[arg].shape) for call in calls for arg in call.args[-2:])


def block():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 9), nn.GELU(), nn.Linear(9, WIDTH))


PICKS = {
    "first": lambda h: h[:, 0],
    "last": lambda h: h[:, -1, :],
    "tail": lambda h: h[:, -2:],
    "middle": lambda h: h.transpose(0, 1)[2:5],
    "merged": lambda h: h.flatten(1)[:, :WIDTH].view(3, WIDTH),
}


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("wrapped", ["plain", "dropout", "native dropout", "checkpoint"])
def test_only_the_rows_that_are_read_are_computed(pick, wrapped, graphs):
    def scenario(wrap):
        model = block()
        run = {
            "plain": model,
            "dropout": lambda x: F.dropout(model(x), 0.3),
            "native dropout": lambda x: torch.native_dropout(model(x), 0.3, True)[0],
            "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
        }[wrapped]
        return training(model, lambda x: PICKS[pick](x + run(x)).square().mean(), wrap)

    both_ways(scenario, backend="inductor")
    # A slice of a dimension that holds other axes too is not followed.
    assert largest_matmul(graphs[0]) == (3 * TOKENS if pick == "merged" else 9)


ROW_WISE = [
    lambda h, w: h @ w,
    lambda h, w: F.linear(h.transpose(0, 1), w, w[0]).transpose(0, 1),
    lambda h, w: F.layer_norm(h, [WIDTH], w[0], w[1]),
    lambda h, w: h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1) * w[0],
    lambda h, w: h.relu() + F.silu(h) * w[:TOKENS],
    lambda h, w: torch.where(h > 0, h.tanh(), h / w.exp()[0]),
    lambda h, w: h.sum(-1).unsqueeze(-1).expand_as(h) * w[0] + 1,
]
MIXING = [
    lambda h, w: h + h.mean(1, keepdim=True) * w[0],
    lambda h, w: h + h.sum((0, 1)) * w[0] / 10,
    lambda h, w: F.layer_norm(h, [TOKENS, WIDTH], w[:TOKENS]),
    lambda h, w: (h.mT @ w[:TOKENS, :TOKENS]).mT,
    lambda h, w: (h.reshape(TOKENS, 3, WIDTH) @ w).reshape(2, 9, WIDTH).reshape(h.shape),
    lambda h, w: h + (h @ w).softmax(1),
    lambda h, w: h + h[:, :1] @ w,
]


@pytest.mark.parametrize("seed", range(24))
def test_any_chain_of_ops_trains_as_it_does_plainly(seed, graphs):
    choose = random.Random(seed)
    ops = [choose.choice(2 * ROW_WISE + MIXING) for _ in range(5)]
    ops.insert(choose.randrange(3, 6), ROW_WISE[seed % 2])
    picks = [*PICKS.values(), lambda h: h[1], lambda h: h[..., 1:3]]
    picks = choose.sample(picks, choose.choice([1, 1, 1, 2]))

    def scenario(wrap):
        model = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 3 for _ in ops)

        def loss_of(h):
            for op, w in zip(ops, model, strict=True):
                h = op(h, w)
            return sum(pick(h).sin().mean() for pick in picks)

        # In fp32, some chains amplify the rounding beyond any useful tolerance.
        return training(model.double(), loss_of, wrap, torch.float64)

    both_ways(scenario, 1e-9, backend="inductor")


def test_a_tensor_that_is_returned_keeps_all_its_rows(graphs):
    def scenario(wrap):
        model, kept = block(), {}

        def loss_of(x):
            hidden = model(x)
            kept["hidden"] = hidden.detach()
            return hidden[:, 0].square().mean()

        return training(model, loss_of, wrap), kept

    both_ways(scenario, backend="inductor")


READERS = {
    "attention": lambda p: F.scaled_dot_product_attention(*[p[:, None]] * 3),
    "complex": lambda p: torch.view_as_complex(p.unflatten(-1, (-1, 2))).abs(),
    "dropout": lambda p: F.dropout(p, 0.5),
    "group norm": lambda p: F.group_norm(p.contiguous(), 2),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_slice_keeps_its_layout_and_its_base(reader, is_kept, graphs):
    def scenario(wrap):
        model, kept = nn.Linear(WIDTH, WIDTH), {}

        def loss_of(x):
            hidden = model(x).transpose(1, 2)
            part = hidden[:1]
            if is_kept:
                kept.update(whole=hidden.detach(), part=part.detach())
            return READERS[reader](part.transpose(1, 2)).sin().sum()

        result = training(model, loss_of, wrap)
        return result, len({x.untyped_storage().data_ptr() for x in kept.values()})

    both_ways(scenario, 1e-4, backend="inductor")


def test_an_empty_operand(graphs):
    def scenario(wrap):
        model = nn.Linear(WIDTH, WIDTH)
        empty = model.weight[:0].detach()
        return training(model, lambda x: (x[..., :0] @ empty + model(x))[:, 0].sin().sum(), wrap)

    both_ways(scenario, backend="inductor")


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_in_16_bits_it_gives_what_the_whole_graph_gives(dtype, graphs):
    runs = []
    for backend in ("eager", "inductor"):
        torch.manual_seed(0)
        model = block()
        runs.append(
            training(
                model,
                lambda x, model=model: model(x)[:, 0].square().mean(),
                lambda step, b=backend: eager(step, backend=b, dtype=dtype, loss_scale=64.0),
            )
        )
    assert_same(runs[1], runs[0], torch.finfo(dtype).eps)
    assert largest_matmul(graphs[0]) == 9


def test_an_encoder_with_a_class_token_compiles():
    def scenario(wrap):
        model = nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0.0, batch_first=True)
        return training(model, lambda x: model(x)[:, 0].sin().mean(), wrap)

    both_ways(scenario, 1e-4, backend="inductor", dtype=FP32)
