"""Random chains of ops on padded batches train as they do in plain PyTorch.

`AMPPASS_ROW_MODELS=500` tries more of them.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from padded import (
    IGNORED,
    WORDS,
    attend,
    attend_by_matmuls,
    causal,
    cross_entropy,
    padded,
    training,
)
from support import both_ways
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


def qkv(h, w):
    return torch.cat([h @ w, h @ w.T, h], -1)


# Each takes the hidden states, a weight and the mask.
ROW_WISE = [
    lambda h, w, m: h @ w,
    lambda h, w, m: F.linear(h.transpose(0, 1), w, w[0]).transpose(0, 1),
    lambda h, w, m: F.layer_norm(h, [WIDTH], w[0], w[1]),
    lambda h, w, m: F.rms_norm(h, [WIDTH], w[0]),
    lambda h, w, m: h / (h @ w + w[0]).norm(dim=-1, keepdim=True),
    lambda h, w, m: h + torch.arange(h.shape[1]).sin()[:, None] * w[0],
    lambda h, w, m: h + torch.arange(len(h)).cos()[:, None, None] * w[0],
    lambda h, w, m: torch.cat([-h[..., 4:], h[..., :4]], -1) * F.silu(h @ w),
    lambda h, w, m: torch.stack(h.chunk(2, -1), -1).flatten(2).softmax(-1) @ w,
    lambda h, w, m: F.dropout(h @ w, 0.3),
    lambda h, w, m: (h @ w) * m[..., None],
    lambda h, w, m: torch.where(m[..., None], h @ w, h.tanh()),
    lambda h, w, m: (h @ w).masked_fill(~m[..., None], 0) + w[0],
    lambda h, w, m: (h.unflatten(-1, (2, 4)) @ w[:4, :4]).flatten(2),
    lambda h, w, m: (w @ h.flatten(0, 1).T).T.reshape(h.shape),
    lambda h, w, m: h + checkpoint(lambda x: (x @ w).tanh(), h, use_reentrant=False),
    lambda h, w, m: h + attend(qkv(h, w), causal(m)),
    lambda h, w, m: h + attend(qkv(h, w), m[:, None, None]),
    lambda h, w, m: h + attend(qkv(h, w), causal(m).triu(-2)),
    lambda h, w, m: h + attend(qkv(h, w), is_causal=True),
    lambda h, w, m: h + attend(qkv(h, w), torch.zeros(()).double().where(causal(m), -1e9)),
    lambda h, w, m: h + attend(qkv(h, w), causal(m), dropout_p=0.2),
    lambda h, w, m: h + attend_by_matmuls(qkv(h, w), causal(m), "filled", w[0])[0],
    lambda h, w, m: h + attend_by_matmuls(qkv(h, w), m[:, None, None], "capped", w[0])[0],
    lambda h, w, m: h + attend_by_matmuls(qkv(h, w), m[:, None, None], "biased", w[0])[0],
]
MIXING = [
    lambda h, w, m: h + attend(qkv(h, w)),
    lambda h, w, m: h * attend_by_matmuls(qkv(h, w), causal(m), "filled", w[0])[1].std(),
    lambda h, w, m: h + h.mean(1, keepdim=True) @ w,
    lambda h, w, m: h + (h * m[..., None]).sum(1, keepdim=True) @ w / 9,
    lambda h, w, m: h + (h @ w).sum((0, 1)) / 50,
    lambda h, w, m: h + (h @ w).cumsum(1) / 9,
    lambda h, w, m: h + (h @ w).roll(1, 1),
    lambda h, w, m: h + (h @ w).softmax(1),
    lambda h, w, m: h + (h @ w)[:, :1],
    lambda h, w, m: h + F.pad((h @ w)[:, :-1], (0, 0, 1, 0)),
    lambda h, w, m: torch.cat([(h @ w)[:, 2:], h[:, :2]], 1),
    lambda h, w, m: torch.cat([part @ w for part in h.split([2, h.shape[1] - 2], 1)[::-1]], 1),
    lambda h, w, m: (h @ w).reshape(h.shape[1], -1, WIDTH).transpose(0, 1),
    lambda h, w, m: h + (h @ w).flip(0),
]
# Each takes the logits, the tokens, the mask and the labels.
LOSSES = [
    lambda z, x, m, y: cross_entropy(z, y, reduction="sum") / 9,
    lambda z, x, m, y: cross_entropy(z[:, :-1], y[:, 1:], reduction="sum") / 9,
    lambda z, x, m, y: F.cross_entropy(z.mT, y, reduction="sum", label_smoothing=0.1) / 9,
    lambda z, x, m, y: (cross_entropy(z, x, reduction="none") * m.flatten()).mean(),
    lambda z, x, m, y: (cross_entropy(z, y, reduction="none").view_as(m) * (x % 2)).mean(),
    lambda z, x, m, y: (z.logsumexp(-1) * (y != IGNORED)).sum(1).sin().mean(),
    lambda z, x, m, y: F.cross_entropy(z[:, 0], y[:, 1], reduction="sum"),
    lambda z, x, m, y: ((z * F.one_hot(x, WORDS)).sum(-1).sin() * m).mean(),
    lambda z, x, m, y: z.masked_fill(~m[..., None], -9).amax(1).sin().mul(x[:, :1] % 2).mean(),
    lambda z, x, m, y: z[:, -1].sin().mean(),
    lambda z, x, m, y: z[torch.arange(len(m)), m.sum(1) - 1].sin().mean(),
    lambda z, x, m, y: z.transpose(0, 1)[m.T].sin().sum() / 99,
]
METRICS = [
    lambda z, x, m, y: ((z.argmax(-1) == y) * (y != IGNORED)).sum(),
    lambda z, x, m, y: (z.softmax(-1).amax(-1) * m).sum(),
    lambda z, x, m, y: z[:, 1],
    lambda z, x, m, y: z * m[..., None],
    lambda z, x, m, y: z.mean(),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("AMPPASS_ROW_MODELS", 8))))
def test_any_model_gives_what_plain_pytorch_gives(seed):
    choose = random.Random(seed)
    ops = [choose.choice(3 * ROW_WISE + MIXING) for _ in range(4)]
    losses = choose.sample(LOSSES, choose.choice([1, 1, 2]))
    metrics = choose.sample(METRICS, choose.choice([0, 0, 1]))
    side, size = choose.choice(["right", "right", "left"]), choose.choice([1, 3, 3, 4])
    lengths = choose.choice([[9, 9], [9, 9], [9, 12, 7]])
    options = {"memory_budget": 10**9} if choose.random() < 0.3 else {}  # its lists have fillers

    def make():
        shapes = (WORDS, WIDTH), *[(WIDTH, WIDTH)] * len(ops), (WIDTH, WORDS)
        # In fp32, some chains amplify the rounding beyond any useful tolerance.
        return nn.ParameterList(torch.randn(shape).double() / 3 for shape in shapes)

    def loss_of(model, *batch):
        table, *middle, head = model
        h = F.embedding(batch[0], table)
        for op, w in zip(ops, middle, strict=True):
            h = op(h, w, batch[1])
        logits = h @ head
        return sum(each(logits, *batch) for each in losses), *(x(logits, *batch) for x in metrics)

    def batches():
        made = [padded(length, size, side) for length in lengths]
        tokens, mask, labels = made[-1]
        return [*made, (tokens, mask, torch.full_like(labels, IGNORED)), made[-1]]

    both_ways(training(loss_of, batches, make), 1e-8, audit=False, **options)
