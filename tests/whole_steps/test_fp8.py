"""`fp8=True`, emulated, against fp32 and against the rowwise recipe worked by hand."""

import warnings

import pytest
import torch
from support import BF16, FP16, FP32, assert_same, backends, eager, nodes, state_of, textbook
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import _torch
from amppass.ir import ops
from amppass.lowering.cpu import emulation

E4M3 = torch.float8_e4m3fn


def network(width=128):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(128, 128), nn.Linear(128, width), nn.GELU(), nn.Linear(width, 128)
    )


def gradients_of(model):
    def step(x, y):
        model.zero_grad()
        (model(x) - y).square().mean().backward()
        return [p.grad for p in model.parameters()]

    return step


def batch(size=128):
    return torch.randn(size, 128), torch.randn(size, 128)


def by_hand(a, b):
    """Each row and each column is scaled by a power of two, as far as 448 allows."""

    def rounded(x):
        x = x.double()
        scale = 2 ** (448 / x.abs().amax(1, keepdim=True)).log2().floor()
        return (x * scale).float().to(E4M3).double() / scale

    return (rounded(a) @ rounded(b.T).T).bfloat16().float()


@backends
def test_a_matmul_and_its_gradients_follow_the_rowwise_recipe(backend):
    x, w, g = (
        torch.randn(n, m) * torch.randn(n, 1).exp() for n, m in [(160, 128), (128, 144), (160, 144)]
    )
    head, g = torch.eye(144), g.bfloat16().float()

    @amppass.compile(dtype=BF16, fp8=True, backend=backend, audit=False)
    def step(x, w):
        y = x @ w
        return y, *torch.autograd.grad(y @ head, (x, w), g)

    got = step(x.requires_grad_(), w.requires_grad_())
    with torch.no_grad():
        want = by_hand(x, w), by_hand(g, w.T), by_hand(x.T, g)
        assert_same(got, want, 1e-3)
        for each, exact in zip(got, (x @ w, g @ w.T, x.T @ g), strict=True):
            assert 0.02 < (each - exact).norm() / exact.norm() < 0.045


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_forward_and_backward_run_in_fp8_but_for_the_output_layer(dtype):
    step, data = eager(gradients_of(network()), dtype=dtype, fp8=True), batch()
    assert_same(step(*data), gradients_of(network())(*data), 0.1)
    products = nodes(step.graph, "scaled_mm")
    assert len(products) == 5 and {n.args[0].meta["val"].dtype for n in products} == {E4M3}
    assert "the output layer does not run in fp8" in str(step.explain())
    assert not step.state_dict()["repairs"]
    assert 0.02 < amppass.compare(step, *data)[0].relative_error < 0.1


def test_the_forward_alone_accumulates_fast_also_when_it_is_repeated(monkeypatch):
    """Each of the three matmuls is known by its sizes."""
    x, w, head, calls = torch.randn(160, 128), torch.randn(128, 144), torch.randn(144, 8), []

    def kernel(a, b, a_scales, b_scales, out_dtype, use_fast_accum=False):
        calls.append((*a.shape, use_fast_accum))
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    def gradients(x, w):
        y = checkpoint(lambda: (x @ w).sin(), use_reentrant=False)
        return torch.autograd.grad((y @ head).sum(), (x, w))

    step = eager(gradients, dtype=BF16, fp8=True, audit=False)
    step(x.requires_grad_(), w.requires_grad_())
    monkeypatch.setattr(_torch, "multiplies_fp8", lambda _: True)
    monkeypatch.setattr(ops.aten, "_scaled_mm", kernel)
    step(x, w)
    assert sorted(calls) == [(128, 160, False), *[(160, 128, True)] * 2, (160, 144, False)]


@pytest.mark.parametrize(
    ("width", "reason", "count"), [(136, "multiples of 16", 3), (64, "too small", 2)]
)
def test_other_sizes_stay_in_16_bits_with_their_reason(width, reason, count):
    step = eager(gradients_of(network(width)), dtype=BF16, fp8=True)
    step(*batch())
    assert reason in str(step.explain()) and len(nodes(step.graph, "scaled_mm")) == count


def test_with_a_changing_batch_the_weights_gradients_stay_in_16_bits():
    step = eager(gradients_of(network()), dtype=BF16, fp8=True, audit=False)
    for data in map(batch, (128, 131, 150)):
        assert_same(step(*data), gradients_of(network())(*data), 0.1)
    assert step.trace_count == 2 and len(nodes(step.graph, "scaled_mm")) == 3


@backends
def test_zeros_and_outliers_make_no_nan_and_an_infinity_skips(backend):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-30)
    options = {"dtype": BF16, "fp8": True, "backend": backend, "audit": False}
    step, (x, y) = amppass.compile(textbook(model, optimizer), **options), batch()
    x[0], x[:, 1], x[2, 2], x[3] = 0, 0, 1e12, 1e-38
    assert step(x, y).isfinite() and not step.skipped
    before, x[5, 5] = state_of(model), torch.inf
    step(x, y)
    assert step.skipped
    assert_same(state_of(model), before)


def test_the_audit_moves_a_matmul_back_and_the_state_dict_keeps_that():
    def make():
        model = network()
        model[0].weight.data[:, 0] = 0
        return eager(gradients_of(model), dtype=BF16, fp8=True), model

    (step, model), (x, y) = make(), batch()
    x[:, 0] = 1e6  # it flushes the rest of each row, and meets only zeros
    with pytest.warns(RuntimeWarning, match="model.0#1/forward no longer runs in fp8"):
        got = step(x, y)
    assert_same(got, gradients_of(model)(x, y), 0.1)
    assert "times what fp8 should cost" in str(step.explain())
    resumed, _ = make()
    resumed.load_state_dict(step.state_dict())
    resumed(x, y)
    assert len(nodes(resumed.graph, "scaled_mm")) == len(nodes(step.graph, "scaled_mm")) == 4


def test_the_emulation_warns_once():
    emulation._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            eager(gradients_of(network()), fp8=True, audit=False)(*batch())
    assert sum("float8" in str(each.message) for each in seen) == 1
