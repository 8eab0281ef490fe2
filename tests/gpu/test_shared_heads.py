"""A model repeats the heads of its keys and values, and the attention kernel gets each once."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import HAS_BF16, needs_sm80
from support import FP16, FP32, assert_same, both_ways, changes, eager, nodes, weights
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from amppass.runtime import row_planner

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
HEADS, LENGTH = 6, 24


def as_in_transformers(x):
    batch, heads, *rest = x.shape
    return x[:, :, None, :, :].expand(batch, heads, HEADS // heads, *rest).flatten(1, 2)


def interleaved(x):
    return x.repeat_interleave(HEADS // x.shape[1], 1)


def tiled(x):
    """Head i of the queries gets head i % 2, which is not how a kernel shares them."""
    return x.repeat(1, HEADS // x.shape[1], 1, 1)


def run(attend, heads=2, dtype=FP16, backends=(FLASH, CUDNN, EFFICIENT, MATH)):
    """Compares with plain PyTorch, and returns the heads of the keys that the attention gets."""
    qkv = [torch.randn(2, n, LENGTH, 16).cuda().requires_grad_() for n in (HEADS, heads, heads)]

    def gradients():
        for each in qkv:
            each.grad = None
        out = attend(*qkv)
        out.sin().sum().backward()
        return out.detach(), [each.grad for each in qkv]

    step = eager(gradients, dtype=dtype, loss_scale=None)
    with sdpa_kernel(list(backends)):
        got = step()
    assert_same(got, gradients(), 0.01 if dtype == FP16 else 1e-4)
    assert all(grad.is_contiguous() for grad in got[1])
    return nodes(step.traces["heads"], "attention")[0].args[1].meta["val"].shape[1], step


def attention(repeat=as_in_transformers, **options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v), **options)


@pytest.mark.parametrize("backend", [FLASH, CUDNN, EFFICIENT])
@pytest.mark.parametrize("heads", [1, 2])
def test_every_kernel_serves(backend, heads):
    if backend in (FLASH, CUDNN) and not HAS_BF16:
        pytest.skip("needs compute capability 8.0")
    assert run(attention(is_causal=True), heads, backends=[backend])[0] == heads


@pytest.mark.parametrize(("repeat", "heads"), [(interleaved, 2), (tiled, HEADS)])
def test_other_ways_to_repeat(repeat, heads):
    assert run(attention(repeat))[0] == heads


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_a_mask_that_only_the_efficient_kernel_takes_stores_no_scores(dtype):
    mask = torch.randn(2, 1, LENGTH, LENGTH).cuda() > -1
    heads, step = run(attention(attn_mask=mask), dtype=dtype, backends=[FLASH, EFFICIENT, MATH])
    assert heads == 2 and "efficient" in step.graph.code


def test_under_a_checkpoint():
    assert run(lambda *qkv: checkpoint(attention(), *qkv, use_reentrant=False))[0] == 2


def test_repeated_keys_with_another_reader_stay():
    def attend(q, k, v):
        k, v = map(as_in_transformers, (k, v))
        return F.scaled_dot_product_attention(q, k, v) + k

    assert run(attend)[0] == HEADS


@needs_sm80
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_qwen_on_padded_batches(backend, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(row_planner, "MIN_GPU_SECONDS", 0.0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)

    def scenario(wrap):
        model = transformers.Qwen2ForCausalLM(config).cuda()
        optimizer, start = torch.optim.SGD(model.parameters(), 1.0), weights(model)

        @wrap
        def step(tokens, mask):
            labels = tokens.where(mask, -100)
            model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for length in (12, 17):
            mask = torch.arange(length) < torch.tensor([[length], [5], [8]])
            step(torch.randint(50, mask.shape).cuda(), mask.cuda())
        return changes(model, start)

    step = both_ways(scenario, 0.02, backend=backend, dtype=FP16, loss_scale=64.0)
    keys = [node.args[1].meta["val"] for node in nodes(step.graph, "packed_attention")]
    assert [each.shape[1] for each in keys] == [2, 2]
