"""Ops that fake tensors cannot go through run on their real kernels, or in another form."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, both_ways, eager, matmul_dtypes, nodes
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import rnn

import amppass


@torch.library.custom_op("amppass_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
torch.manual_seed(0)  # the fixture that seeds comes after the import
LSTM = nn.LSTM(6, 3).requires_grad_(False)
GRAPH = (torch.arange(25.0).reshape(5, 5) % 3).to_sparse()
COMPRESSED = GRAPH.to_sparse_csr()


def packed(h, labels):
    sequences = rnn.pack_padded_sequence(h.expand(4, -1, -1), labels % 4 + 1, enforce_sorted=False)
    return rnn.pad_packed_sequence(LSTM(sequences)[0])[0]


def packed_and_labelled(h, labels):
    """The loss shows that the padded length, which data decides, is the length of the labels."""
    lengths = (labels >= 0).sum() - torch.arange(3)
    sequences = rnn.pack_padded_sequence(h.expand(3, -1, -1), lengths, True, enforce_sorted=False)
    states = rnn.pad_packed_sequence(LSTM(sequences)[0], batch_first=True)[0]
    return F.cross_entropy(states.mT, labels.expand(3, -1) % 3)


def jagged(h, labels):
    rows = torch.nested.as_nested_tensor([h[:2], h[2:]], layout=torch.jagged)
    return F.linear(rows, h[:3]).relu().values()


OPS = {
    "custom": lambda h, labels: cube(h),
    "ctc": lambda h, labels: F.ctc_loss(
        h.log_softmax(1)[:, None], labels[None, :2] % 5 + 1, torch.tensor([5]), torch.tensor([2])
    ),
    "margin": lambda h, labels: F.multi_margin_loss(h, labels),
    "lstsq": lambda h, labels: torch.linalg.lstsq(h[:, :2], h[:, 2:], driver="gels").solution,
    "pool": lambda h, labels: F.fractional_max_pool3d(h.expand(1, 4, -1, -1), 2, (2, 2, 2)),
    "packed": packed,
    "labelled": packed_and_labelled,
    "to_sparse": lambda h, labels: (h.relu().to_sparse() * 2).to_dense(),
    "sparse_mm": lambda h, labels: torch.sparse.mm(GRAPH, h[:5]),
    "compressed": lambda h, labels: COMPRESSED @ h[:5],
    "to_compressed": lambda h, labels: h.detach().relu().to_sparse_csr() @ h.T,
    "jagged": jagged,
    "gamma": lambda h, labels: torch.distributions.Gamma(h.exp(), 1.0).rsample(),
    "size_from_data": lambda h, labels: h.new_zeros(
        int(labels.max() + (h[0] > 0).sum()) + 1, 6
    ).index_add(0, labels, h),
    "cond": lambda h, labels: (torch.cond if amppass.capture.is_capturing() else plain_cond)(
        labels[0] > 2, torch.sin, torch.cos, (h,)
    ),
}


def plain_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def gradients_through(op, sizes=(5,)):
    def scenario(wrap):
        layer = nn.Linear(4, 6)

        @wrap
        def step(x, labels):
            layer.zero_grad()
            result = op(layer(x), labels)
            result.sin().sum().backward()
            return result.detach(), layer.weight.grad

        return [step(torch.randn(n, 4), torch.randint(6, (n,))) for n in sizes * (8 // len(sizes))]

    return scenario


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", OPS)
def test_an_op_runs_with_its_derivative(name):
    assert both_ways(gradients_through(OPS[name]), 1e-4).trace_count <= 3


@pytest.mark.parametrize("name", ["custom", "margin", "packed", "labelled", "size_from_data"])
def test_its_sizes_can_change(name):
    assert both_ways(gradients_through(OPS[name], (5, 7, 6, 7)), 1e-4).trace_count <= 4


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_loss_scale_comes_off_in_front_of_a_real_kernel(backend):
    def op(h, labels):
        return sum(OPS[name](h, labels).sum() for name in ("custom", "packed", "size_from_data"))

    options = {"dtype": FP16, "loss_scale": 64.0, "backend": backend, "audit": False}
    step = both_ways(gradients_through(lambda *x: op(*x) / 20, (5, 7)), 0.02, **options)
    assert set(matmul_dtypes(step.graph)) == {FP16}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (BF16, 0.03), (FP16, 4e-3)]
)
def test_a_grouped_matmul_is_cast_whatever_its_alignment(dtype, tolerance):
    x, experts = torch.randn(9, 12, requires_grad=True), nn.Parameter(torch.randn(3, 12, 4))
    offsets = torch.tensor([4, 4, 9], dtype=torch.int32)

    def gradients():
        out = F.grouped_mm(x, experts, offs=offsets)
        return out.detach(), torch.autograd.grad(out.square().sum(), (x, experts))

    step = eager(gradients, dtype=dtype, loss_scale=2.0)
    assert_same(step(), gradients(), tolerance)
    assert [node.meta["val"].dtype for node in nodes(step.graph, "grouped_mm")] == [dtype] * 3
    assert step.explain().share_in_16_bits == (dtype != torch.float32)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("makes_mask", [False, True])
def test_flex_attention_is_cast(has_bias, makes_mask):
    q, k, v = (torch.randn(2, heads, 6, 16, requires_grad=True) for heads in (4, 2, 2))
    bias, documents = nn.Parameter(torch.randn(4, 6)), torch.tensor([[0] * 6, [0, 0, 1, 1, 1, 2]])

    def make_mask():
        def is_visible(b, h, i, j):
            return (i >= j) & (documents[b][i] == documents[b, j])

        return create_block_mask(is_visible, 2, None, 6, 6, device="cpu")

    def with_gradients(out):
        return out.detach(), torch.autograd.grad(
            out.square().sum(), (q, k, v, bias)[: 3 + has_bias]
        )

    made = make_mask()

    @eager(dtype=BF16)
    def step():
        modify = (lambda score, b, h, i, j: score + bias[h, j]) if has_bias else None
        mask = make_mask() if makes_mask else made
        return with_gradients(flex_attention(q, k, v, modify, mask, enable_gqa=True))

    for _ in range(2):
        visible = (documents[:, None, :, None] == documents[:, None, None]).tril()
        added = torch.where(visible, bias[:, None] * has_bias, -torch.inf)
        want = F.scaled_dot_product_attention(q, k, v, added, enable_gqa=True)
        assert_same(step(), with_gradients(want), 0.03)
        documents[0, 3:] = 1
    assert step.explain().share_in_16_bits == 1 and step.trace_count == 1


def test_flex_attention_with_python_floats_in_its_function():
    q = torch.randn(2, 2, 6, 16, requires_grad=True)

    def capped(score, b, h, i, j):
        return 2.0 * torch.tanh(score / 2.0) + (i - j) * 0.1

    def gradient(out):
        return torch.autograd.grad(out.square().sum(), q)

    places = torch.arange(6)
    want = gradient(capped(q @ q.mT / 4, 0, 0, places[:, None], places).softmax(-1) @ q)
    assert_same(eager(lambda: gradient(flex_attention(q, q, q, capped)), dtype=BF16)(), want, 0.03)


def test_another_higher_order_operator_runs_as_an_opaque_call_or_is_refused_by_name():
    def doubled(x):
        return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), (x,))[0]

    step = eager(doubled)
    assert [step(torch.tensor(n)).item() for n in (1.0, 3.0)] == [16, 12]
    with pytest.raises(amppass.CaptureError, match="while_loop"):
        step(torch.tensor(1.0, requires_grad=True))


def test_a_custom_op_whose_first_call_ever_is_in_the_step():
    @torch.library.custom_op("amppass_tests::first_call", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, grad: 2 * grad)
    weight = torch.nn.Parameter(torch.ones(2))
    eager(lambda: doubled(weight).sum().backward())()
    assert weight.grad.tolist() == [2, 2]
