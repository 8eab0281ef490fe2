"""The ops for which torch takes another path on CUDA."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from cuda_support import HAS_BF16
from support import BF16, FP16, FP32, assert_same, both_ways, eager, nodes
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import amppass
from gpu import simulator

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
KERNELS = {FLASH: "flash", CUDNN: "cudnn", EFFICIENT: "efficient", MATH: "bmm"}


@pytest.fixture(autouse=True)
def card_has_the_kernel(request):
    given = getattr(request.node, "callspec", None)
    if given and given.params.get("backend") in (FLASH, CUDNN) and not HAS_BF16:
        pytest.skip("flash and cuDNN attention need compute capability 8.0")


def leaves(*shapes):
    return [torch.randn(shape).cuda().requires_grad_() for shape in shapes]


def gradients_of(function, *operands):
    out = function(*operands)
    return out.detach(), torch.autograd.grad(out.sin().sum(), operands)


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *((backend, case) for backend in KERNELS for case in ("plain", "causal")),
        *((backend, case) for backend in (CUDNN, EFFICIENT, MATH) for case in ("bools", "floats")),
        *((backend, "grouped") for backend in (FLASH, CUDNN, MATH)),
        (FLASH, "narrow heads"),
    ],
)
def test_each_attention_kernel_and_its_derivative(backend, case):
    width, heads = 20 if case == "narrow heads" else 32, 2 if case == "grouped" else 4
    length = 64 if backend == CUDNN else 21
    qkv = leaves((2, 4, length, width), *[(2, heads, length, width)] * 2)
    noise = torch.randn(2, 1, length, length).cuda()
    mask = {"bools": noise > -1, "floats": noise}.get(case)

    def attend(*operands):
        options = {"is_causal": case == "causal", "enable_gqa": case == "grouped"}
        return F.scaled_dot_product_attention(*operands, mask, **options)

    step = eager(lambda: gradients_of(attend, *qkv), dtype=FP16, loss_scale=None)
    with sdpa_kernel(backend):
        got = step()
    assert_same(got, gradients_of(attend, *qkv), 0.01)
    assert KERNELS[backend] in step.graph.code


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_of_attention_drops_what_its_forward_dropped(backend, checkpointed):
    q, k = leaves(*[(1, 1, 64, 64)] * 2)
    values = torch.eye(64).cuda()[None, None].requires_grad_()

    def attend(*operands):
        return F.scaled_dot_product_attention(*(x * 1 for x in operands), dropout_p=0.5)

    @eager(dtype=BF16 if HAS_BF16 else FP16, loss_scale=None)
    def step():
        out = (
            checkpoint(attend, q, k, values, use_reentrant=False)
            if checkpointed
            else attend(q, k, values)
        )
        return out.detach(), torch.autograd.grad(out, values, values.detach())[0]

    with sdpa_kernel(backend):
        weights, of_values = step()
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_same(of_values, weights.mT, 0.02)
    # The audit has drawn one mask for both precisions, and so found nothing.
    assert step.explain().share_in_16_bits == 1


def test_attention_that_stays_in_fp32_runs_where_only_flash_is_allowed():
    qkv = leaves(*[(2, 2, 8, 16)] * 3)
    step = eager(lambda: gradients_of(F.scaled_dot_product_attention, *qkv))
    with sdpa_kernel(FLASH):
        got = step()
    assert_same(got, gradients_of(F.scaled_dot_product_attention, *qkv), 1e-4)


@pytest.mark.parametrize(("dtype", "runs_in"), [(FP32, FP32), (FP16, FP16), (BF16, FP32)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_is_one_call_of_cudnn_each_way(kind, dtype, runs_in):
    rnn, x = (
        kind(8, 16, 2, batch_first=True, bidirectional=True).cuda(),
        torch.randn(4, 9, 8).cuda(),
    )

    def function():
        rnn.flatten_parameters()
        return gradients_of(lambda *_: rnn(x)[0], *rnn.parameters())

    step = eager(function, dtype=dtype, loss_scale=None)
    assert_same(step(), function(), 0.01 if runs_in == FP16 else 1e-4)
    assert [n.meta["val"][1].dtype for n in nodes(step.graph, "rnn")] == [runs_in]
    if simulator.is_running():  # it has no cuDNN
        return
    with warnings.catch_warnings(), torch.profiler.profile() as profile:
        warnings.filterwarnings("error", "RNN module weights")
        step()
    names = [event.name for event in profile.events()]
    assert "aten::_cudnn_rnn" in names and "aten::_cudnn_rnn_backward" in names


@pytest.mark.parametrize("bias", [True, False])
def test_a_gru_cell(bias):
    cell, x = nn.GRUCell(8, 8, bias), torch.randn(4, 8)

    def function(x):
        return gradients_of(lambda *_: cell(x, cell(x)), *cell.parameters())

    out, gradients = function(x)
    cell.cuda()
    assert_same(eager(function)(x.cuda()), (out.cuda(), tuple(g.cuda() for g in gradients)), 1e-4)


def test_grid_sample_with_aligned_corners():
    def sample(image, theta):
        grid = F.affine_grid(theta, [2, 3, 5, 5], align_corners=True)
        return F.grid_sample(image, grid, align_corners=True)

    operands = leaves((2, 3, 6, 6), (2, 2, 3))
    with torch.backends.cudnn.flags(enabled=False):
        want = gradients_of(sample, *operands)
    assert_same(eager(lambda: gradients_of(sample, *operands))(), want, 1e-4)


def test_a_checkpoint_holds_the_mask_of_a_dropout_and_not_its_result():
    def scenario(wrap):
        [x] = leaves((64,))

        def block(h):
            return F.dropout(h.cos(), 0.25).sin()

        return wrap(lambda: gradients_of(lambda h: checkpoint(block, h, use_reentrant=False), x))()

    [dropout] = nodes(both_ways(scenario).graph, "native_dropout")
    [result] = [item for item in dropout.users if item.args[1] == 0]
    assert len(result.users) == 1, "the forward's sine alone"


def test_an_odd_vocabulary_is_padded_once_for_all_three_matmuls(graphs, monkeypatch):
    monkeypatch.setattr("amppass.lowering.cuda.padding.MIN_MULTIPLICATIONS", 0)

    def scenario(wrap):
        x, weight, bias = leaves((16, 8), (21, 8), (21,))
        return wrap(lambda: gradients_of(lambda *a: F.linear(*a) / 8, x, weight, bias))()

    both_ways(scenario, 0.01, dtype=FP16, loss_scale=None, backend="inductor")
    pads = [zeros.args[0] for zeros in nodes(graphs[-1], "zeros")]
    assert pads == [[3], [3, 8], [16, 3]], "the bias, the weight and the gradient"
    [of_bias] = (n for n in nodes(graphs[-1], "sum") if n.args[1:2] == ([0],))
    assert of_bias.args[0].target is torch.ops.aten._to_copy.default, "it reads the 16-bit copy"


def test_a_weight_in_a_flat_buffer_is_not_taken_to_be_aligned(graphs):
    flat, x = torch.randn(80).cuda(), torch.randn(8, 8).cuda()
    weight = nn.Parameter(flat[4:68].view(8, 8))
    step = amppass.compile(lambda x: x @ weight, dtype=FP32)
    for start, traces in ((4, 1), (8, 1), (1, 2)):
        weight.data = flat[start : start + 64].view(8, 8)
        assert_same(step(x), x @ weight.detach(), 1e-5)
        assert step.trace_count == traces
    offsets = [
        n.meta["val"].storage_offset() for n in step.graph.graph.find_nodes(op="placeholder")
    ]
    assert sorted(offsets) == [0, 1] and len(graphs) == 2


def test_a_tensor_from_another_librarys_result_goes_to_the_default_device():
    numpy = pytest.importorskip("numpy")

    def scenario(wrap):
        @wrap
        def step(costs):
            orders = [numpy.argsort(row.cpu().numpy()) for row in costs]
            return torch.cat([torch.as_tensor(each, dtype=torch.int64) for each in orders])

        with torch.device("cuda"):
            return [step(torch.randn(2, 5)) for _ in range(2)]

    both_ways(scenario)
