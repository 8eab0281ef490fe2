"""On CUDA, `flex_attention` runs as torch's block-sparse kernel. Its eager form is the oracle."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import FP16, FP32, assert_same, eager, nodes
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

import amppass

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
LENGTH, GQA = 200, {"enable_gqa": True}


def leaves(length=LENGTH, width=16):
    return [torch.randn(2, heads, length, width).cuda().requires_grad_() for heads in (2, 1, 1)]


def with_gradients(out, operands):
    return out.detach(), torch.autograd.grad(out.sin().sum(), operands)


def mask_for(documents):
    def is_visible(b, h, i, j):
        return (i >= j) & (documents[b][i] == documents[b, j])

    return create_block_mask(is_visible, 2, None, *[documents.shape[1]] * 2, device="cuda")


def documents_of(length=LENGTH):
    return (torch.rand(2, length) < 0.02).cumsum(1).cuda()


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        *(("eager", FP32, 1e-4), ("eager", FP16, 0.01), ("inductor", FP16, 0.01)),
        pytest.param("inductor", FP32, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_masks_and_tables_change_between_calls(backend, dtype, tolerance):
    qkv, slopes = leaves(), torch.rand(2).cuda()

    def modify(score, b, h, i, j):
        return 5 * (score / 5).tanh() - slopes[h] * (i - j) / 16

    def attend(mask):
        return with_gradients(flex_attention(*qkv, modify, mask, **GQA), qkv)

    step = amppass.compile(attend, dtype=dtype, backend=backend, loss_scale=None)
    for _ in range(2):
        mask = mask_for(documents_of())
        slopes.mul_(2)
        assert_same(step(mask), attend(mask), tolerance)
    assert step.trace_count == 1
    assert [n.meta["val"][0].dtype for n in nodes(step.graph, "flex_attention")] == [dtype]


def causal(b, h, i, j):
    return i >= j


def without_a_mask(q, k, v):
    return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i >= j, s, -torch.inf), **GQA)


def with_statistics(q, k, v):
    mask = create_block_mask(causal, None, None, LENGTH, LENGTH, device="cuda")
    out, aux = flex_attention(q, k, v, None, mask, 0.5, **GQA, return_aux=AuxRequest(lse=True))
    return out * aux.lse[..., None].sigmoid()


def with_a_literal_nan(q, k, v):
    return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j < 0, torch.nan, s), **GQA)


def with_small_blocks(q, k, v):
    mask = create_block_mask(causal, None, None, LENGTH, LENGTH, device="cuda", BLOCK_SIZE=32)
    return flex_attention(q, k, v, None, mask, **GQA)


def with_narrow_heads(*qkv):
    return without_a_mask(*(x[..., :8] for x in qkv))


def with_a_trained_bias(q, k, v):
    bias = v[0, 0, :, 0]
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[j], **GQA)


def with_a_sum_for_each_score(q, k, v):
    table = v[0, 0].detach()
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j].sum(), **GQA)


HAVE_A_KERNEL = [without_a_mask, with_statistics, with_a_literal_nan]
HAVE_NONE = [with_small_blocks, with_narrow_heads, with_a_trained_bias, with_a_sum_for_each_score]


@pytest.mark.parametrize("attend", HAVE_A_KERNEL + HAVE_NONE)
def test_what_the_kernel_cannot_do_is_ordinary_attention(attend):
    qkv = leaves()
    step = eager(lambda: with_gradients(attend(*qkv), qkv), dtype=FP16, loss_scale=64.0)
    assert_same(step(), with_gradients(attend(*qkv), qkv), 0.01)
    assert bool(nodes(step.graph, "flex_attention_backward")) == (attend in HAVE_A_KERNEL)
    assert step.explain().share_in_16_bits == 1


def test_under_a_checkpoint():
    qkv = leaves()
    step = eager(lambda: with_gradients(checkpoint(without_a_mask, *qkv, use_reentrant=False), qkv))
    assert_same(step(), with_gradients(without_a_mask(*qkv), qkv), 1e-4)


def test_a_mask_that_is_made_from_blocks_hides_the_others():
    qkv, indices = leaves(256), torch.tensor([[[[0, 1], [1, 0]]]]).int().cuda()
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int().cuda(), indices)
    step = eager(lambda: with_gradients(flex_attention(*qkv, None, mask, **GQA), qkv))
    visible = torch.block_diag(*torch.ones(2, 128, 128)).bool().cuda()
    want = F.scaled_dot_product_attention(*qkv, visible, **GQA)
    assert_same(step(), with_gradients(want, qkv), 1e-4)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_lengths_that_vary_share_a_trace(backend):
    gain = torch.ones(16).cuda().requires_grad_()

    def attend(x):
        length, qkv = x.shape[2], [x * gain] * 3

        def is_near(b, h, i, j):
            return ((i - j).abs() < length // 4) & ((b == 0) | (i // 128 == j // 128))

        mask = create_block_mask(is_near, 2, None, length, length, device="cuda")
        return with_gradients(flex_attention(*qkv, None, mask), gain)

    step = amppass.compile(attend, dtype=FP32, backend=backend)
    for length in (140, 150, 200):
        x = torch.randn(2, 2, length, 16).cuda()
        assert_same(step(x), attend(x), 1e-4)
    assert step.trace_count == 2 and nodes(step.graph, "flex_attention")


def test_the_graph_can_be_saved():
    qkv, saved = [x.detach() for x in leaves()], io.BytesIO()
    torch.save(amppass.rewrite(without_a_mask, *qkv, dtype=FP32), saved)
    graph = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert_same(graph(*qkv)[0], without_a_mask(*qkv), 1e-4)


def test_the_graph_shows_each_function_once():
    def two_layers(q, k, v):
        return without_a_mask(without_a_mask(q, k, v), k, v)

    code = amppass.rewrite(two_layers, *(x.detach() for x in leaves()), dtype=FP32).code
    assert code.count("def score_mod") == code.count("def mask_mod") == 1
    assert "aten.where" in code.partition("def score_mod")[2]
