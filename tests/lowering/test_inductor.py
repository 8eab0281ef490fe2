"""The default backend. Each test compiles, so each checks several things."""

import copy
import gc
import logging

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    batch,
    both_ways,
    changes,
    mlp,
    nan_batch,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import _torch
from amppass.lowering.inductor import compiler


class HostReads(TorchDispatchMode):
    """Counts the ops that would make the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
        )
        return op(*args, **kwargs or {})


def kernels_run(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events()]


@torch._inductor.config.patch(fx_graph_cache=False)
@pytest.mark.slow
def test_adamw_in_fp16(caplog, monkeypatch):
    monkeypatch.setattr(compiler, "LONG_COMPILE_NODES", 10)
    model = mlp()
    twin, start = copy.deepcopy(model), weights(model)
    opt, twin_opt = (torch.optim.AdamW(m.parameters(), lr=0.01, eps=0.01) for m in (model, twin))
    step = amppass.compile(
        textbook(model, opt),
        dtype=FP16,
        loss_scale=amppass.DynamicScale(256.0),
        options={"cpp.enable_kernel_profile": True},
    )
    addresses = [p.data_ptr() for p in model.parameters()]
    with caplog.at_level(logging.WARNING):
        for _ in range(4):
            data = batch()
            assert_same(step(*data), textbook(twin, twin_opt)(*data), 0.01)
            for each in (opt, twin_opt):
                each.param_groups[0]["lr"] *= 0.5
    assert_same(changes(model, start), changes(twin, start), 0.01)
    assert sum("compiling train_step" in message for message in caplog.messages) == 1

    moments = [state["exp_avg"].data_ptr() for state in opt.state.values()]
    before, poisoned = state_of(model, opt), nan_batch()
    with HostReads() as reads:
        step(*poisoned)
    assert reads.count == 0 and step.skipped and step.get_scale() == 128
    assert_same(state_of(model, opt), before)

    events = kernels_run(lambda: step(*data))
    kernels = [name for name in events if "cpp_fused" in name]
    assert len(kernels) <= 6, "five matmuls leave room for six kernels"
    assert any(
        all(op in name for op in ("unscale", "finite_check", "commit", "addcdiv"))
        for name in kernels
    )
    assert not {"aten::_to_copy", "aten::where", "aten::sum", "aten::mul"}.intersection(events)
    assert addresses == [p.data_ptr() for p in model.parameters()]
    assert moments == [state["exp_avg"].data_ptr() for state in opt.state.values()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gets_the_gradient_of_the_mask_that_its_forward_used(reentrant):
    gain = nn.Parameter(torch.ones(256))

    @amppass.compile(dtype=FP32)
    def step(x):
        gain.grad = None
        out = checkpoint(lambda h: F.dropout(h * gain, 0.5).sin(), x, use_reentrant=reentrant)
        out.sum().backward()
        return out.detach()

    outputs = []
    for _ in range(2):
        outputs.append(step(torch.full((256,), 0.25, requires_grad=True)))
        kept = outputs[-1] != 0
        assert 64 < kept.sum() < 192
        assert_same(gain.grad, kept * 0.5 * torch.tensor(0.5).cos(), 1e-6)
    assert not torch.equal(*outputs)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_emulated_matmul_really_rounds(dtype, backend, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: False)
    x, identity = torch.randn(32, 32), torch.eye(32)
    x[0, 0] = 1e-9
    step = amppass.compile(
        lambda a, b: (a @ b * 1.001, b * 3 @ a.to(dtype).float()), dtype=dtype, backend=backend
    )
    operand_rounded, result_rounded = step(x, identity)
    assert_same(operand_rounded, x.to(dtype).float() * 1.001)
    assert_same(result_rounded, (3 * x.to(dtype).float()).to(dtype).float())


@pytest.mark.slow
def test_native_16_bit_kernels_with_attention_and_convolution(monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)

    def scenario(wrap):
        model, opt = sgd(
            nn.Sequential(nn.Conv2d(2, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))
        )
        start = weights(model)
        step = wrap(textbook(lambda x: F.scaled_dot_product_attention(*model(x).chunk(3, 1)), opt))
        losses = [step(*torch.randn(2, 4, 2, 8, 8)) for _ in range(2)]
        return losses, changes(model, start)[0], list(model.buffers())

    both_ways(scenario, 0.05, dtype=BF16, backend="inductor")


def test_branches_constants_and_generators():
    def scenario(wrap):
        total, generator = torch.zeros(2), torch.Generator().manual_seed(1)

        @wrap
        def step(x):
            total.add_(torch.tensor([1.0, 2.0]) * torch.rand(2, generator=generator))
            return total.mul_(2).clone() if x.sum() > 0 else total.clone()

        return [step(torch.full((2,), sign)) for sign in (1.0, -1.0, 1.0, -1.0)]

    assert both_ways(scenario, backend="inductor").trace_count == 2


def test_a_missing_compiler_is_named_before_anything_changes():
    model, opt = sgd(momentum=0.9)
    step, before = amppass.compile(textbook(model, opt)), state_of(model, opt)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(amppass.AmpError, match=r"needs a C\+\+ compiler.*backend=\"eager\""),
    ):
        step(*batch())
    assert_same(state_of(model, opt), before)
    assert step(*batch()).isfinite()


def test_an_interrupted_compile_loses_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, opt = sgd()
    step, data = amppass.compile(textbook(model, opt)), batch()
    textbook(model, opt)(*data)
    before = state_of(model), model[0].weight.grad.clone()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_torch, "inductor_compile", interrupt)
        step(*data)
    assert_same((state_of(model), model[0].weight.grad), before)
    assert step(*data).isfinite() and step.trace_count == 1


def test_equal_results_do_not_share_memory():
    step = amppass.compile(lambda w: ((y := w + 1).clone(), y.clone(), y * 1, w.clone()))
    for w in torch.randn(2, 4):
        assert len({x.untyped_storage().data_ptr() for x in (*step(w), w)}) == 5


def test_no_finalizer_runs_while_inductor_traces_the_graph(monkeypatch):
    """Its ops would join the graph, and one on a CPU tensor rules out a CUDA graph."""
    collects, original = [], _torch.inductor_compile

    def noting(*args):
        collects.append(gc.isenabled())
        return original(*args)

    monkeypatch.setattr(_torch, "inductor_compile", noting)
    amppass.compile(torch.sin)(torch.ones(4))
    assert collects == [False] and gc.isenabled()


def test_a_custom_op_behind_many_layers_compiles():
    """Torch 2.11 would describe each of the 2^40 paths to its operand."""

    @torch.library.custom_op("amppass_tests::doubled_at_the_end", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_fake(lambda x: torch.empty_like(x))

    def deep(x):
        for _ in range(40):
            x = x @ x
        return doubled(x)

    x = torch.eye(8)
    assert_same(amppass.compile(deep, dtype=FP32)(x), 2 * x)


def test_a_batch_is_mixed_with_a_permutation_of_itself():
    def mixup(x):
        order = torch.randperm(len(x))
        return x + x[order], order

    x = torch.randn(5, 3)
    mixed, order = amppass.compile(mixup, dtype=FP32)(x)
    assert sorted(order.tolist()) == [0, 1, 2, 3, 4]
    assert_same(mixed, x + x[order])


@pytest.mark.parametrize("sizes", [(4, 5, 6, 7), (4, 4, 4, 4)])
def test_a_first_call_that_only_accumulates_is_not_compiled(sizes, graphs):
    """One graph accumulates and one updates, whether or not the sizes turn out to change."""
    model = mlp()
    twin, batches = copy.deepcopy(model), [batch(size) for size in sizes]
    step = amppass.compile(textbook(*sgd(model)), dtype=FP32, accumulation_steps=2)
    step(*batches[0])
    assert not graphs
    for each in batches[1:]:
        step(*each)
    assert len(graphs) == 2
    _, optimizer = sgd(twin)
    for window in (batches[:2], batches[2:]):
        for x, y in window:
            (F.mse_loss(twin(x), y) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(weights(model), weights(twin), 1e-5)
