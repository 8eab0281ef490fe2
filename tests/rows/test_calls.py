"""Skipped rows from call to call, and together with the other options."""

import pytest
import torch
from padded import (
    IGNORED,
    Transformer,
    causal,
    cross_entropy,
    dense,
    is_packed,
    padded,
    step_of,
    training,
)
from support import BF16, FP16, FP32, assert_same, both_ways, eager, nodes, peak_bytes, weights

import amppass
from amppass.passes.chunks import logits as chunking
from amppass.passes.rows.probe import Probe
from amppass.runtime import row_planner
from amppass.runtime.state import PATIENCE


def with_few_labels(count):
    tokens, mask, labels = padded(11)
    labels[:], labels[0, 11 - count :] = IGNORED, 1
    return tokens, mask, labels


def summed(model, tokens, mask, labels):
    logits = model.head(model.hidden(tokens, causal(mask)))
    return cross_entropy(logits, labels, reduction="sum") / 10


def one_layer(**sizes):
    return Transformer(1, **sizes)


def test_no_count_of_rows_needs_another_trace():
    def batches():
        return [padded(11), with_few_labels(0), with_few_labels(1), dense(11), padded(11)]

    step = both_ways(training(summed, batches, one_layer), 1e-4)
    assert step.trace_count == 1 and is_packed(step)


def test_inductor_compiles_once_in_bf16_while_lengths_and_counts_change():
    def batches():
        return [padded(11), padded(14), padded(9, side="left"), with_few_labels(0), padded(40)]

    model, twin = one_layer(), one_layer()
    twin.load_state_dict(model.state_dict())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, twin)]

    def train(net, optimizer, *batch):
        (loss := summed(net, *batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step, start = amppass.compile(train, dtype=BF16), weights(model)
    for batch in batches():
        assert_same(step(model, optimizers[0], *batch), train(twin, optimizers[1], *batch), 0.02)
    moved = [
        torch.cat([(p - old).flatten() for p, old in zip(weights(x), start, strict=True)])
        for x in (model, twin)
    ]
    assert_same(*moved, 0.03)
    assert is_packed(step) and step.trace_count == 2 and step._runner.variants.retrace_count == 1


def test_dense_batches_run_whole_and_are_soon_counted_rarely(monkeypatch):
    counted, call = [], Probe.__call__
    monkeypatch.setattr(Probe, "__call__", lambda *args: counted.append(None) or call(*args))
    step, interval = eager(step_of(Transformer(0)), audit=False), row_planner.INTERVAL
    for _ in range(interval - PATIENCE):
        step(*dense(11))
    assert len(counted) == row_planner.WATCHED - PATIENCE and not step.explain().share_skipped
    step(*padded(11))
    assert step.explain().share_skipped > 0.3 and step.state_dict()["calls_without_dead_rows"] == 0


def test_a_step_in_which_no_row_can_die_counts_none(monkeypatch):
    monkeypatch.delattr(Probe, "__call__")
    step = eager(step_of(one_layer(), lambda model, x: model.hidden(x).square().mean()))
    step(dense(11)[0])
    assert "rows" not in [each.role for each in step.graph.meta["signature"].inputs]


def test_a_resume_is_exact_while_padded_and_dense_batches_alternate():
    batches = [padded(11), *(dense(11) for _ in range(PATIENCE + 2)), padded(11)]

    def run(stop):
        torch.manual_seed(0)
        model, packed = one_layer(), []
        step = eager(step_of(model), dtype=BF16, audit=False)
        for call, batch in enumerate(batches):
            if call == stop:
                saved, step = step.state_dict(), eager(step_of(model), dtype=BF16, audit=False)
                step.load_state_dict(saved)
            step(*batch)
            packed.append(is_packed(step))
        return weights(model), packed

    assert_same(run(3), want := run(None))
    assert want[1] == [True] * (PATIENCE + 1) + [False, False, True]


def test_a_window_of_padded_batches():
    batches, model = [padded(11) for _ in range(2)], one_layer()
    (sum(summed(model, *batch) for batch in batches) / 2).backward()
    want = [p.detach() - 0.1 * p.grad for p in model.parameters()]
    step = eager(step_of(model, summed), accumulation_steps=2)
    for batch in batches:
        step(*batch)
        assert is_packed(step)
    assert_same(weights(model), want, 1e-5)


def test_fp16_with_a_loss_scale_and_an_audit_in_each_call():
    step = both_ways(training(make=one_layer), 0.01, dtype=FP16, loss_scale=64.0, audit=1)
    assert is_packed(step) and not step.state_dict()["repairs"]


def test_an_overflow_in_a_live_row_is_found():
    model, (tokens, mask, labels) = one_layer(), padded(11)
    model.tokens.weight.data[tokens[0, -1]] = 1e5
    step = eager(step_of(model), dtype=FP16, loss_scale=1.0, audit=False)
    step(tokens, mask, labels)
    assert step.skipped and "model.blocks.0.mlp.0#1" in step.state_dict()["widened"]


@pytest.mark.parametrize("size", [(0, 11), (1, 11), (4, 1), (1, 1)])
def test_a_batch_with_one_sequence_or_token_or_none(size):
    def batches():
        return [[x[: size[0], : size[1]] for x in padded(11, side="left")]]

    both_ways(training(summed, batches, one_layer), 1e-4)


def test_a_bad_label_still_raises():
    step, (tokens, mask, labels) = eager(step_of(one_layer())), padded(11)
    with pytest.raises(IndexError, match="got 99"):
        step(tokens, mask, labels.where(labels < 0, 99))


def test_fp8_gets_rows_in_sixteens():
    scenario = training(batches=lambda: [padded(64)], make=lambda: one_layer(width=128))
    step = both_ways(scenario, 0.1, dtype=BF16, fp8=True, audit=False)
    assert nodes(step.graph, "scaled_mm") and is_packed(step)
    roles = step.graph.meta["signature"].inputs
    given = zip(roles, step.graph.inputs_for(*padded(64)), strict=True)
    lengths = [len(x) for each, x in given if each.name.startswith("rows")]
    assert len(lengths) == 2 and all(length % 16 == 0 for length in lengths)


def test_a_budget_holds_for_padded_and_dense_batches():
    model = Transformer(4, width=64)
    free, tight = (eager(step_of(model), audit=False, memory_budget=x) for x in (None, 0.6))
    batches = padded(128, 8), dense(128, 8)
    for batch in batches:
        free(*batch)
    most = peak_bytes(lambda: free(*batches[1]))
    for batch in batches:
        tight(*batch)
        assert peak_bytes(lambda batch=batch: tight(*batch)) < 0.65 * most


def test_packing_saves_the_memory_of_the_padding():
    step, batches = (
        eager(step_of(Transformer(width=64)), audit=False),
        (dense(128, 8), padded(128, 8)),
    )
    peaks = []
    for batch in batches:
        step(*batch)
        peaks.append(peak_bytes(lambda batch=batch: step(*batch)))
    assert peaks[1] < (batches[1][1].float().mean() + 0.1) * peaks[0]


@pytest.mark.parametrize("shifts", [False, True])
def test_logits_stay_in_chunks_when_an_accuracy_reads_other_rows(monkeypatch, shifts):
    monkeypatch.setattr(chunking, "MIN_BYTES", 0)
    monkeypatch.setattr(chunking, "MIN_ROWS", 4)
    monkeypatch.setattr(chunking, "_extra_seconds", lambda *_: 0)

    def loss_of(model, tokens, mask, labels):
        logits = model.head(model.hidden(tokens, causal(mask)))
        right = ((logits.argmax(-1) == tokens) * mask).sum()
        return cross_entropy(
            *((logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels))
        ), right

    step = both_ways(training(loss_of, make=lambda: one_layer(words=300)), 1e-4)
    assert is_packed(step) and len(nodes(step.graph, "call")) == 1


def test_a_packed_graph_can_be_saved_and_called(tmp_path):
    model, batch = one_layer(), padded(11)
    step = eager(lambda *batch: model(*batch).detach(), dtype=FP32)
    step(*padded(11))
    torch.save((step.graph, step.graph.inputs_for(*batch)), tmp_path / "step.pt")
    graph, inputs = torch.load(tmp_path / "step.pt", weights_only=False)
    assert "packed_attention" in graph.code and "packed_attention" in step.traces["rows"].code
    assert_same(graph(*inputs)[0], model(*batch).detach(), 1e-5)
