"""A loss in chunks of rows, against plain PyTorch on the whole logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, both_ways, eager, nodes, peak_bytes
from torch import fx, nn

import amppass
from amppass.passes.chunks import logits as chunking

CLASSES = 300
WEIGHTS = torch.linspace(0.5, 2, CLASSES)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "MIN_BYTES", 0)
    monkeypatch.setattr(chunking, "MIN_ROWS", 16)
    monkeypatch.setattr(chunking, "_extra_seconds", lambda *_: 0)


def flat(logits, labels, **settings):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **settings)


def everything(logits, labels):
    logits, labels = (30 * torch.tanh(logits / 30))[:, :-1].contiguous(), labels[:, 1:]
    loss = flat(logits, labels, weight=WEIGHTS, label_smoothing=0.1, ignore_index=3)
    z_loss = 1e-2 * logits.logsumexp(-1).square().mean()
    return loss + z_loss, (logits.argmax(-1) == labels).float().mean()


def masked_mean(logits, labels):
    losses, mask = flat(logits, labels, reduction="none").view_as(labels), labels % 2
    return (losses * mask / mask.sum(1, keepdim=True)).sum(), losses


def by_gather(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).mean(), logits.max(-1).values


def by_sequence(logits, labels):
    sums = flat(logits, labels, reduction="none").view_as(labels).sum(1)
    return F.logsigmoid(0.1 * (sums[1:] - sums[:-1])).mean()


LOSSES = {
    "mean": flat,
    "sum": lambda x, y: flat(x, y, reduction="sum", ignore_index=3) / y.numel(),
    "smoothed": lambda x, y: flat(x, y, label_smoothing=0.2),
    "classes_second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, WEIGHTS, ignore_index=3),
    "soft_labels": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), WEIGHTS.expand_as(x).flatten(0, 1)
    ),
    "cut_vocabulary": lambda x, y: flat(x[..., :-20], y % 100),
    "two_shifts": lambda x, y: flat(x[:, :-1], y[:, 1:]) + flat(x[:, :-2], y[:, 2:]),
    "top_five": lambda x, y: (flat(x, y), x.topk(5).values),
    "everything": everything,
    "masked_mean": masked_mean,
    "by_gather": by_gather,
}


def language_step(loss_fn, classes=CLASSES):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(classes, 8), nn.Linear(8, 8), nn.Linear(8, classes))
    model[2].weight = model[0].weight

    def step(tokens):
        model.zero_grad()
        results = loss_fn(model(tokens), tokens.roll(1))
        (results[0] if isinstance(results, tuple) else results).backward()
        return results, [p.grad for p in model.parameters()]

    return step


def tokens(*shape, classes=CLASSES):
    return torch.randint(classes, shape).index_fill(1, torch.tensor([2]), 3)


def loops_in(step):
    """Their number, and the most elements that a tensor outside them stores."""
    tensors = (x for n in step.graph.graph.nodes if torch.is_tensor(x := n.meta["val"]))
    return len(nodes(step.graph, "call")), max(
        x.untyped_storage().nbytes() // x.itemsize for x in tensors
    )


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-5), (FP16, 3e-3)])
def test_one_loop_gives_the_loss_and_the_gradients(small_chunks, name, dtype, tolerance):
    scale = {"loss_scale": 8.0} if dtype == FP16 else {}
    step, x = eager(language_step(LOSSES[name]), dtype=dtype, audit=False, **scale), tokens(5, 11)
    assert_same(step(x), language_step(LOSSES[name])(x), tolerance)
    count, widest = loops_in(step)
    assert count == 1 and widest < 40 * CLASSES


@pytest.mark.parametrize(("backend", "dtype"), [("eager", FP32), ("inductor", BF16)])
def test_sizes_that_change(small_chunks, backend, dtype):
    step = amppass.compile(language_step(everything), backend=backend, dtype=dtype, audit=False)
    for shape in [(4, 9), (5, 13), (2, 4), (7, 30)][backend == "inductor" :]:
        x = tokens(*shape)
        ((loss, _), gradients), ((want, _), wanted) = step(x), language_step(everything)(x)
        assert_same((loss, gradients), (want, wanted), 1e-5 if dtype == FP32 else 0.02)
    assert step.trace_count == 2 and len(nodes(step.graph, "call")) == 1


def test_the_chunked_loss_can_be_read_and_saved(small_chunks, tmp_path):
    step, x = eager(language_step(flat)), tokens(5, 11)
    loss, _ = step(x)
    outer, inner = step.graph.code.split("def chunked_loss")
    assert "log_softmax" in inner and "log_softmax" not in outer
    assert "chunked_loss" in step.traces["chunks"].code and "in chunks" in str(step.explain())
    torch.save((step.graph, step.graph.inputs_for(x)), tmp_path / "step.pt")
    graph, inputs = torch.load(tmp_path / "step.pt", weights_only=False)
    assert graph.code == step.graph.code
    assert_same(graph(*inputs)[0], loss)


@pytest.mark.parametrize("neutral", [copy.deepcopy, lambda m: fx.Transformer(m).transform()])
def test_a_users_pass_can_come_before_and_after_the_chunks(small_chunks, neutral):
    seen = []

    def look(module):
        seen.append(len(nodes(module, "call")))
        return neutral(module)

    step, x = eager(language_step(flat), passes={"cleanup": look, "chunks": look}), tokens(5, 11)
    assert_same(step(x), language_step(flat)(x), 1e-5)
    assert seen == [0, 1]


def test_logits_that_are_returned_stay_whole(small_chunks):
    def loss_fn(logits, labels):
        return flat(logits, labels), logits.detach()

    step, x = eager(language_step(loss_fn)), tokens(5, 11)
    assert_same(step(x), language_step(loss_fn)(x))
    assert loops_in(step)[0] == 0


def test_all_labels_ignored_gives_nan_and_no_gradient(small_chunks):
    def loss_fn(logits, labels):
        return flat(logits, torch.full_like(labels, -100))

    step = eager(language_step(loss_fn))
    loss, gradients = step(tokens(5, 11))
    assert loss.isnan() and not any(each.any() for each in gradients) and loops_in(step)[0] == 1


def test_an_overflow_in_the_logits_is_found(small_chunks):
    head, x = nn.Linear(8, CLASSES), torch.randn(40, 8)
    x[-1], head.weight.data[0] = 300, 300

    @eager(dtype=FP16, loss_scale=1.0, audit=False)
    def step(x):
        F.cross_entropy(head(x), torch.zeros(40, dtype=torch.long)).backward()

    step(x)
    assert step.skipped and step.state_dict()["widened"] == ["head#1"]


def test_a_loss_over_sequences_takes_two_loops_and_only_under_a_budget():
    def make():
        return language_step(by_sequence, 4000)

    x, plain, thrifty = tokens(8, 256), eager(make()), eager(make(), memory_budget=0.3)
    assert_same(plain(x), want := make()(x))
    assert_same(thrifty(x), want, 1e-4)
    assert peak_bytes(lambda: thrifty(x)) < 2048 * 4000 * 4 < peak_bytes(lambda: plain(x))


def test_a_budget_computes_layers_again_beside_a_chunked_loss():
    def scenario(wrap):
        layers = [each for _ in range(12) for each in (nn.Linear(64, 64), nn.GELU())]
        model = nn.Sequential(nn.Embedding(2048, 64), *layers, nn.Linear(64, 2048))

        @wrap
        def step(ids):
            flat(model(ids), ids).backward()
            return model[1].weight.grad

        return step(torch.randint(2048, (8, 512)))

    step = both_ways(scenario, 1e-4, memory_budget=0.4)
    assert nodes(step.graph, "call") and len(nodes(step.graph, "gelu")) > 12


def test_large_logits_are_never_whole_by_default():
    step, x = eager(language_step(flat, 4000)), tokens(16, 512)
    step(x)
    assert peak_bytes(lambda: step(x)) < 0.5 * x.numel() * 4000 * 4


def test_a_weight_for_each_token_while_two_sizes_change():
    def scenario(wrap):
        model = nn.Sequential(nn.Embedding(4096, 16), nn.Linear(16, 4096))

        @wrap
        def step(ids, labels, weights):
            model.zero_grad()
            losses = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten(), reduction="none")
            (losses * weights.flatten()).sum().backward()
            return model[1].weight.grad

        shapes = (4, 500), (3, 520)
        return [step(*torch.randint(4096, (2, *each)), torch.rand(each)) for each in shapes]

    both_ways(scenario)


def test_a_preference_loss_under_a_budget_while_sizes_change():
    def scenario(wrap):
        model = nn.Sequential(nn.Embedding(4096, 16), nn.Linear(16, 4096))

        @wrap
        def step(ids):
            model.zero_grad()
            scores = model(ids)[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))
            chosen, rejected = scores.chunk(2)
            F.logsigmoid(0.01 * (chosen - rejected)).mean().backward()
            return model[1].weight.grad

        return [step(torch.randint(4096, each)) for each in ((4, 150), (6, 130))]

    both_ways(scenario, 1e-4, memory_budget=0.5)
