"""Rows of an attention that are masked out whole, as padding on the left makes them."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, eager, nodes
from torch.fx.experimental.symbolic_shapes import statically_known_true

import amppass

has_cudnn_attention = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0),
    reason="torch prefers cuDNN's attention from an H100 on",
)


def left_padded(length):
    starts = torch.tensor([0, length // 3])[:, None, None, None]
    return torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) >= starts)


def operands(length):
    return [torch.randn(2, 2, length, 32) for _ in range(3)]


def attend(q, k, v, mask, seed):
    qkv = [x.detach().requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*qkv, mask)
    return out.detach(), *torch.autograd.grad(out, qkv, seed)


def both(step, *given):
    """The oracle is the CPU."""
    return [x.cpu() for x in step(*(x.cuda() for x in given))], list(attend(*given))


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("as_numbers", [False, True])
def test_a_row_that_is_masked_out_gives_zeros(dtype, as_numbers):
    step = eager(attend, dtype=dtype, loss_scale=None)
    for length in (64, 192, 40, 128):
        mask, qkv = left_padded(length), operands(length)
        mask = torch.where(mask, 0, -torch.inf) if as_numbers else mask
        got, want = both(step, *qkv, mask, torch.randn_like(qkv[0]))
        assert_same(got, want, 0.01)
        assert not got[0][1, :, : length // 3].any()


@pytest.mark.slow
def test_lengths_that_change_through_inductor():
    step = amppass.compile(attend, dtype=BF16)
    for length in (40, 64, 24):
        qkv = operands(length)
        assert_same(*both(step, *qkv, left_padded(length), torch.randn_like(qkv[0])), 0.01)


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_row_of_finite_numbers_gives_what_fp32_gives(dtype, hidden):
    mask, qkv = left_padded(64), operands(64)
    seed = torch.randn_like(qkv[0]) * mask.any(-1, keepdim=True)  # padding has no label
    step = eager(attend, dtype=dtype, loss_scale=None)
    assert_same(*both(step, *qkv, torch.where(mask, 0, hidden), seed), 0.01)


@has_cudnn_attention
@pytest.mark.parametrize("length", [64, 192])
def test_very_low_scores_at_the_lengths_that_cudnn_gets_wrong(length):
    q, k, v = (x.bfloat16().float() / 8 for x in operands(length))
    q[..., 0], k[..., 0] = 1.0, -640.0  # each score is about -113
    step = eager(attend, dtype=BF16)
    got, want = both(step, q, k, v, left_padded(length), torch.randn_like(q))
    [kernel] = nodes(step.graph, "_scaled_dot_product_cudnn_attention_backward")
    assert kernel.args[2].meta["val"].shape[2] % 128 != 64
    got[1], want[1] = got[1][..., 1:], want[1][..., 1:]  # the first is zero but for rounding
    assert_same(got, want, 0.03)


@has_cudnn_attention
@pytest.mark.parametrize("hides", ["rows", "keys", "future", "nothing"])
def test_cudnn_sees_few_lengths_however_many_the_batches_have(hides):
    def step(q, k, v, mask, seed):
        qkv = [x.detach().requires_grad_() for x in (q, k, v)]
        mask = {"rows": mask, "keys": mask[:, :, -1:]}.get(hides)
        out = F.scaled_dot_product_attention(*qkv, mask, is_causal=hides == "future")
        return out.detach(), *torch.autograd.grad(out, qkv, seed)

    compiled = eager(step, dtype=BF16, audit=False)
    for length in (40, 50, 64, 128, 130):
        given = (*operands(length), left_padded(length), torch.randn(2, 2, length, 32))
        got = compiled(*(x.cuda() for x in given))
        assert_same([x.cpu() for x in got], list(step(*given)), 0.01)
    assert compiled.trace_count <= 2
    kernels = nodes(compiled.graph, "_scaled_dot_product_cudnn_attention")
    lengths = [x.meta["val"].shape[2] for kernel in kernels for x in kernel.args[:3]]
    assert len(lengths) == (0 if hides == "nothing" else 3)
    assert all(statically_known_true(length % 128 == 0) for length in lengths)
