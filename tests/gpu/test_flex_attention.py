"""On CUDA, `flex_attention` runs as torch's block-sparse kernel. Its eager form is the oracle."""

import pytest
import torch
from support import FP16, FP32, assert_same, nodes
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import amppass

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
LENGTH = 200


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


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-4), (FP16, 0.01)])
def test_masks_and_tables_change_between_calls(backend, dtype, tolerance):
    qkv, slopes = leaves(), torch.rand(2).cuda()

    def modify(score, b, h, i, j):
        return 5 * (score / 5).tanh() - slopes[h] * (i - j) / 16

    def attend(mask):
        return with_gradients(flex_attention(*qkv, modify, mask, enable_gqa=True), qkv)

    step = amppass.compile(attend, dtype=dtype, backend=backend, loss_scale=None)
    for _ in range(2):
        mask = mask_for(documents_of())
        slopes.mul_(2)
        assert_same(step(mask), attend(mask), tolerance)
    assert step.trace_count == 1
    assert [n.meta["val"][0].dtype for n in nodes(step.graph, "flex_attention")] == [dtype]
