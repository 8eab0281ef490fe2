"""Rows that a step ignores are skipped, in whichever way it does so. Rows that it reads are not."""

import pytest
import torch
import torch.nn.functional as F
from padded import (
    IGNORED,
    WIDTH,
    WRITTEN_OUT,
    Transformer,
    attend_by_matmuls,
    causal,
    cross_entropy,
    is_packed,
    padded,
    step_of,
    training,
)
from support import both_ways, eager, line_marked, nodes
from torch import nn
from torch.utils.checkpoint import checkpoint

TOLERANCE = 1e-4


def decoded(model, tokens, mask):
    return model.head(model.hidden(tokens, causal(mask)))


def encoded(model, tokens, mask):
    return model.head(model.hidden(tokens, mask[:, None, None]))


def classified(pooled, tokens):
    return F.cross_entropy(pooled, tokens[:, 0])


def shifted(model, tokens, mask, labels):
    return cross_entropy(decoded(model, tokens, mask)[:, :-1], labels[:, 1:])


def classes_second(model, tokens, mask, labels):
    return F.cross_entropy(decoded(model, tokens, mask).mT, labels, label_smoothing=0.1)


def without_a_mask(model, tokens, mask, labels):
    return cross_entropy(model.head(model.hidden(tokens, is_causal=True)), labels)


def in_a_window(model, tokens, mask, labels):
    return cross_entropy(model.head(model.hidden(tokens, causal(mask).triu(-2))), labels)


def in_a_window_both_ways(model, tokens, mask, labels):
    near = mask[:, None, None] & torch.ones(11, 11, dtype=torch.bool).triu(-2).tril(1)
    return cross_entropy(model.head(model.hidden(tokens, near)), labels)


def with_an_added_mask(model, tokens, mask, labels):
    added = (1.0 - mask[:, None, None].float()) * -10000.0
    return cross_entropy(model.head(model.hidden(tokens, added)), labels)


def packed_by_the_user(model, tokens, mask, labels):
    documents = (tokens % 4 == 0).cumsum(1)
    blocks = causal(mask) & (documents[:, None, :, None] == documents[:, None, None, :])
    return cross_entropy(model.head(model.hidden(tokens, blocks)), labels)


def weighted_by_a_mask(model, tokens, mask, labels):
    logits, weights = decoded(model, tokens, mask), (labels != IGNORED).float()
    losses = -logits.log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
    accuracy = ((logits.argmax(-1) == tokens) & mask).sum() / mask.sum()
    return (losses * weights).sum() / weights.sum(), accuracy


def with_a_loss_mask(model, tokens, mask, labels):
    losses = cross_entropy(decoded(model, tokens, mask), labels.clamp(min=0), reduction="none")
    return (losses.view(labels.shape) * (labels != IGNORED)).mean()


def gathered_by_labels(model, tokens, mask, labels):
    scores = decoded(model, tokens, mask).flatten(0, 1).log_softmax(-1)
    picked = scores.gather(1, labels.clamp(min=0).view(-1, 1)).view(labels.shape)
    return -picked.masked_fill(labels == IGNORED, 0).mean()


def with_one_hot_labels(model, tokens, mask, labels):
    scores = decoded(model, tokens, mask).flatten(0, 1).log_softmax(-1)
    is_label = torch.arange(scores.shape[1]) == tokens.view(-1, 1)
    losses = torch.zeros(len(scores))
    losses[:] -= (scores * is_label).sum(-1)
    return (losses * mask.flatten()).mean()


def selected_by_a_mask(model, tokens, mask, labels):
    errors = (decoded(model, tokens, mask).square().mean(-1) - 1).abs()
    return torch.where(mask, errors, 0).sum(1).div(mask.sum(1)).mean()


def indexed_by_a_mask(model, tokens, mask, labels):
    return F.cross_entropy(decoded(model, tokens, mask)[mask], tokens[mask])


def mean_pooled(model, tokens, mask, labels):
    h = encoded(model, tokens, mask)
    weights = mask.unsqueeze(-1).expand(h.size()).float()
    return classified((h * weights).sum(1) / weights.sum(1), tokens)


def max_pooled(model, tokens, mask, labels):
    h = encoded(model, tokens, mask).masked_fill(~mask[..., None], -torch.inf)
    return classified(h.amax(1), tokens)


def first_token(model, tokens, mask, labels):
    logits = encoded(model, tokens, mask)[:, 0]
    return classified(logits, tokens), logits


def last_token(model, tokens, mask, labels):
    logits = decoded(model, tokens, mask)[torch.arange(len(mask)), mask.sum(1) - 1]
    return classified(logits, tokens)


def checkpointed(model, tokens, mask, labels):
    h = model.tokens(tokens)
    for block in model.blocks:
        h = checkpoint(block, h, causal(mask), use_reentrant=False)
    return cross_entropy(model.head(h), labels)


def loss_in_parts(model, tokens, mask, labels):
    parts = zip(model.hidden(tokens, causal(mask)).chunk(3, 1), labels.chunk(3, 1), strict=True)
    return sum(cross_entropy(model.head(h), y, reduction="sum") for h, y in parts) / 20


SKIPPING = [
    *(None, shifted, without_a_mask, in_a_window, in_a_window_both_ways, with_an_added_mask),
    *(packed_by_the_user, weighted_by_a_mask, selected_by_a_mask, indexed_by_a_mask),
    *(mean_pooled, max_pooled, first_token, last_token, checkpointed, loss_in_parts),
    *(with_one_hot_labels, classes_second, with_a_loss_mask, gathered_by_labels),
]


@pytest.mark.parametrize("loss_of", SKIPPING)
def test_rows_that_nothing_reads_are_skipped(loss_of):
    step = both_ways(training(loss_of), TOLERANCE)
    assert is_packed(step) and step.explain().share_skipped > 0.3
    assert "Padding is computed" not in str(step.explain())


@pytest.mark.parametrize("loss_of", [None, shifted, mean_pooled])
def test_padding_on_the_left(loss_of):
    def batches():
        tokens, mask, _ = padded(11, side="left")
        # Shifted, the last pad predicts the first token, and it sees no key.
        return [padded(11, side="left"), (tokens, mask, tokens.where(mask, IGNORED))]

    step = both_ways(training(loss_of, batches), TOLERANCE)
    assert is_packed(step) and step.explain().share_skipped > 0.3


def with_a_bias(model, tokens, mask, labels):
    distances = -(torch.arange(11.0) - torch.arange(11.0)[:, None]).abs()
    return cross_entropy(
        model.head(model.hidden(tokens, distances.where(causal(mask), -1e9))), labels
    )


def with_a_prefix(model, tokens, mask, labels):
    sees = causal(mask) | (mask & (torch.arange(11) < 3))[:, None, None]
    return cross_entropy(model.head(model.hidden(tokens, sees)), labels)


@pytest.mark.parametrize("loss_of", [with_a_bias, with_a_prefix])
def test_around_a_mask_that_no_packed_kernel_takes_the_rest_is_packed(loss_of):
    step = both_ways(training(loss_of), TOLERANCE)
    assert not nodes(step.graph, "packed_attention") and step.explain().share_skipped > 0.3


@pytest.mark.parametrize(
    ("written", "returns_weights"), [*((each, False) for each in WRITTEN_OUT), ("filled", True)]
)
def test_around_an_attention_that_is_written_out_the_rest_is_packed(written, returns_weights):
    def loss_of(model, tokens, mask, labels):
        h = model.tokens(tokens)
        for block in model.blocks:
            out, weights = attend_by_matmuls(block.qkv(h), causal(mask), written, block.norm.weight)
            h = h + block.mlp(out)
        return cross_entropy(model.head(h), labels), *[weights] * returns_weights

    share = both_ways(training(loss_of), TOLERANCE).explain().share_skipped
    assert share < 0.3 if returns_weights else share > 0.4


def test_a_query_that_two_finite_masks_leave_no_key_reads_the_padding(monkeypatch):
    def twice(scores, mask, _):
        future = torch.ones(11, 11, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -1e9) + ~mask * -1e9

    def loss_of(model, tokens, mask, labels):
        block = model.blocks[0]
        out, _ = attend_by_matmuls(block.qkv(model.tokens(tokens)), mask[:, None, None], "twice", 0)
        return cross_entropy(model.head(out)[:, :-1], tokens.where(mask, IGNORED)[:, 1:])

    monkeypatch.setitem(WRITTEN_OUT, "twice", twice)
    both_ways(training(loss_of, lambda: [padded(11, side="left")]), TOLERANCE)


def test_an_attention_with_dropout_draws_as_it_does_on_padded_rows():
    def loss_of(model, tokens, mask, labels):
        return cross_entropy(
            model.head(model.hidden(tokens, is_causal=True, dropout_p=0.2)), labels
        )

    assert both_ways(training(loss_of), TOLERANCE).explain().share_skipped > 0.4


def test_an_encoder_skips_the_padding_that_its_decoder_does_not_see():
    def loss_of(model, tokens, mask, labels):
        memory = model.hidden(tokens, mask[:, None, None])[:, None]
        queries = model.tokens(tokens[:, :2])[:, None]
        read = F.scaled_dot_product_attention(queries, memory, memory, mask[:, None, None])
        return model.head(read).square().mean()

    step = both_ways(training(loss_of), TOLERANCE)
    assert nodes(step.graph, "packed_attention") and step.explain().share_skipped > 0.3


def test_torchs_own_encoder_which_puts_the_sequence_first():
    def make():
        model = Transformer(0)
        model.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.0, batch_first=True)
        return model

    def loss_of(model, tokens, mask, labels):
        h = model.layer(model.tokens(tokens), src_key_padding_mask=~mask)
        return cross_entropy(model.head(h), labels)

    step = both_ways(training(loss_of, make=make), TOLERANCE)
    assert is_packed(step) and step.explain().share_skipped > 0.3


@pytest.mark.parametrize("dropout", [F.dropout, lambda h, p: torch.native_dropout(h, p, True)[0]])
def test_a_dropout_draws_what_it_would_for_all_rows(dropout):
    def loss_of(model, tokens, mask, labels):
        h = dropout(model.hidden(tokens, causal(mask)), 0.3)
        return cross_entropy(model.head(h), labels), torch.rand(3)

    assert is_packed(both_ways(training(loss_of, make=lambda: Transformer(dropout=0.2)), TOLERANCE))


def forgets_the_mask(h):
    return h + h.mean(1, keepdim=True)  # here


def normalizes_the_batch(h):
    return F.batch_norm(h.flatten(0, 1), None, None, training=True).view_as(h)  # here


def convolves(h):
    return F.conv1d(h.mT, torch.ones(WIDTH, 1, 3), padding=1, groups=WIDTH).mT  # here


def balances_a_router(h):
    return h + h.flatten(0, 1).softmax(-1).mean(0).square().sum()  # here


@pytest.mark.parametrize(
    "reader", [forgets_the_mask, normalizes_the_batch, convolves, balances_a_router]
)
def test_padding_that_is_read_is_computed_and_the_line_is_named(reader):
    def loss_of(model, tokens, mask, labels):
        return cross_entropy(model.head(reader(model.hidden(tokens, causal(mask)))), labels)

    step = both_ways(training(loss_of), TOLERANCE)
    assert not nodes(step.graph, "packed_attention")
    assert line_marked(reader) in " ".join(str(step.explain()).split())


def test_hidden_states_that_are_returned_have_all_their_rows():
    def loss_of(model, tokens, mask, labels):
        h = 2 * model.hidden(tokens, causal(mask))  # here
        return cross_entropy(model.head(h), labels), h

    step = both_ways(training(loss_of), TOLERANCE)
    assert line_marked(loss_of) in " ".join(str(step.explain()).split())


def test_the_matmuls_have_just_the_live_rows():
    tokens, mask, labels = padded(11)
    step = eager(step_of(Transformer()))
    step(tokens, mask, labels)
    values = torch.fx.Interpreter(step.graph, garbage_collect_values=False)
    values.run(*step.graph.inputs_for(tokens, mask, labels))
    rows = [len(values.env[node]) for node in nodes(step.graph, "addmm")]
    live, labelled = int(mask.sum()), int((labels != IGNORED).sum())
    # The last block's MLP comes behind the last attention, as the head does.
    assert rows == [live, live, labelled, labelled, labelled]


@pytest.mark.parametrize("loss_of", [with_a_loss_mask, gathered_by_labels])
def test_labels_whose_sizes_are_only_loosely_tied_to_those_of_the_tokens(loss_of):
    def changing():
        return [padded(11), padded(13, 5), padded(12, 3)]

    def then_turned():
        tokens, mask, labels = padded(12, 3)
        return [*changing(), (tokens, mask, labels.view(12, 3))]

    step = both_ways(training(loss_of, changing), TOLERANCE)
    assert is_packed(step) and step.trace_count == 2
    assert both_ways(training(loss_of, then_turned), TOLERANCE).trace_count == 3
