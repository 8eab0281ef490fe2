"""`mode="reduce-overhead"` around what a CUDA graph cannot hold, or cannot find again."""

import types

import pytest
import torch
import torch.nn.functional as F
from cuda_support import graph_replays
from support import BF16, FP16, FP32, assert_same, both_ways, state_of
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

import amppass

GRAPHED = {"backend": "inductor", "mode": "reduce-overhead", "audit": False}
CALLS = 40


@pytest.fixture
def recordings(monkeypatch):
    """Without the empty graph that Inductor records whenever it starts a pool of memory."""
    made, record = [], CUDAGraphTreeManager.record_function

    def count_and_record(*args, **kwargs):
        made.append(None)
        return record(*args, **kwargs)

    monkeypatch.setattr(CUDAGraphTreeManager, "record_function", count_and_record)
    return made


def assert_settles(counts):
    """`counts` are the recordings so far, after each call."""
    assert 0 < counts[-CALLS // 2] == counts[-1] <= 6, counts


@pytest.mark.parametrize(
    ("stored", "window", "set_to_none"),
    [
        *((FP32, 2, True), (FP32, 3, False), (BF16, 3, True)),
        *(pytest.param(FP32, 1, each, marks=pytest.mark.slow) for each in (True, False)),
    ],
)
def test_the_update_may_stay_outside_the_step(recordings, stored, window, set_to_none):
    counts = []

    def scenario(wrap):
        model, kept = nn.Linear(8, 4).to("cuda", stored), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        step = wrap(lambda x: model(x).square().mean().backward())
        for call, x in enumerate(torch.randn(CALLS, 16, 8).to("cuda", stored), 1):
            step(x)
            counts.append(len(recordings))
            if call % window == 0:
                optimizer.step()
                kept.append(model.weight.grad)  # so the next one cannot have its address
                optimizer.zero_grad(set_to_none)
        return kept, state_of(model)

    both_ways(scenario, 1e-5 if stored == FP32 else 0.02, dtype=stored, **GRAPHED)
    assert_settles(counts)


def test_the_loop_may_replace_a_weight_a_buffer_and_what_the_step_writes(recordings):
    counts = []

    def scenario(wrap):
        model, world, kept = nn.Linear(8, 4).cuda(), types.SimpleNamespace(), []
        model.register_buffer("mask", None)

        @wrap
        def step(x):
            out = model(x) * model.mask
            world.total.add_(out.detach())
            return torch.autograd.grad(out.square().mean(), model.weight)[0]

        for x in torch.randn(CALLS, 16, 8).cuda():
            model.mask, world.total = x[0, :4].clone().expand(16, 4), torch.ones(4, 16).cuda().T
            model.weight.data = model.weight.data - 0.01 * step(x)
            kept.append((model.weight.data, model.mask, world.total))
            counts.append(len(recordings))
        return kept

    both_ways(scenario, **GRAPHED)
    assert_settles(counts)


def test_a_weight_that_moves_once_is_still_used_where_it_lies(recordings):
    def scenario(wrap):
        layer, x = nn.Linear(256, 256, bias=False).cuda(), torch.randn(2, 256).cuda()
        step, first = wrap(lambda x: layer(x).detach()), layer.weight.data
        seen, layer.weight.data = [step(x) for _ in range(3)], 2 * first
        held = torch.cuda.memory_allocated()
        seen += [step(x) for _ in range(3)]
        assert torch.cuda.memory_allocated() - held < first.nbytes
        return seen

    both_ways(scenario, **GRAPHED)
    assert len(recordings) == 2


@pytest.mark.parametrize("devices", [["cuda"], ["cuda", "cpu", "cuda"]], ids="-".join)
def test_own_generators_draw_as_in_plain_pytorch(recordings, devices):
    counts = []

    def scenario(wrap):
        model, x, seen = nn.Linear(8, 8).cuda(), torch.randn(16, 8).cuda(), []
        generators = [torch.Generator(each).manual_seed(i) for i, each in enumerate(devices)]
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x):
            out = model(x)
            for each in generators:
                out = out + torch.randn(x.shape, generator=each, device=each.device).cuda()
            kept = torch.bernoulli(torch.full_like(out, 0.5), generator=generators[0])
            (out * kept).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return out.detach(), kept

        for call in range(8):
            if call == 5:
                generators[0].manual_seed(7)
            seen.append((step(x), [each.get_state().tolist() for each in generators]))
            counts.append(len(recordings))
        return seen, state_of(model)

    both_ways(scenario, **GRAPHED)
    assert 0 < counts[-4] == counts[-1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(FP16, 4e-3), (BF16, 0.03)])
def test_a_grouped_matmul_follows_its_offsets(recordings, dtype, tolerance):
    experts, counts = nn.Parameter(torch.randn(3, 16, 8).cuda()), []

    def gradients(x, out):
        return torch.autograd.grad(out.square().mean(), (x, experts))

    @amppass.compile(dtype=dtype, loss_scale=None, **GRAPHED)
    def step(x, sizes):
        return gradients(x, F.grouped_mm(x, experts, offs=sizes.cumsum(0).int()))

    for first in range(6):
        x, sizes = torch.randn(32, 16).cuda().requires_grad_(), [8 * (first % 3), 8, 0]
        sizes[-1] = len(x) - sum(sizes)
        batch = x, torch.tensor(sizes).cuda()
        want = torch.cat([rows @ each for rows, each in zip(x.split(sizes), experts, strict=True)])
        assert_same(step(*batch), gradients(x, want), tolerance)
        counts.append(len(recordings))
    assert 0 < counts[-3] == counts[-1]
    has_kernel = dtype == BF16 and torch.cuda.get_device_capability()[0] in (9, 10)
    assert (graph_replays(step, batch) == 1) == has_kernel
