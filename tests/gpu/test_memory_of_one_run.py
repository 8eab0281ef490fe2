"""What runs only once, and so op by op, stays within the memory of the compiled step."""

import pytest
import torch
import torch.nn.functional as F
from support import FP32, assert_same, eager, textbook
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import amppass

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def added_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), call()
    return torch.cuda.max_memory_allocated() - before, result


def test_flex_attention_never_holds_all_of_its_scores():
    length, starts = 1024, torch.tensor([0, 300]).cuda()
    qkv = [torch.randn(2, heads, length, 16).cuda().requires_grad_() for heads in (4, 2, 2)]
    slopes = torch.rand(4).cuda() / 100

    def is_visible(b, h, i, j):
        return (i >= j) & (j >= starts[b])  # it is padded on the left

    def attend(mask):
        out = flex_attention(
            *qkv, lambda s, b, h, i, j: s - slopes[h] * (i - j), mask, enable_gqa=True
        )
        return out.detach(), torch.autograd.grad(out.sin().sum(), qkv)

    mask = create_block_mask(is_visible, 2, None, length, length, device="cuda")
    (dense, want), (ours, got) = (added_bytes(lambda f=f: f(mask)) for f in (attend, eager(attend)))
    assert_same(got, want, 1e-4)
    assert ours < dense / 4


def test_an_audit_holds_no_scores_of_an_attention_with_dropout():
    weight, x = nn.Parameter(torch.eye(16).cuda()), torch.randn(1, 4, 1024, 16).cuda()
    step = eager(
        lambda: F.scaled_dot_product_attention(x @ weight, x, x, dropout_p=0.1).sum().backward(),
        dtype=torch.float16,
        loss_scale=None,
    )
    step.audit()  # cuBLAS takes its workspace
    added, audit = added_bytes(step.audit)
    assert audit.layers and added < 4 * 4 * 1024**2


def test_a_flush_holds_no_second_copy_of_the_optimizer_s_state(graphs):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))).cuda()
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 512).cuda()
    step = amppass.compile(textbook(model, optimizer), dtype=FP32, accumulation_steps=2)
    for _ in range(3):
        step(x, x)
    compiled = len(graphs)
    step.flush()
    assert len(graphs) == compiled + 1 and step.status.applied
