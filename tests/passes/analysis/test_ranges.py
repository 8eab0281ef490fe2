"""Range analysis: its intervals hold the real values, and what cannot fit stays in fp32."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, both_ways, eager, nodes, sgd, textbook
from torch import fx, nn

import amppass

LOWEST = torch.finfo(FP32).min
MASK = torch.eye(4, dtype=torch.bool)


def analysed(fn, *args):
    step = eager(fn, dtype=FP16)
    step(*args)
    return step.traces["ranges"]


def range_of(graph):
    """The range of the first result."""
    return graph.graph.output_node().args[0][0].meta.get("range")


def kept(graph):
    return [n for n in graph.graph.nodes if n.meta.get("precision", "").startswith("fp32")]


def rms_norm(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x[None, None] for x in (q, k, v)), **options)[0, 0]


@pytest.mark.parametrize(
    ("fn", "low", "high"),
    [
        (lambda x: 3 * x.sigmoid() - 1, -1, 2),
        (lambda x: x.softmax(-1).sum(0), 0, 4),
        (lambda x: torch.cat([x.cos(), x.clamp(2, 5)]).t(), -1, 5),
        (lambda x: x.relu(), 0, math.inf),
        (lambda x: (x > 0) * torch.tensor([-7.0, 1, 2, 3]), -7, 3),
        (lambda x: torch.arange(10) + 1, 1, 10),
        (lambda x: F.one_hot(x.argmax(1), 4).float(), 0, 1),
        (lambda x: F.dropout(x.tanh(), 0.75), -4, 4),
        (lambda x: x.to(torch.uint8) / 255, 0, 1),
        (lambda x: x.to(torch.uint8) + 200, 0, 255),
        (lambda x: F.layer_norm(x, [4]), -2, 2),
        (lambda x: F.group_norm(x[None], 1), -4, 4),
        (lambda x: F.batch_norm(x, None, None, training=True), -2, 2),
        (lambda x: F.rms_norm(x, [4]), -2, 2),
        (rms_norm, -2, 2),
        (F.normalize, -1, 1),
        (lambda x: x.tanh() @ x.sigmoid(), -4, 4),
        (lambda x: attend(x, x, 5 * x.sigmoid()), 0, 5),
    ],
)
def test_worked_intervals(fn, low, high):
    got = range_of(analysed(fn, torch.rand(4, 4)))
    assert got[0] <= low and high <= got[1]
    assert got == pytest.approx((low, high), rel=0.06, abs=1e-3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1,
        lambda x: x.sigmoid() * MASK.float().cumsum(0) * x,
        lambda x: F.layer_norm(x, [4], x[0]),
        lambda x: F.batch_norm(x, x[0], x[1]),
        lambda x: 1 / x.tanh(),
        lambda x: rms_norm(x, eps=0.0),  # the squares may underflow
        lambda x: x / x.norm(dim=1).clamp_min(1e-12),  # divides columns by the norms of rows
        lambda x: x.sigmoid().view(torch.int32).view(FP32),
    ],
)
def test_what_is_unknown_has_no_range(fn):
    assert range_of(analysed(fn, torch.rand(4, 4))) is None


def test_a_range_holds_for_every_size_that_the_trace_takes():
    step = eager(lambda x: x.sigmoid().sum() + torch.arange(len(x)), dtype=FP16)
    for size in (3, 4):
        step(torch.zeros(size))
    result = step(torch.zeros(1000))
    low, high = range_of(step.traces["ranges"])
    assert step.trace_count == 2 and low == 0 and high >= result.max() == 1499


UNARY = [
    *(torch.sigmoid, torch.tanh, torch.sin, torch.relu, torch.abs, torch.neg, torch.exp, torch.erf),
    *(torch.sqrt, torch.rsqrt, torch.log, torch.log1p, torch.reciprocal, torch.floor, torch.tril),
    *(torch.square, torch.sign, torch.round, F.gelu, F.silu, F.relu6, F.leaky_relu, F.hardswish),
    *(F.normalize, F.dropout, rms_norm, torch.t),
    lambda x: x * -0.3,
    lambda x: 0.1 - x,
    lambda x: x * 1e30,
    lambda x: x**3,
    lambda x: x**-1.5,
    lambda x: 2**x,
    lambda x: x % 3,
    lambda x: x // 0.7,
    lambda x: x.clamp(-0.1, 20),
    lambda x: x.softmax(0),
    lambda x: x.log_softmax(0),
    lambda x: x.cumsum(1),
    lambda x: x.sort().values,
    lambda x: x.long().float(),
    lambda x: (x.to(torch.int8) * 3).float(),
    lambda x: x.half().float(),
    lambda x: x.masked_fill(MASK, LOWEST),
    lambda x: x.sum(0).expand(4, 4),
    lambda x: x.mean().expand(4, 4),
    lambda x: x.amin(1).expand(4, 4),
    lambda x: x.logsumexp(1).expand(4, 4),
    lambda x: x.argmax(1).expand(4, 4).float(),
    lambda x: F.pad(x, (1, 0), value=-2.5)[:, :4],
    lambda x: F.avg_pool2d(x[None], 3, 1, 1)[0],
    lambda x: F.layer_norm(x.tanh(), [4]),
    lambda x: torch.full_like(x, 0.1),
    lambda x: torch.linspace(-0.7, 9.1, 16).view(4, 4),
    lambda x: torch.arange(5, -11, -1.0).view(4, 4),
]
BINARY = [
    *(torch.add, torch.mul, torch.div, torch.maximum, torch.minimum, torch.mm, torch.pow),
    lambda x, y: torch.sub(x, y, alpha=-2),
    lambda x, y: torch.where(x > y, x, y),
    lambda x, y: torch.addmm(y, x, y, alpha=0.5, beta=-3),
    lambda x, y: torch.lerp(x, y, 0.3),
    lambda x, y: torch.cat([x, y])[2:6],
    lambda x, y: attend(x, x, y),
    lambda x, y: F.conv2d(x[None], y[None, None, :3, :3], padding=1)[0],
]


def random_program(rng, length):
    ops = rng.choices(UNARY + 2 * BINARY, k=length)
    operands = [rng.choices(range(4 + i), k=2 if op in BINARY else 1) for i, op in enumerate(ops)]

    def program(x, pixels):
        values = [x, pixels.float(), x.tanh(), x.sigmoid()]
        for op, picks in zip(ops, operands, strict=True):
            values.append(op(*(values[pick] for pick in picks)))
        return values

    return program


@pytest.mark.parametrize("seed", range(6))
def test_real_values_lie_in_their_intervals(seed):
    def inputs(scale):
        return torch.randn(4, 4) * scale, torch.randint(256, (4, 4), dtype=torch.uint8)

    graph = analysed(random_program(random.Random(seed), 80), *inputs(1))
    ranged = [node for node in graph.graph.nodes if "range" in node.meta]
    assert len(ranged) > 40
    specials = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, LOWEST])
    for scale in (1, 30, 1e-25, 1e25, specials.repeat(2).view(4, 4)):
        x, pixels = inputs(scale)
        given = {FP32: x, torch.uint8: pixels, torch.bool: MASK}
        run = fx.Interpreter(graph, garbage_collect_values=False)
        run.run(*(given[n.meta["val"].dtype] for n in graph.graph.find_nodes(op="placeholder")))
        for node in ranged:
            (low, high), value = node.meta["range"], run.env[node].double()
            assert not ((value < low) | (value > high)).any(), (node.format_node(), value)


@pytest.mark.parametrize(
    ("operand", "is_kept"),
    [
        (lambda x: torch.full_like(x, 1e6), True),
        (lambda x: 1e6 * x.sigmoid(), True),
        (lambda x: F.dropout(x.softmax(-1) * 1e5).t(), True),
        (lambda x: x.masked_fill(MASK, -1e9), True),
        (lambda x: x + (1 - x.abs()) * LOWEST, True),
        (lambda x: x + torch.tensor([0, 0, 7e4, 0]), True),
        (lambda x: torch.cat([x, torch.ones(100_000).sum().expand(1, 4)]), True),
        (lambda x: x.to(torch.uint8) * 300.0, True),
        (lambda x: 1e6 * F.layer_norm(x, [4]), True),
        (lambda x: 1e6 * x.clamp(0, 1), True),
        (lambda x: 6e4 * x.sigmoid(), False),
        (lambda x: 1e6 * x, False),
        (lambda x: 1e6 * x.sigmoid() / 1e3, False),
        (lambda x: x.clamp(-1e9, 1e9), False),
        (lambda x: x.clamp(-30, 20).exp(), False),
        (lambda x: x.masked_fill(MASK, -1e9).softmax(-1), False),
        (lambda x: x.masked_fill(MASK, -1e9).amax(0, keepdim=True), False),
        (lambda x: x.sigmoid() / (x.sigmoid().sum() + 1e-9), False),
        (lambda x: x.sigmoid().repeat(1, 20_000) @ x.tanh().repeat(20_000, 1), False),
    ],
)
def test_an_operand_that_is_known_not_to_fit(operand, is_kept):
    w = torch.randn(4, 4)
    graph = amppass.rewrite(lambda x: operand(x) @ w, torch.rand(4, 4), dtype=FP16)
    assert kept(graph) == (nodes(graph, "mm")[-1:] if is_kept else [])


@pytest.mark.parametrize(
    ("fn", "dtype", "count"),
    [
        (lambda x: (1e6 * x.sigmoid()) @ x, BF16, 0),
        (lambda x: x.masked_fill(MASK, LOWEST) @ x, BF16, 1),
        (lambda x: (300 * x.sigmoid()) @ (300 * x.tanh()), FP16, 1),
        (lambda x: torch.full((1, 1000), 10.0) @ torch.full((1000, 1), 10.0), FP16, 1),
        (lambda x: F.conv1d(torch.arange(100_000.0)[None], x[None, :1]), FP16, 1),
        (lambda x: F.linear(x, x, MASK[0] * -1e9), FP16, 1),
        (lambda x: torch.addmm(MASK * -1e9, x, x), FP16, 0),
        (lambda x: attend(x, x, x, attn_mask=MASK * -1e9), FP16, 0),
        (lambda x: attend(x, x, 1e6 * x.tanh()) @ x, FP16, 2),
    ],
)
def test_results_masks_and_other_ops(fn, dtype, count):
    step = eager(fn, dtype=dtype)
    step(torch.rand(4, 4))
    assert len(kept(step.traces["cast"])) == count


def test_a_large_operand_trains_as_in_fp32():
    def scenario(wrap):
        model, opt = sgd(nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 4)]))

        def loss_fn(x, y):
            return F.mse_loss(model[1](1e6 * x.sigmoid()) / 1e6 + model[0](x)[:, :4], y)

        step = wrap(textbook(model, opt, loss_fn))
        return [step(torch.randn(16, 8), torch.randn(16, 4)) for _ in range(3)]

    forward, backward = kept(both_ways(scenario, 5e-3, dtype=FP16).graph)
    assert forward.meta["precision"] == backward.meta["precision"]
    assert "an operand reaches 1e+06" in forward.meta["precision"]


def test_a_contrastive_loss_widens_nothing():
    model, opt = sgd()

    def loss_fn(x, y):
        scores = F.normalize(model(x)) @ F.normalize(y).t() / 0.01
        return (scores.logsumexp(1) - scores.diagonal()).mean()

    step = textbook(model, opt, loss_fn)
    assert not kept(amppass.rewrite(step, torch.randn(16, 8), torch.randn(16, 4), dtype=FP16))


def test_fp32_needs_no_ranges():
    graph = amppass.rewrite(torch.sigmoid, torch.randn(4), dtype=FP32)
    assert not any("range" in node.meta for node in graph.graph.nodes)
