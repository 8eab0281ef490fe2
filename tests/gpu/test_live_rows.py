"""Padded batches on a GPU: the flash kernel with cumulative lengths, and CUDA graphs."""

import pytest
import torch
from cuda_support import graph_replays, needs_sm80
from padded import Transformer, causal, cross_entropy, is_packed, padded, step_of, training
from support import BF16, FP16, assert_same, both_ways, eager, nodes

import amppass
from amppass.runtime import row_planner


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(row_planner, "MIN_GPU_SECONDS", 0.0)


def make():
    return Transformer(1).cuda()


def on_gpu(*lengths, side="right"):
    return [[x.cuda() for x in padded(length, side=side)] for length in lengths]


@needs_sm80
@pytest.mark.parametrize("hides", ["future", "padding", "all but a window"])
def test_attention_runs_on_packed_sequences(hides):
    def loss_of(model, tokens, mask, labels):
        sees = {"future": causal(mask), "padding": mask[:, None, None]}.get(
            hides, causal(mask).triu(-2)
        )
        return cross_entropy(model.head(model.hidden(tokens, sees))[:, :-1], labels[:, 1:])

    def batches():
        return on_gpu(11) + on_gpu(11, side="left")

    assert is_packed(both_ways(training(loss_of, batches, make), 0.01, dtype=FP16, loss_scale=8.0))


def test_in_fp32_the_attention_stays_padded():
    step = both_ways(training(batches=lambda: on_gpu(11), make=make), 1e-4)
    assert not nodes(step.graph, "packed_attention") and step.explain().share_skipped > 0.3


@needs_sm80
def test_the_backward_pass_drops_the_weights_that_the_forward_has_dropped():
    def step(v, mask):
        v = v.detach().requires_grad_()
        scaled = (v @ torch.eye(16, device="cuda"))[:, None]
        zeros = torch.zeros_like(scaled)
        out = torch.nn.functional.scaled_dot_product_attention(
            zeros, zeros, scaled, causal(mask), 0.5
        )
        total = (out[:, 0] * mask[..., None]).sum()
        return total.detach(), *torch.autograd.grad(total, v)

    compiled, (_, mask, _) = eager(step, dtype=FP16, loss_scale=None), on_gpu(11)[0]
    total, gradient = compiled(v := torch.rand(4, 11, 16, device="cuda"), mask)
    # The total is linear in v, so this holds only if both passes have drawn alike.
    assert_same((gradient * v).sum(), total, 0.005)
    assert is_packed(compiled)


@pytest.mark.slow
@needs_sm80
def test_counts_of_rows_share_a_few_cuda_graphs():
    def scenario(wrap):
        model = make()
        step = wrap(step_of(model))
        return [step(*batch).clone() for batch in 3 * on_gpu(11, 11)]

    step = both_ways(
        scenario, 0.02, backend="inductor", mode="reduce-overhead", dtype=BF16, audit=False
    )
    batch = on_gpu(11)[0]
    assert [graph_replays(step, batch) for _ in range(3)][-1] == 1
    assert is_packed(step) and step.trace_count == 1


def test_a_small_step_does_not_wait_for_its_counts(monkeypatch):
    monkeypatch.undo()
    step = amppass.compile(step_of(make()), backend="eager")
    step(*on_gpu(11)[0])
    assert not step.explain().share_skipped
