"""What makes a compiled step fast and small must not change what it computes."""

import copy
import gc
import warnings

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
    eager,
    mlp,
    nan_batch,
    nodes,
    peak_bytes,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import _torch
from amppass.lowering.cpu import emulation, update_loops


def deep(layers=5, width=8):
    return nn.Sequential(
        *(nn.Linear(8 if i == 0 else width, width) for i in range(layers - 1)), nn.Linear(width, 4)
    )


def clipped_with_ema(make_optimizer, wrap, clears_first=True):
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten())
    model = nn.Sequential(model.to(memory_format=torch.channels_last), deep(width=7))
    ema, opt = weights(model), make_optimizer(model.parameters(), lr=0.01)

    @wrap
    def step(x, y):
        if clears_first:
            opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        with torch.no_grad():
            for average, weight in zip(ema, model.parameters(), strict=True):
                average.lerp_(weight, 0.1)
        if not clears_first:
            opt.zero_grad()
        return norm

    return step, lambda: (
        [*weights(model), *ema],
        [p.grad for p in model.parameters()],
        state_of(opt),
    )


@pytest.mark.parametrize("clears_first", [True, False])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RMSprop", "Adagrad", "Adafactor", "SGD"])
def test_shared_sweeps_give_the_plain_update(name, clears_first, graphs):
    def scenario(wrap):
        step, observe = clipped_with_ema(getattr(torch.optim, name), wrap, clears_first)
        return [step(*batch()) for _ in range(3)], observe()

    both_ways(scenario, backend="inductor")
    assert len(graphs) == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-4), (FP16, 0.02)])
def test_shared_kernels_update_every_parameter_and_skip(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(update_loops, "MIN_SHARED", 4)
    monkeypatch.setattr("amppass.lowering.cpu.threads.MAX_MULTIPLICATIONS", 0)

    def momentum(parameters, lr):
        return torch.optim.SGD(parameters, lr=lr, momentum=0.9)

    def compiled(step):
        scale = amppass.DynamicScale(256.0, growth_interval=1)
        profile = {"cpp.enable_kernel_profile": True}
        return amppass.compile(step, dtype=dtype, loss_scale=scale, options=profile)

    runs, data = [], [batch() for _ in range(5)]
    for wrap in (lambda step: step, compiled):
        torch.manual_seed(0)
        step, observe = clipped_with_ema(momentum, wrap)
        earlier = [(step(*each), observe()[1]) for each in data]
        runs.append((earlier, observe()))
    assert_same(runs[1], runs[0], tolerance)

    before = observe()[0]
    with torch.profiler.profile() as profile:
        norm = step(*nan_batch())
    updates = [event.name for event in profile.events() if "lerp" in event.name]
    assert len(updates) == 12 and len(set(updates)) == (1 if dtype == FP32 else 2)
    assert norm.isnan() and step.skipped and not any(grad.any() for grad in observe()[1])
    assert_same(observe()[0], before)


def test_a_sweep_reads_what_another_overwrites_as_it_was(graphs, monkeypatch):
    monkeypatch.setattr(update_loops, "MIN_SHARED", 1)

    def scenario(wrap):
        a, b, c, count = (torch.randn(shape) for shape in [(4, 4)] * 3 + [()])

        @wrap
        def step():
            old_a, old_b, before = a.t().clone(), b.t().clone(), count.clone()
            count.add_(1)
            a.add_(old_b.contiguous() * before), b.add_(old_a.contiguous())
            c.add_(c.view(-1).view(4, 4) * count)

        step(), step(), step()
        return a, b, c

    both_ways(scenario, backend="inductor")
    assert len(graphs) > 1


def test_a_loop_reads_the_old_value_from_a_copy_that_inductor_drops(monkeypatch):
    monkeypatch.setattr(update_loops, "MIN_SHARED", 2)

    def scenario(wrap):
        a, b = torch.randn(5), torch.randn(5)

        @wrap
        def step():
            old_a, old_b = a.repeat(1), b.repeat(1)
            a.add_(old_b), b.add_(old_a)

        step(), step()
        return a, b

    both_ways(scenario, backend="inductor")


def test_shared_loops_hold_the_step_counts_and_name_a_spoiled_weight(graphs):
    tables = nn.ModuleList(nn.Embedding(rows, 4) for rows in (2, 2, 30, 2, 2, 2, 2, 2))
    opt, rows = torch.optim.AdamW(tables.parameters(), eps=1.0), torch.arange(2)

    @amppass.compile(dtype=FP32)
    def step():
        sum(table(rows).sum() for table in tables).backward()
        opt.step()
        opt.zero_grad()

    step(), step()
    opt.param_groups[0]["eps"] = 0.0
    with pytest.warns(RuntimeWarning, match=r"^tables.2.weight became not finite"):
        for _ in range(4):
            step()
    assert [state["step"] for state in opt.state.values()] == [6] * 8
    assert len(nodes(graphs[-1], "call_in_place")) == 1
    assert not nodes(graphs[-1], "pow") and not nodes(graphs[-1], "update_check")


@pytest.mark.parametrize(
    ("gradient", "norm", "skips"),
    [(3.0, 6.0, False), (1e30, torch.inf, False), (torch.inf, torch.inf, True)],
)
def test_the_norm_and_the_check_keep_their_meanings_in_one_sum(gradient, norm, skips, graphs):
    weight = nn.Parameter(torch.zeros(4))

    @amppass.compile(dtype=FP32)
    def step(x):
        weight.grad = None
        weight.backward(x)
        return nn.utils.clip_grad_norm_([weight], 1.0)

    assert step(torch.full((4,), gradient)) == norm and step.skipped == skips
    # The one norm that is left is that of the norms.
    assert [len(nodes(graphs[0], name)) for name in ("sum", "linalg_vector_norm")] == [1, 1]


@pytest.mark.parametrize(("shape", "sums"), [((512, 384), 2), ((2051, 64), 2), ((363, 363), 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_gradient_is_summed_in_rows(shape, sums, is_transposed, graphs):
    x = torch.randn(shape).T if is_transposed else torch.randn(shape)
    weight = nn.Parameter(torch.zeros_like(x))

    @amppass.compile(dtype=FP32)
    def step(x):
        weight.grad = None
        weight.backward(x)
        return nn.utils.clip_grad_norm_([weight], 1.0)

    assert_same(step(x), x.double().norm().float(), 1e-6)
    assert len(nodes(graphs[0], "sum")) == sums
    for element, skips in [(1e30, False), (-torch.inf, True), (torch.nan, True)]:
        x[-1, -1] = element
        step(x)
        assert step.skipped == skips


def test_a_checkpoint_saves_memory():
    blocks = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
        for _ in range(4)
    )
    x, peaks, gradients = torch.randn(1024, 8), [], []
    for run in (
        lambda block, h: block(h),
        lambda block, h: checkpoint(block, h, use_reentrant=False),
    ):

        @amppass.compile(dtype=FP32)
        def step(h, run=run):
            blocks.zero_grad()
            for block in blocks:
                h = h + run(block, h)
            h.square().mean().backward()

        launcher, given = step._runner.prepare(step.__wrapped__, amppass.capture.Request((x,), {}))
        launcher.fit(step._runner.backend, None, given, step._runner.state)
        launcher.lower()
        peaks.append(peak_bytes(lambda step=step: step(x)))
        gradients.append([p.grad for p in blocks.parameters()])
    assert peaks[1] < 0.6 * peaks[0]
    assert_same(*gradients, 1e-5)


def test_autograd_notices_that_a_compiled_step_has_changed_a_weight():
    model, opt = sgd()
    stale = model(batch()[0]).sum()
    amppass.compile(textbook(model, opt), dtype=FP32)(*batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("masking", ["none", "causal", "a whole row"])
def test_short_attention_runs_as_matmuls_where_bf16_is_native(masking, graphs, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)
    mask = torch.arange(6)[:, None].expand(6, 9) > 0 if masking == "a whole row" else None

    def scenario(wrap):
        q, kv = (
            (10 * torch.randn(2, 3, 6, 8)).bfloat16().float().requires_grad_(),
            torch.randn(2, 2, 3, 9, 8).bfloat16().float().requires_grad_(),
        )

        @wrap
        def step():
            out = F.scaled_dot_product_attention(q, *kv, mask, is_causal=masking == "causal")
            return out.detach(), torch.autograd.grad(out.sin().sum(), (q, kv))

        return step()

    both_ways(scenario, 0.02, dtype=BF16, backend="inductor")
    assert "flash_attention" not in graphs[0].code


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compare_reports_the_error_of_the_step_that_trains(backend, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)
    model, x = nn.Linear(16, 48), 4 * torch.randn(4, 2, 12, 16) + 2

    def gradient(x):
        model.zero_grad()
        F.scaled_dot_product_attention(*model(x).chunk(3, -1)).square().sum().backward()
        return model.weight.grad

    step, want = amppass.compile(gradient, dtype=BF16, backend=backend, audit=False), gradient(x)
    error = ((step(x) - want).norm() / want.norm()).item()
    [row] = (row for row in amppass.compare(step, x) if row.parameter.endswith("weight"))
    assert row.relative_error == pytest.approx(error, rel=0.02)


def test_the_backward_of_a_relu_layer_reads_16_bits_alone(graphs, monkeypatch):
    monkeypatch.setattr("amppass.lowering.cpu.threads.MAX_MULTIPLICATIONS", 0)
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)
    model, data = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), batch()
    twin, start = copy.deepcopy(model), weights(model)
    amppass.compile(textbook(*sgd(model)), dtype=BF16)(*data), textbook(*sgd(twin))(*data)
    assert_same(changes(model, start), changes(twin, start), 0.06)
    for op in (torch.ops.aten.relu.default, torch.ops.aten.threshold_backward.default):
        [node] = graphs[0].graph.find_nodes(op="call_function", target=op)
        assert [user.target for user in node.users] == [torch.ops.amppass.cast.default]


def test_emulation_warns_once(monkeypatch):
    emulation._warn_once.cache_clear()
    monkeypatch.setattr(_torch, "cpu_is_native", lambda dtype: dtype == BF16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (FP32, BF16, FP16, FP16):
            eager(textbook(*sgd(mlp())), dtype=dtype)(*batch())
    [message] = [str(each.message) for each in caught if "emulated" in str(each.message)]
    assert "torch.float16" in message


@torch._inductor.config.patch(fx_graph_cache=False)
def test_code_in_partitions_outlives_its_compile(monkeypatch):
    """Inductor cuts a graph into partitions for CUDA graphs, and here for a hook of its own."""
    from torch._inductor import scheduler, utils

    hook = utils._unstable_customized_partition_wrapper
    monkeypatch.setattr(scheduler.Scheduler, "should_partition", lambda *_, **__: None)
    monkeypatch.setattr(hook, "wrapper", lambda partition, _: partition)
    step = amppass.compile(lambda x: x * 2 + 1, options={"graph_partition": True})
    for _ in range(2):
        assert step(torch.ones(4)).tolist() == [3] * 4
        gc.collect()


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("lengths", [(3, 3), (2, 3, 4)])
def test_a_tied_vocabulary_has_one_gradient(padding, lengths, graphs):
    def scenario(wrap):
        model, opt = sgd(nn.Embedding(300, 8, padding_idx=padding), lr=0.5)

        @wrap
        def step(ids):
            opt.zero_grad()
            logits = F.linear((model(ids) * model(ids.flip(1))).tanh(), model.weight)
            F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
            opt.step()
            return logits.detach()

        logits = [step(torch.randint(1, 4, (2, length))) for length in lengths]
        return logits, [x.stride() for x in logits], weights(model), model.weight.grad

    both_ways(scenario, backend="inductor")
    assert len(nodes(graphs[-1], "index_put")) == 2
    assert not nodes(graphs[-1], "embedding_dense_backward")


@pytest.mark.parametrize("norm", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_a_norm_and_an_activation_are_computed_again_for_the_next_weight(norm, graphs):
    def scenario(wrap):
        layers = [nn.Linear(8, 8), nn.LayerNorm(8, **norm), nn.Linear(8, 8), nn.GELU()]
        model, opt = sgd(nn.Sequential(*layers, nn.Linear(8, 4)))
        step = wrap(textbook(model, opt))
        return [step(*batch()) for _ in range(3)], weights(model)

    both_ways(scenario, backend="inductor")
    first_backward = nodes(graphs[-1], "mm")[0]
    (result,) = (n for n in nodes(graphs[-1], "native_layer_norm")[0].users if n.args[1] == 0)
    for forward in (result, nodes(graphs[-1], "gelu")[0]):
        assert all(user < first_backward for user in forward.users)


@pytest.mark.slow
@pytest.mark.parametrize("clips", [False, True])
def test_loops_whose_gradients_share_memory(clips):
    def scenario(wrap):
        parts = [nn.Parameter(torch.randn(6)) for _ in range(12)]
        optimizer = torch.optim.SGD(parts, lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            before = parts[0].detach().clone()
            # Slices of one gradient, one gradient for two, and a gradient that is broadcast.
            loss = (x @ torch.cat(parts[:8]).view(-1, 1)).tanh().sum()
            loss = loss + (x[:, :6] @ (parts[8] + parts[9]).view(-1, 1)).tanh().sum()
            (loss + (parts[10].sum() * parts[11].sum()).sin()).backward()
            if clips:
                nn.utils.clip_grad_norm_(parts, 1.0)
            optimizer.step()
            return before

        results = [step(torch.randn(4, 48) / 7) for _ in range(3)]
        return results, [p.detach() for p in parts], [p.grad for p in parts]

    both_ways(scenario, 1e-4, backend="inductor", loss_scale=8.0)


@pytest.mark.slow
def test_a_shared_loop_checks_a_weight_and_writes_it_without_a_buffer():
    def scenario(wrap):
        parts = [nn.Parameter(torch.randn(50_000)) for _ in range(update_loops.MIN_SHARED)]
        for part in parts:
            part.grad = torch.randn_like(part)
        optimizer, extra = torch.optim.AdamW(parts), nn.Parameter(torch.ones(()))
        step = wrap(lambda: ((2 * extra).backward(), optimizer.step()))
        step(), step()
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        events = profile.profiler.kineto_results.events()
        largest["ours" if hasattr(step, "graph") else "plain"] = max(e.nbytes() for e in events)
        return [part.detach() for part in parts]

    largest = {}
    both_ways(scenario, backend="inductor")
    assert largest["ours"] < 200_000 <= largest["plain"], "the bytes of one weight"
