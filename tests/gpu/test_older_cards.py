"""bf16 and fp8 on a card without instructions for them, such as a T4. They hold on any card."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cuda_support import HAS_BF16, HAS_FP8
from support import BF16, FP16, assert_same, changes, matmul_dtypes, nodes, textbook, weights
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amppass
from amppass.passes.chunks import logits

pytestmark = pytest.mark.filterwarnings("ignore:This GPU has no instructions")


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_the_loss_in_chunks_works_in_bf16(backend, monkeypatch):
    monkeypatch.setattr(logits, "MIN_BYTES", 0)
    monkeypatch.setattr(logits, "MAX_SLOWDOWN", torch.inf)
    head, x = nn.Linear(16, 104).cuda(), torch.randn(300, 16, device="cuda", requires_grad=True)
    labels = torch.randint(104, (300,), device="cuda")

    def gradients(x):
        return torch.autograd.grad(F.cross_entropy(head(x), labels), (x, head.weight))

    step = amppass.compile(gradients, dtype=BF16, backend=backend, audit=False)
    assert_same(step(x), gradients(x), 0.02)
    assert "chunked_loss" in step.graph.code


def test_a_model_that_is_stored_in_bf16_compiles():
    model, batch = nn.Linear(16, 16).to("cuda", BF16), torch.randn(2, 8, 16).to("cuda", BF16)
    twin, start = copy.deepcopy(model).float(), weights(model)
    ours, plain = (textbook(m, torch.optim.SGD(m.parameters(), 1.0)) for m in (model, twin))
    assert_same(amppass.compile(ours)(*batch).float(), plain(*batch.float()), 0.01)
    assert_same(changes(model.float(), start), changes(twin, start), 0.02)


def test_the_seed_of_efficient_attention_never_serves_as_a_buffer_on_the_gpu():
    """A T4 has no other fused kernel. The argmax needs a buffer like the seed, after its end."""

    def attend(q):
        out = F.scaled_dot_product_attention(q, q, q, dropout_p=1e-9)  # too little to drop any
        [gradient] = torch.autograd.grad(out.sin().sum(), q)
        return gradient * (gradient.flatten().argmax() >= 0)

    q = torch.randn(1, 2, 16, 16, device="cuda", requires_grad=True)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        got = amppass.compile(attend, dtype=FP16, loss_scale=None, audit=False)(q)
    assert_same(got, attend(q), 0.01)


@pytest.mark.skipif(HAS_FP8, reason="this card multiplies fp8")
def test_emulated_fp8_gives_inductor_no_tensor_of_fp8(graphs):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))).cuda()

    def gradients(x):
        return torch.autograd.grad(model(x).square().mean(), (x, model[0].weight))

    x = torch.randn(128, 128, device="cuda", requires_grad=True)
    step = amppass.compile(gradients, dtype=BF16, fp8=True, audit=False)
    assert_same(step(x), gradients(x), 0.08)
    assert nodes(step.graph, "to_fp8") and not nodes(graphs[-1], "to_fp8")


@pytest.mark.parametrize(
    ("usual", "given", "runs_in"),
    [(FP16, None, FP16), (BF16, None, BF16 if HAS_BF16 else FP16), (BF16, BF16, BF16)],
)
def test_only_a_dtype_that_is_passed_is_emulated(usual, given, runs_in, request):
    before = torch.get_autocast_dtype("cuda")
    request.addfinalizer(lambda: torch.set_autocast_dtype("cuda", before))
    torch.set_autocast_dtype("cuda", usual)
    model = nn.Linear(8, 8).cuda()
    update = textbook(model, torch.optim.SGD(model.parameters()))
    step = amppass.compile(update, dtype=given, backend="eager")
    step(*torch.randn(2, 4, 8, device="cuda"))
    assert set(matmul_dtypes(step.graph)) == {runs_in}
    assert (step.get_scale() > 1) == (runs_in == FP16)
