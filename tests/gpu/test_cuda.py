"""Whole steps on CUDA."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cuda_support import HAS_BF16, graph_replays, kernels, needs_sm80
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    both_ways,
    changes,
    nodes,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import amppass
from amppass.audit import interpreter
from amppass.lowering.cuda import padding
from amppass.passes.chunks import logits as chunking
from gpu import simulator

SCALE = amppass.DynamicScale(1024.0)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0.0, F.gelu, batch_first=True, norm_first=True)
    return layer.cuda(), (4, 64, 64)


def conv_net():
    layers = nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 3, padding=1)).cuda(), (8, 8, 16, 16)


def data(shape):
    return torch.randn(2, *shape, device="cuda").unbind()


def warmed_up(make, optimizer=torch.optim.AdamW, **options):
    model, shape = make()
    opt = optimizer(model.parameters(), lr=1e-3)
    step = amppass.compile(textbook(model, opt), **options)
    for _ in range(3):
        step(*data(shape))
    return step, model, opt, data(shape)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param(FP32, 1e-3, marks=pytest.mark.slow), (FP16, 0.02), (BF16, 0.06)],
)
@pytest.mark.parametrize("make", [transformer, conv_net])
def test_results_match_eager(make, dtype, tolerance, backend):
    model, shape = make()
    twin, start = copy.deepcopy(model), weights(model)
    steps = [textbook(m, torch.optim.SGD(m.parameters(), 0.1, 0.9)) for m in (model, twin)]
    step = amppass.compile(
        steps[0], dtype=dtype, backend=backend, loss_scale=SCALE if dtype == FP16 else None
    )
    for _ in range(3):
        batch = data(shape)
        assert_same(step(*batch), steps[1](*batch), tolerance)
    got, want = (torch.cat([c.flatten() for c in changes(m, start)]) for m in (model, twin))
    assert_same(got, want, tolerance)


@pytest.mark.parametrize(
    "optimizer", [pytest.param(torch.optim.SGD, marks=pytest.mark.slow), torch.optim.AdamW]
)
def test_a_steady_call_never_waits_even_to_skip(optimizer):
    step, model, opt, batch = warmed_up(conv_net, optimizer, dtype=FP16, loss_scale=SCALE)
    before, poisoned = state_of(model), (batch[0] * torch.inf, batch[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*poisoned)
        skipped, after_skip = step.skipped, state_of(model)
        opt.param_groups[0]["lr"] /= 2
        step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert skipped and not step.skipped
    assert_same(after_skip, before)


def test_step_counts_move_to_the_device_also_after_a_checkpoint():
    step, _, opt, batch = warmed_up(conv_net, dtype=BF16, backend="eager")
    saved, traces = copy.deepcopy(opt.state_dict()), step.trace_count
    for state in saved["state"].values():
        state["step"] = state["step"].cpu()
    opt.load_state_dict(saved)
    step(*batch)
    assert all(state["step"].is_cuda and state["step"] == 4 for state in opt.state.values())
    assert step.trace_count == traces


@pytest.mark.parametrize("dtype", [FP16, pytest.param(BF16, marks=needs_sm80)])
def test_attention_runs_a_fused_16_bit_kernel(dtype):
    step, _, _, batch = warmed_up(transformer, dtype=dtype, loss_scale=None, backend="eager")
    fused = [n for n in step.graph.graph.nodes if "_scaled_dot_product" in str(n.target)]
    assert [node.meta["val"][0].dtype for node in fused] == [dtype, dtype]
    fastest = ("flash", "cudnn") if HAS_BF16 else ("efficient",)
    assert all(any(word in str(node.target) for word in fastest) for node in fused)
    words = (*fastest, "sdpa", "fmha")
    assert any(word in name.lower() for name in kernels(step, batch) for word in words)


def test_fusion_at_least_halves_the_kernel_count():
    counts = {}
    for backend in ("eager", "inductor"):
        step, _, _, batch = warmed_up(conv_net, dtype=FP16, loss_scale=SCALE, backend=backend)
        counts[backend] = len(kernels(step, batch))
    assert 0 < counts["inductor"] <= counts["eager"] / 2, counts


def test_reduce_overhead_replays_one_graph_that_can_skip():
    options = {"dtype": FP16, "loss_scale": SCALE, "mode": "reduce-overhead"}
    step, model, _, batch = warmed_up(conv_net, **options)
    losses = [step(*batch) for _ in range(4)]
    values, before = [loss.item() for loss in losses], state_of(model)
    assert values == sorted(set(values), reverse=True), "earlier results stay valid"
    assert graph_replays(step, (batch[0] * torch.inf, batch[1])) == 1
    assert step.skipped and step.get_scale() == 512
    assert_same(state_of(model), before)


@pytest.mark.slow
def test_an_overflow_in_the_forward_is_repaired_within_eight_calls():
    step, _, _, (x, y) = warmed_up(conv_net, dtype=FP16, loss_scale=SCALE)
    for _ in range(8):
        step(x * 1e5, y)
    assert not step.skipped and step.get_scale() == 1024
    assert step.state_dict()["widened"] == ["model.0#1"]


def test_each_call_of_a_window_is_one_cuda_graph():
    model, shape = conv_net()
    twin, start, batch = copy.deepcopy(model), weights(model), data(shape)
    steps = [textbook(m, torch.optim.SGD(m.parameters(), 0.1)) for m in (model, twin)]
    step = amppass.compile(steps[0], dtype=FP32, accumulation_steps=2, mode="reduce-overhead")
    for _ in range(6):
        step(*batch)
    assert [graph_replays(step, batch) for _ in range(2)] == [1, 1]
    for _ in range(4):
        steps[1](*batch)
    assert_same(changes(model, start), changes(twin, start), 1e-3)


def test_a_cuda_graph_with_collectives_is_released_before_its_group_ends(monkeypatch):
    released = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", lambda graph: released.append(graph))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        options = {"process_group": dist.group.WORLD, "mode": "reduce-overhead"}
        step, _, _, batch = warmed_up(conv_net, torch.optim.SGD, dtype=BF16, **options)
        assert graph_replays(step, batch) == 1 and not released
    finally:
        dist.destroy_process_group()
    assert len(released) == 1


@pytest.mark.skipif(simulator.is_running(), reason="the simulated GPU has no NCCL")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_step_with_nccl_trains_repairs_an_overflow_and_lets_its_group_end(mode):
    model, shape = conv_net()
    twin, start, (x, y) = copy.deepcopy(model), weights(model), data(shape)
    steps = [textbook(m, torch.optim.SGD(m.parameters(), 0.1)) for m in (model, twin)]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        options = {"process_group": dist.group.WORLD, "loss_scale": SCALE, "mode": mode}
        step = amppass.compile(steps[0], dtype=FP16, **options)
        for _ in range(4):
            assert_same(step(x, y), steps[1](x, y), 0.02)
        assert_same(changes(model, start), changes(twin, start), 0.02)
        for _ in range(8):
            step(x * 1e5, y)
        assert not step.skipped and step.state_dict()["widened"] == ["model.0#1"]
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*16 bits spoil")
@pytest.mark.parametrize(("offset", "size"), [(200.0, 1.0), (0.0, 1e-8)])
def test_a_spoiled_gradient_is_repaired_between_cuda_graphs(offset, size):
    """The first batches are harmless. The others cancel in the batch norm, or underflow."""
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16, eps=1e-30)).cuda()
    twin, (x, y) = copy.deepcopy(model), data((32, 16))
    steps = [textbook(m, torch.optim.SGD(m.parameters(), 0.0)) for m in (model, twin)]
    step = amppass.compile(steps[0], dtype=FP16, loss_scale=1.0, audit=4, mode="reduce-overhead")
    for call in range(7):
        step(x * size + offset if call > 2 else x, y)
    assert graph_replays(step, (x * size + offset, y)) == 1 and step.state_dict()["repairs"]
    steps[1](x * size + offset, y)
    assert_same(model[0].weight.grad, twin[0].weight.grad, 0.05)


def test_an_audit_without_room_on_the_gpu_keeps_its_activations_on_the_host(monkeypatch):
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(32, 32), nn.Tanh()))).cuda()
    step = amppass.compile(textbook(model, torch.optim.SGD(model.parameters())), dtype=BF16)
    batch, peaks, reports = data((2048, 32)), [], []
    for free in (2**40, 2**19):
        limits = {"cuda": free, "cpu": 2**40}
        monkeypatch.setattr(interpreter, "free_bytes", lambda device, x=limits: x[device.type])
        torch.cuda.reset_peak_memory_stats()
        reports.append(step.audit(*batch).layers)
        peaks.append(torch.cuda.max_memory_allocated())
    assert reports[0] == reports[1] != () and peaks[0] - peaks[1] > 8 * batch[0].nbytes


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_step_stops_for_an_opaque_call_and_a_real_kernel(mode):
    def scenario(wrap):
        random.seed(0)
        model, calls = nn.Linear(16, 16).cuda(), []

        @amppass.host
        def ranks(x):
            calls.append(len(calls))
            return torch.from_numpy(x.cpu().numpy().argsort().argsort()).cuda()

        def loss_of(x, y):
            out = model(x * random.uniform(1, 2))
            return F.multi_margin_loss(out, ranks(y[:, 0].tanh()))

        step = wrap(textbook(model, torch.optim.SGD(model.parameters(), 0.1), loss_of))
        return [step(*data((16, 16))) for _ in range(5)], calls

    both_ways(scenario, 0.02, dtype=BF16, backend="inductor", mode=mode)


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.slow)])
def test_logits_in_chunks_with_a_padded_vocabulary(mode, monkeypatch):
    monkeypatch.setattr(chunking, "MIN_BYTES", 0)
    monkeypatch.setattr(chunking, "_extra_seconds", lambda *_: 0)
    monkeypatch.setattr(padding, "MIN_MULTIPLICATIONS", 0)
    head, x = nn.Linear(16, 101).cuda(), torch.randn(300, 16, device="cuda")
    labels = torch.randint(101, (300,), device="cuda")

    def gradients(x):
        return torch.autograd.grad(F.cross_entropy(head(x), labels), (x, *head.parameters()))

    step = amppass.compile(gradients, dtype=BF16, mode=mode, audit=False)
    for _ in range(3 if mode else 1):
        assert_same(step(x.requires_grad_()), gradients(x), 0.02)
    assert "chunked_loss" in step.graph.code


@pytest.mark.slow
def test_a_budget_holds_with_dropout():
    def peak(budget):
        torch.manual_seed(0)
        layers = (each for _ in range(8) for each in (nn.Linear(32, 32), nn.GELU(), nn.Dropout()))
        model, batch = nn.Sequential(*layers).cuda(), data((4096, 32))
        update = textbook(model, torch.optim.SGD(model.parameters(), 0.1))
        step = amppass.compile(update, dtype=BF16, memory_budget=budget, audit=False)
        step(*batch)  # Inductor times its kernels, with a buffer of the size of the card's cache
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() - sum(x.nbytes for x in batch)
        step(*batch)
        return torch.cuda.max_memory_allocated() - held, weights(model)

    (whole, want), (less, got) = peak(None), peak(0.9)
    assert less <= 0.9 * whole
    assert_same(got, want, 1e-3)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fp8_follows_fp32(backend):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 8)).cuda()

    def gradients(x):
        return torch.autograd.grad(model(x).square().mean(), (x, model[0].weight))

    x = torch.randn(512, 512, device="cuda", requires_grad=True)
    step = amppass.compile(gradients, dtype=BF16, fp8=True, backend=backend, audit=False)
    assert_same(step(x), gradients(x), 0.08)
    assert len(nodes(step.graph, "scaled_mm")) == 3


def test_a_steady_evaluation_that_overflows_gives_what_fp32_gives():
    model, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    step = amppass.compile(torch.no_grad()(lambda x: model(x)), backend="eager")
    for factor in (1, 1, 1, 1e6, 1):
        assert_same(step(factor * x), model(factor * x).detach(), 0.01)


@pytest.mark.slow
def test_a_batch_with_far_fewer_rows_needs_no_new_compile():
    """Inductor would fuse a norm's two reductions only from 5 million elements on."""
    weight = torch.randn(512, device="cuda", requires_grad=True)

    def gradients(x):
        x = x.detach().requires_grad_()
        normed = x * x.square().mean(-1, keepdim=True).rsqrt() * weight
        return torch.autograd.grad(normed.sin().sum(), (x, weight))

    step = amppass.compile(gradients, dtype=FP32)
    for length in (100, 1300, 90):
        x = torch.randn(8, length, 512, device="cuda")
        assert_same(step(x), gradients(x), 1e-4)
    assert step.trace_count == 2 and "outside the range" not in str(step.explain())
