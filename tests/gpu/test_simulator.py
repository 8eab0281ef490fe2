"""The simulated GPU refuses what a GPU refuses, and fails where a kernel would."""

import math

import pytest
import torch
import torch.nn.functional as F
from cuda_support import HAS_BF16, HAS_FP8, needs_fp8, needs_sm80
from support import BF16, FP16, FP32, assert_same

from gpu import simulator

if not simulator.is_running():
    pytest.skip("these would end the context of a real GPU", allow_module_level=True)

import triton
import triton.language as tl

from gpu.simulator import faults, stream

aten, FP8 = torch.ops.aten, torch.float8_e4m3fn
flash, cudnn = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_cudnn_attention
efficient = aten._scaled_dot_product_efficient_attention


def rand(*shape, dtype=FP16):
    return torch.rand(shape).to(dtype).cuda()


def cuda(*values):
    return torch.tensor(values).cuda()


def assert_context_has_ended():
    x, launch = torch.empty(2, 2, device="cuda"), torch.cuda.Event()
    launch.record()
    for use in 2 * (torch.cuda.synchronize, launch.query, x.cpu, x.sum, lambda: x @ x):
        with pytest.raises(RuntimeError, match="device-side assert"):
            use()
    assert faults.reset()


def test_the_card_has_its_own_limits():
    card, found = simulator.running_card(), torch.cuda.get_device_properties()
    assert (found.major, found.shared_memory_per_block_optin) in [(9, 232448), (7, 65536)]
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    assert total == card.memory and torch.cuda.mem_get_info()[0] == free - len(held)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(free, dtype=torch.uint8, device="cuda")


# Each is given an index or a probability. The first number is in range, and the second is not.
ASSERTING = {
    "index": (lambda i: rand(4)[i], 3, 4),
    "index_put": (lambda i: rand(4).index_put((i,), rand(1), accumulate=True), 3, 4),
    "index_add": (lambda i: rand(4).index_add(0, i, rand(1)), 3, 4),
    "embedding": (lambda i: F.embedding(i, rand(4, 2)), 0, -1),
    "its gradient": (lambda i: aten.embedding_dense_backward(rand(1, 2), i, 4, -1, False), 3, 4),
    "gather": (lambda i: rand(4).gather(0, i), 3, 4),
    "scatter": (lambda i: rand(4).scatter(0, i, 1.0), 3, 4),
    "one_hot": (lambda i: F.one_hot(i, 4), 3, 4),
    "nll": (lambda i: F.nll_loss(rand(1, 4), i), -100, 4),
    "bce": (lambda p: F.binary_cross_entropy(p, rand(1, dtype=FP32)), 1.0, math.nan),
    "multinomial": (lambda p: torch.multinomial(p, 1), 0.5, -0.5),
    "assert": (lambda i: torch._assert_async(i), 1, 0),
}


@pytest.mark.parametrize("name", ASSERTING)
def test_an_operand_out_of_range_ends_the_context(name):
    op, good, bad = ASSERTING[name]
    op(cuda(good))
    torch.cuda.synchronize()
    op(cuda(bad))  # the launch succeeds
    assert_context_has_ended()


def test_what_torch_checks_on_the_host_leaves_the_context_alive():
    with pytest.raises(RuntimeError, match="dtype"):
        rand(4).gather(0, cuda(0.5))
    assert cuda(1, 2).sum() == 3


def test_a_mask_picks_its_elements_and_makes_the_host_wait():
    x, before = cuda(1, -2, 3), stream.waits.value
    picked = x[x > 0]
    assert stream.waits.value > before and picked.tolist() == [1, 3]


def test_an_assert_in_a_kernel_of_inductor_s_ends_the_context():
    table, lookup = rand(4), torch.compile(lambda table, i: table[i] * 2)
    assert_same(lookup(table, cuda(3, 0, 1)), table[[3, 0, 1]] * 2)
    lookup(table, cuda(3, 2**40, 1))
    assert_context_has_ended()


@triton.jit
def assert_positive(in_ptr, length):
    places = tl.arange(0, 4)
    tl.device_assert(tl.load(in_ptr + places) > 0, "not positive", mask=places < length)


def test_an_assert_in_a_cuda_graph_fails_at_the_replay_that_trips_it():
    x, graph = cuda(1, 2, 3, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert_positive[1,](x, 3)
    graph.replay()
    x.neg_()
    graph.replay()
    for launch in (graph.replay, lambda: assert_positive[1,](x, 0)):
        with pytest.raises(RuntimeError, match="device-side assert"):
            launch()
    assert_context_has_ended()


def scaled_mm(a, b, scales=FP32):
    ones = (torch.ones(shape, dtype=scales).cuda() for shape in [(len(a), 1), (1, b.shape[1])])
    return torch._scaled_mm(a, b, *ones, out_dtype=BF16)


def grouped_mm(a, offsets=torch.int32):
    return torch._grouped_mm(a, rand(2, a.shape[1], 8, dtype=a.dtype), cuda(3, 8).to(offsets))


def qkv(width=16, dtype=FP16, length=64):
    return [rand(1, 2, length, width, dtype=dtype) for _ in range(3)]


def misaligned():
    return [x[..., 1:17] for x in qkv(24)]


def fp8(*shape):
    return rand(*shape, dtype=FP8)


def refusal(words, call, marks=()):
    return pytest.param(words, call, marks=marks, id=words)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        refusal("same dtype", lambda: torch.mm(rand(2, 2), rand(2, 2, dtype=FP32), out=rand(2, 2))),
        refusal("not implemented for 'Long'", lambda: cuda([1, 2], [3, 4]) @ cuda([1], [2])),
        refusal("out_dtype", lambda: torch.mm(rand(2, 2), rand(2, 2), BF16)),
        refusal("should be the same", lambda: F.conv2d(rand(1, 2, 4, 4), rand(2, 2, 3, 3).float())),
        refusal("to have 3 channels", lambda: F.conv2d(rand(1, 2, 4, 4), rand(2, 3, 3, 3))),
        refusal("multiple of 16 bytes", lambda: grouped_mm(rand(8, 12, dtype=BF16))),
        refusal("aligned to 16 bytes", lambda: grouped_mm(rand(8, 16, dtype=BF16)[:, 1:9])),
        refusal("int32", lambda: grouped_mm(rand(8, 8, dtype=BF16), torch.int64)),
        refusal("divisible by 16", lambda: scaled_mm(fp8(16, 24), fp8(16, 24).T), needs_fp8),
        refusal("row.major", lambda: scaled_mm(fp8(16, 32), fp8(32, 16)), needs_fp8),
        refusal("scaling", lambda: scaled_mm(fp8(16, 16), fp8(16, 16).T, FP16), needs_fp8),
        refusal("rows aligned", lambda: scaled_mm(fp8(16, 24)[:, :16], fp8(16, 16).T), needs_fp8),
        refusal("fp16 and bf16", lambda: flash(*qkv(dtype=FP32)), needs_sm80),
        refusal("multiple of 8|aligned", lambda: flash(*qkv(20)), needs_sm80),
        refusal("aligned", lambda: flash(*misaligned()), needs_sm80),
        refusal("aligned", lambda: cudnn(*misaligned(), None, True), needs_sm80),
        refusal("at most 256", lambda: flash(*qkv(264)), needs_sm80),
        refusal("cuDNN.*(no kernel|only supports)", lambda: cudnn(*qkv(dtype=FP32), None, True)),
        refusal("cuDNN has no kernel", lambda: cudnn(*qkv(264), None, True)),
        refusal("mask of torch.bool", lambda: cudnn(*qkv(), rand(1, 1, 64, 64) > 0, True)),
        refusal("mask of torch.float32", lambda: cudnn(*qkv(), rand(1, 1, 64, 64).float(), True)),
        refusal("aligned", lambda: efficient(*qkv(length=21), rand(1, 2, 21, 21), True)),
        refusal("dtype for bias", lambda: efficient(*qkv(), rand(1, 2, 64, 64).float(), True)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_vendor_s_op_checks_its_arguments(words, call):
    with pytest.raises((RuntimeError, ValueError), match=words):
        call()


@pytest.mark.parametrize(
    ("is_able", "call"),
    [
        (HAS_BF16, lambda: torch.mm(rand(8, 8, dtype=BF16), rand(8, 8, dtype=BF16), FP32)),
        (HAS_BF16, lambda: flash(*qkv())[0]),
        (HAS_BF16, lambda: cudnn(*qkv(), None, True)[0]),
        (HAS_BF16, lambda: efficient(*qkv(dtype=BF16), None, True)[0]),
        (HAS_FP8, lambda: scaled_mm(fp8(16, 16), fp8(16, 16).T)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_vendor_s_op_checks_the_architecture(is_able, call):
    if is_able:
        assert (call() > 0).all()
    else:
        with pytest.raises(RuntimeError, match=r"capability|Ampere|no kernel"):
            call()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_grouped_matmul_waits_where_torch_has_no_kernel_for_it(dtype):
    a, b, ends = rand(8, 8, dtype=dtype), rand(2, 8, 8, dtype=dtype), cuda(3, 8).int()
    before = stream.waits.value
    got = torch._grouped_mm(a, b, ends)
    if dtype == BF16 or torch.__version__ < "2.12":  # later ones may have more kernels
        assert (stream.waits.value == before) == (dtype == BF16 and HAS_BF16)
    assert_same(got, torch.cat([a[:3] @ b[0], a[3:] @ b[1]]), 0.01)


@needs_sm80
def test_a_row_that_sees_nothing_gives_zeros():
    mask = torch.zeros(1, 2, 64, 64, dtype=FP16, device="cuda")
    mask[:, :, 0] = -math.inf
    for attend in (efficient, cudnn):
        out = attend(*qkv(), mask, True)[0]
        assert not out[:, :, 0].any() and out[:, :, 1:].any(-1).all()


@needs_sm80
@pytest.mark.parametrize(("length", "overflows"), [(64, True), (128, False), (192, True)])
def test_cudnn_s_backward_overflows_on_half_a_tile_of_low_scores(length, overflows):
    q, k, v = (x.requires_grad_() for x in qkv(length=length))
    mask = torch.zeros(1, 1, length, length, dtype=FP16, device="cuda")
    mask[:, :, 0] = -100
    cudnn(q, k, v, mask, True)[0].sum().backward()
    assert q.grad[:, :, 0].isnan().all() == overflows
    assert all(x.isfinite().all() for x in (q.grad[:, :, 1:], k.grad, v.grad))
