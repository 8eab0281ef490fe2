"""Sizes that change between calls, or depend on data."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, backends, both_ways, changes, mlp, sgd, textbook, weights
from torch import nn

from amppass import _torch

LENGTHS = (5, 9, 6, 13, 8, 11)
USES = {
    "python_arithmetic": lambda x: (
        x / math.sqrt(x.shape[1]) * x.size(1) ** -0.5,
        x.numel() // 2,
        1 / x.shape[1],
    ),
    "len": lambda x: (x[0].sum() / len(x[0]), len(x[0]), int(x.shape[1]), x.shape),
    "text": lambda x: f"{x.shape[1]} tokens, {x.shape[1]:03d}, {tuple(x.shape)}",
    "factories": lambda x: (
        torch.ones(x.shape[1], x.shape[1]).tril() @ x[0] + torch.arange(x.shape[1])[:, None]
    ),
    "constructors": lambda x: (
        torch.tensor(x.shape[1]),
        torch.tensor(x.shape),
        torch.full((2,), x.shape[1]),
    ),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, :-1], x[:, : x.shape[1] // 2]], 1),
    "min": lambda x: x[:, : min(x.shape[1], 100)].mean(1),
    "in_place": lambda x: (x[:, 1:].mul_(2), x),
    "padding": lambda x: F.pad(x, (0, 0, 0, 20 - x.shape[1])),
}


@pytest.mark.parametrize("use", USES)
def test_a_size_that_changes_becomes_symbolic(use):
    def scenario(wrap):
        step = wrap(USES[use])
        return [step(torch.randn(2, length, 4)) for length in LENGTHS]

    assert both_ways(scenario).trace_count == 2


def test_what_the_trace_assumes_of_a_size_is_guarded():
    def scenario(wrap):
        step = wrap(lambda x, y: (x + y if len(x) > 7 else x * y).squeeze())
        sizes = [(3, 3), (4, 4), (9, 9), (5, 5), (1, 1), (6, 1), (0, 0), (12, 12)]
        return [step(torch.randn(a, 2), torch.randn(b, 2)) for a, b in sizes]

    assert both_ways(scenario).trace_count == 6


def test_any_layout_of_a_changing_input():
    def scenario(wrap):
        step = wrap(lambda x: x.reshape(-1) * 2)
        return [
            step(x) for n in LENGTHS for x in (torch.randn(3, n + 1)[:, 1:], torch.randn(n, 3).t())
        ]

    assert both_ways(scenario).trace_count <= 3


@backends
def test_an_int_that_changes_can_be_a_size_or_an_index(backend):
    def scenario(wrap):
        table = torch.randn(20, 3)
        step = wrap(lambda n: (table[:n].sum(0) + table[n], torch.arange(n) * n))
        return [step(n) for n in LENGTHS]

    assert both_ways(scenario, backend=backend).trace_count == 2


@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [(FP16, 0.02, {"loss_scale": 256.0}), (BF16, 0.08, {"backend": "inductor"})],
)
def test_attention_over_changing_batches_and_lengths(dtype, tolerance, options):
    def scenario(wrap):
        layer, opt = sgd(nn.MultiheadAttention(8, 2, batch_first=True))
        start = weights(layer)

        def loss_fn(x, padding):
            return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0].sin().mean()

        step = wrap(textbook(layer, opt, loss_fn))
        for size, length in zip((2, 3, 5, 4, 2, 7), LENGTHS, strict=True):
            step(torch.randn(size, length, 8), torch.arange(length).expand(size, -1) > 3)
        return changes(layer, start)

    assert both_ways(scenario, tolerance, dtype=dtype, **options).trace_count == 2


def routed(experts, x):
    out = torch.zeros(len(x), 4)
    for index, expert in enumerate(experts):
        (rows,) = torch.where((x[:, 0] > 0) == bool(index))
        if rows.numel() > 0:
            out.index_add_(0, rows, expert(x[rows]))
    return out


DEPENDS_ON_DATA = {
    "mask": lambda m, x, y: F.mse_loss(m[0](x[x[:, 0] > 0]), y[x[:, 0] > 0]),
    "masked_select": lambda m, x, y: m[0](x).masked_select(y > 0).square().mean(),
    "count": lambda m, x, y: (kept := m[0](x)[y > 0]).sum() / max(len(kept), 1),
    "experts": lambda m, x, y: F.mse_loss(routed(m, x), y),
    "unique": lambda m, x, y: m[0](x[y.argmax(1).unique()]).square().mean(),
    "assignment": lambda m, x, y: y.clone().index_put_((y > 0,), m[0](x)[y > 0]).square().mean(),
    "trimmed": lambda m, x, y: m[0](x[: (y > 0).sum().item() // 8 + 2]).square().mean(),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "eager") for name in DEPENDS_ON_DATA), ("experts", "inductor")]
)
def test_sizes_that_depend_on_data(name, backend):
    def scenario(wrap):
        models, opt = sgd(nn.ModuleList([mlp(), mlp()]))
        start = weights(models)
        step = wrap(textbook(models, opt, lambda x, y: DEPENDS_ON_DATA[name](models, x, y)))
        losses = [
            step(torch.randn(16, 8), torch.randn(16, 4) + shift)
            for shift in (0, 1, -1, 0.5, -0.5, 2)
        ]
        return torch.stack(losses), changes(models, start)

    assert both_ways(scenario, 0.02, dtype=FP16, loss_scale=64.0, backend=backend).trace_count <= 2


def test_a_loop_over_chunks_is_traced_again_only_when_their_number_changes():
    def scenario(wrap):
        step = wrap(lambda x: [x[i : i + 8].sum() for i in range(0, len(x), 8)])
        return [step(torch.randn(n)) for n in (11, 12, 14, 13, 19, 22, 20)]

    assert both_ways(scenario).trace_count == 3


def test_noise_whose_size_follows_from_a_length():
    def scenario(wrap):
        @wrap
        def step(x):
            size = 5 / torch.sqrt(torch.tensor(x.numel()))
            return torch.zeros_like(x).uniform_(-size, size), torch.zeros_like(x).normal_(0, size)

        return [step(torch.randn(n)) for n in LENGTHS]

    assert both_ways(scenario).trace_count == 2


TWO_COUNTS = {
    "masks": lambda h, a, b: h[a].mean() - h[b].mean(),
    "nonzero": lambda h, a, b: h[a.nonzero()].mean() * len(b.nonzero()),
    "unique": lambda h, a, b: h.mean() * len(a.unique()) / len(b.unique()),
}


@pytest.mark.parametrize("use", TWO_COUNTS)
@pytest.mark.parametrize("lengths", [(8, 8, 8), LENGTHS])
def test_two_masks_of_one_shape_have_counts_of_their_own(use, lengths):
    def scenario(wrap):
        def step(x, rank):
            h = x * weight
            loss = TWO_COUNTS[use](h, rank < 2, -rank < 2)
            return loss.detach(), torch.autograd.grad(loss, weight)

        weight, step = torch.randn(3, requires_grad=True), wrap(step)
        return [step(torch.randn(n, 3), torch.randperm(n)) for n in lengths]

    both_ways(scenario)


ON_MASKED_ROWS = {
    "smooth_l1": lambda a, b: F.smooth_l1_loss(a, 2 * a.detach()) + F.huber_loss(b, b.detach() + 1),
    "attention": lambda a, b: F.scaled_dot_product_attention(
        *(x[None, None] for x in (a, b, b))
    ).sum(),
    "cdist": lambda a, b: torch.cdist(a, b).sum(),
}


def on_masked_rows(name):
    def scenario(wrap):
        def step(x, score):
            h = x @ weight
            loss = ON_MASKED_ROWS[name](h[score > 0], h[-score > 0])
            return loss.detach(), torch.autograd.grad(loss, weight)

        weight, step = torch.eye(4, requires_grad=True), wrap(step)
        return [step(torch.randn(16, 4), torch.arange(16) - n) for n in (4.5, 9.5)]

    return scenario


def test_a_mean_loss_over_masked_rows_compiles(caplog):
    both_ways(on_masked_rows("smooth_l1"), backend="inductor")
    assert "op by op" not in caplog.text


def test_two_counts_stay_apart_after_a_branch_has_fixed_them(graphs):
    both_ways(on_masked_rows("attention"), 0.03, dtype=BF16, backend="inductor")


def test_masked_rows_that_inductor_cannot_compile_run_op_by_op(caplog, monkeypatch):
    def fail(*_):
        raise ValueError("the cause")

    monkeypatch.setattr(_torch, "inductor_compile", fail)
    both_ways(on_masked_rows("cdist"), backend="inductor")
    assert re.search("(?s)the cause.*op by op", caplog.text)


def test_a_stand_in_has_the_type_that_it_stands_for():
    table = [1.0] * 50

    def kinds(x, i):
        values = x, 2 * x, i, i / 2, x.sum().item(), len(x), len(x) / 2, len(x) > 1, table, "%d"
        made = type("Made", (), {})
        return (
            [type(value).__name__ for value in values],
            [[isinstance(value, kind) for kind in (int, float, bool)] for value in values],
            (type(x) is torch.Tensor, type(i) is int, type(made) is type, made.__module__),
        )

    def scenario(wrap):
        step = wrap(kinds)
        return [step(torch.ones(i), i) for i in (2, 3, 4)]

    assert both_ways(scenario).trace_count == 2
