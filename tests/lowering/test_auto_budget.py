"""`memory_budget="auto"`, checkpoints as hints, and what a step says when memory runs out."""

from functools import partial

import pytest
import torch
from support import BF16, FP32, assert_same, eager, nodes, state_of, textbook
from test_memory import measured, sequences, transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass
from amppass.runtime import launch


@pytest.fixture
def free(monkeypatch):
    return lambda count: monkeypatch.setattr(launch, "free_bytes", lambda _: count)


def run(checkpoints=None, dtype=FP32, **options):
    model, optimizer = transformer(4, dropout=0.2)
    for block in model[1:] if checkpoints is not None else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=checkpoints)
    step = eager(textbook(model, optimizer), dtype=dtype, audit=False, **options)
    peak = max(measured(step, model, sequences()) for _ in range(2))
    matmuls = sum(len(nodes(step.graph, name)) for name in ("mm", "addmm"))
    return peak, matmuls, (model.state_dict(), torch.rand(3))


def test_it_recomputes_only_if_what_is_free_demands_it(free):
    peak, matmuls, results = run()
    free(2 * peak)
    assert run(memory_budget="auto")[1] == matmuls
    free(peak // 2)
    lower, _, same = run(memory_budget="auto")
    assert lower <= peak // 2
    assert_same(same, results)


@pytest.mark.parametrize(("reentrant", "dtype"), [(False, BF16), (True, FP32)])
def test_checkpoints_are_hints_under_a_budget(reentrant, dtype):
    (peak, matmuls, _), (least, more, results) = run(None, dtype), run(reentrant, dtype)
    assert more > matmuls and run(reentrant, dtype, memory_budget="auto")[1] == matmuls
    between = run(reentrant, dtype, memory_budget=(peak + least) // 2)
    assert between[0] <= (peak + least) // 2 and between[1] < more
    assert_same(between[2], results)


def test_no_attention_is_left_of_a_checkpoint_that_is_undone():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0)

    @eager(dtype=FP32, memory_budget="auto")
    def step(x):
        checkpoint(layer, x, use_reentrant=False).sum().backward()

    step(torch.randn(8, 2, 16))
    assert len(nodes(step.graph, "_scaled_dot_product_flash_attention_for_cpu")) == 1


def test_a_fraction_is_still_one_of_the_peak_with_the_checkpoints():
    assert run(False, memory_budget=1.0)[0] <= 1.02 * run(False)[0]


def test_a_checkpoint_still_updates_running_statistics_twice():
    def statistics(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        wrap(lambda x: checkpoint(model, x, use_reentrant=False).sum().backward())(
            torch.randn(8, 4)
        )
        return model.state_dict()

    assert_same(statistics(eager(memory_budget="auto")), statistics(lambda step: step), 1e-6)


def test_too_little_memory_is_refused_with_what_would_help(free):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(2, 256)
    before = state_of(model, optimizer)
    free(9 * 10**6)
    with pytest.raises(amppass.AmpError, match=r"MB of optimizer state.*with compact_state=True"):
        eager(textbook(model, optimizer), memory_budget="auto")(x, x)
    assert_same(state_of(model, optimizer), before)


@pytest.mark.parametrize(
    ("share", "cure"), [(0.6, 'memory_budget="auto"'), (0.01, "smaller batch")]
)
def test_an_out_of_memory_error_keeps_its_type_and_names_the_option(share, cure, free):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    step = eager(textbook(*transformer()))
    step(*sequences()), step(*sequences())
    free(int(share * step.explain().peak_bytes))
    step._runner.last.launcher._runner = fail
    with pytest.raises(torch.OutOfMemoryError) as caught:
        step(*sequences())
    [text] = caught.value.args
    assert text.startswith("CUDA out of memory.\ntrain_step needs about")
    assert "MB of activations" in text and cure in text
