"""A step that launches Triton kernels, against plain PyTorch, which launches the same."""

import importlib
import random
import sys

import pytest
import torch
from cuda_support import HAS_BF16, graph_replays
from support import (
    BF16,
    FP16,
    assert_same,
    backends,
    both_ways,
    eager,
    line_marked,
    small_pieces,
    state_of,
    textbook,
    weights,
)
from torch import nn

import amppass
from amppass.lowering.inductor import backend as inductor

triton = pytest.importorskip("triton")

import user_kernels as kernels  # noqa: E402
from user_kernels import add_  # noqa: E402


def randn(*shape):
    return torch.randn(shape, device="cuda")


class Block(nn.Module):
    def __init__(self, by_torch=False):
        super().__init__()
        self.linear, self.gain = nn.Linear(6, 12), nn.Parameter(torch.rand(6) + 0.5)
        self.by_torch = by_torch

    def forward(self, x):
        gate, value = self.linear(x).chunk(2, 1)
        if self.by_torch:
            return x + gate * value * (value.square().mean(1, True) + 1e-5).rsqrt() * self.gain
        return x + kernels.Product.apply(gate, kernels.RmsNorm.apply(value, self.gain))


def training(lengths, depth=1, by_torch=False):
    def scenario(wrap):
        model = nn.Sequential(*(Block(by_torch) for _ in range(depth))).cuda()
        step = wrap(textbook(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)))
        return [step(randn(rows, 6), randn(rows, 6)) for rows in lengths], weights(model)

    return scenario


@backends
def test_forward_and_backward_with_lengths_that_change(backend):
    step = both_ways(training([4, 6, 7, 3]), backend=backend)
    assert step.trace_count == 2
    assert "norm_backward" in step.graph.code


@pytest.mark.parametrize("dtype", [FP16, BF16] if HAS_BF16 else [FP16])
def test_in_16_bits_against_torchs_own_ops(dtype):
    def run(wrap, by_torch):
        torch.manual_seed(0)
        return training([4] * 3, by_torch=by_torch)(wrap)

    steps = []
    options = {"dtype": dtype, "loss_scale": 1024.0}
    got = run(lambda fn: steps.append(amppass.compile(fn, **options)) or steps[0], False)
    assert_same(got, run(lambda fn: fn, True), 2 * torch.finfo(dtype).eps)
    assert not steps[0].skipped
    audit = steps[0].audit(randn(4, 6), randn(4, 6))
    assert "gain" in str(audit) and "failed" not in str(audit)


def test_repeated_layers_with_changing_lengths_in_a_cuda_graph(monkeypatch):
    were_cut, outline = [], inductor.outline
    monkeypatch.setattr(
        inductor, "outline", lambda *x: were_cut.append(outline(*x)) or were_cut[-1]
    )
    with small_pieces():
        step = both_ways(
            training([3, 2, 2, 2], depth=6), 1e-4, backend="inductor", mode="reduce-overhead"
        )
    assert were_cut == [True]
    assert graph_replays(step, (randn(2, 6), randn(2, 6))) == 1


@backends
def test_views_gaps_and_shared_memory(backend):
    def scenario(wrap):
        state, given = randn(3, 10), randn(3, 9)[:, 1:5]

        def step(x, row):
            add_(state[:, 5:9], x)
            made = (2 * state).t().contiguous().t().contiguous()
            add_(made[1:, :4], made[:2, 4:8], 3.0)
            add_(x, row.expand(3, 4), enable_fp_fusion=False)
            flipped = x.flatten().clone()
            kernels.reverse[(1,)](copied := flipped.clone(), flipped, 12)
            kernels.reverse[(1,)](row.view(torch.int16), (bits := 1 * row).view(torch.int16)[2:], 4)
            return made, flipped, copied.sum(), bits.view(torch.int32)

        step = wrap(step)
        return [step(given, randn(4)) for _ in range(3)], state, given

    both_ways(scenario, backend=backend)


def test_the_order_in_memory_survives_channels_last():
    def scenario(wrap):
        conv = nn.Conv2d(8, 8, 1).cuda().requires_grad_(False)
        for each in conv.parameters():  # so that fp16 is exact
            each.copy_(torch.randint(-2, 3, each.shape))

        def step(x):
            y = conv(x)
            kernels.reverse[(1,)](y, out := torch.empty(16, device="cuda"), 16)
            return out

        step = wrap(step)
        return [step(torch.randint(4, (2, 8, 2, 2), device="cuda").float()) for _ in range(2)]

    both_ways(scenario, backend="inductor", dtype=FP16)


@pytest.mark.parametrize("stored", [torch.float32, FP16])
def test_a_kernel_sees_the_dtypes_and_the_gradients_of_plain_pytorch(stored):
    layer = nn.Linear(4, 4, bias=False).to("cuda", stored)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    @eager(dtype=FP16, loss_scale=1024.0)
    def step(x):
        y, seen, bits = layer(x), x.new_zeros(2, 4), x.new_empty(())
        kernels.note_bits[(1,)](y, bits)
        y.register_hook(lambda grad: add_(seen, grad.contiguous()) is None or None)
        (3 * y).sum().backward()
        optimizer.step()
        return seen, bits

    seen, bits = step(randn(2, 4).to(stored))
    assert seen.tolist() == [[3] * 4] * 2 and bits == torch.finfo(stored).bits


class KernelSgd(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                add_(parameter, parameter.grad, -group["lr"])


@backends
def test_an_optimizer_with_a_changing_rate_obeys_the_transaction(backend):
    made = []

    def scenario(wrap):
        model, total = nn.Linear(4, 2, bias=False).cuda(), torch.zeros(3, 4, device="cuda")
        model.register_buffer("total", total)
        model.register_forward_pre_hook(lambda _, args: add_(model.total, args[0]) is None or None)
        optimizer = KernelSgd(model.parameters())
        step = wrap(textbook(model, optimizer))
        for call in range(5):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + call)
            step(randn(3, 4), randn(3, 2))
        made.append(model)
        return model.state_dict()

    step = both_ways(scenario, backend=backend)
    assert step.trace_count == 1
    before = state_of(made[-1])
    step(randn(3, 4), randn(3, 2) / 0)
    assert step.skipped
    assert_same(state_of(made[-1]), before)


def test_an_optimizer_of_16_bit_weights_updates_their_masters():
    weight = nn.Parameter(torch.ones(1, 4, dtype=FP16, device="cuda"))
    optimizer = KernelSgd([weight])
    optimizer.param_groups[0]["lr"] = 2**-13  # alone, each update is lost in rounding

    @eager(dtype=FP16, loss_scale=8.0)
    def step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(8):
        step()
    assert weight.tolist() == [[1 - 2**-10] * 4]


@backends
def test_numbers_from_tensors_and_sizes(backend):
    def scenario(wrap):
        def step(x):
            flag, y = torch.zeros((), device="cuda"), x.clone()
            kernels.mark_if_long[(1,)](flag, len(x))
            add_(add_(y, x, (x > 0).sum().item()), x, x.max().item() / len(x))
            return y, flag

        step = wrap(step)
        return [step(randn(rows, 4)) for rows in (2, 3, 6, 4, 5)]

    assert both_ways(scenario, backend=backend).trace_count == 2


def test_none_bools_dtypes_strings_and_a_drawn_seed():
    def scenario(wrap):
        def step(x):
            y, z, kernel = torch.empty_like(x), torch.empty_like(x), kernels.add_options[1, 1]
            kernel(x, None, y, 1, False, triton.language.float16, "twice")
            kernel(
                y, x, z, random.randint(2, 999), True, MODE="once", DTYPE=triton.language.float32
            )
            return z

        random.seed(0)
        step = wrap(step)
        return [step(randn()) for _ in range(3)]

    assert both_ways(scenario, backend="inductor").trace_count == 1


def test_a_power_of_two_of_a_changing_length():
    def scenario(wrap):
        step = wrap(lambda x: kernels.RmsNorm.apply(x, x[0]))
        return [step(randn(2, columns)) for columns in (5, 6, 8, 7, 9, 16, 5)]

    assert both_ways(scenario).trace_count == 3


@backends
def test_a_kernel_does_not_run_behind_a_wrong_guess(backend):
    def scenario(wrap):
        def step(table, index):
            out = torch.zeros((), device="cuda")
            if index < len(table):
                kernels.pick[(1,)](table, index, out, len(table))
            return out

        step = wrap(step)
        return [step(randn(4), torch.tensor(i, device="cuda")) for i in (1, 2, 9, 3, 9, 0)]

    both_ways(scenario, backend=backend)


def test_an_opaque_call_writes_to_its_operand_with_a_kernel():
    def scenario(wrap):
        def step(x):
            made = 2 * x
            return made + amppass.host(lambda *pair: add_(*pair).sum())(made, x), made

        step = wrap(step)
        return [step(randn(2, 4)) for _ in range(2)]

    both_ways(scenario)


@torch.library.triton_op("amppass_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return kernels.product(x, x, torch.empty_like(x), torch.library.wrap_triton)


square.register_autograd(
    lambda ctx, grad: kernels.product(
        grad.contiguous(), 2 * ctx.x, torch.empty_like(ctx.x), torch.library.wrap_triton
    ),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


def test_triton_op_and_wrap_triton():
    def scenario(wrap):
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        step = wrap(textbook(model, optimizer, lambda x, y: (square(model(x)) * y).mean()))
        return [step(randn(rows, 4), randn(rows, 4)) for rows in (3, 5, 6)], weights(model)

    both_ways(scenario, backend="inductor")


FILLING = """
import triton
import triton.language as tl

@triton.jit
def value():
    return {}

@triton.jit
def fill(out, ADDED: tl.constexpr):
    tl.store(out, value() + ADDED)
"""


def test_inductors_cache_tells_kernels_apart_and_gets_torchs_wrapper(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    wrapped, wrap = [], torch.library.wrap_triton
    monkeypatch.setattr(torch.library, "wrap_triton", lambda x: wrapped.append(x) or wrap(x))

    def result(number, added):
        (tmp_path / f"filling{number}.py").write_text(FILLING.format(number))
        importlib.invalidate_caches()
        kernel = importlib.import_module(f"filling{number}").fill

        @amppass.compile
        def step(x):
            kernel[(1,)](out := torch.empty_like(x), added)
            return out + x

        return [step(torch.ones((), device="cuda")).item() for _ in range(2)][-1]

    assert [result(1, 10), result(2, 10), result(2, 20), result(1, 10)] == [12, 13, 23, 12]
    assert wrapped


def test_a_kernel_that_is_imported_in_the_step_or_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name, number in (("imported_late", 1), ("replacement", 5)):
        (tmp_path / f"{name}.py").write_text(FILLING.format(number))

    @eager
    def step():
        from imported_late import fill

        fill[(1,)](out := torch.empty((), device="cuda"), 1)
        return out

    assert step() == 2
    sys.modules["imported_late"].fill = importlib.import_module("replacement").fill
    assert step() == 6


def test_pruned_configurations_and_trial_runs_that_leave_no_mark():
    configs = [triton.Config({"BLOCK": block}, warps) for block in (2, 4) for warps in (1, 2)]
    pruning = {"early_config_prune": lambda given, *_, **__: given[2:]}
    tuned = triton.autotune(configs, [], pruning)(kernels.add_rows)

    @eager
    def step(x):
        tuned[(1,)](x, 4, torch.ones_like(x), 4, 2.0)

    step(x := torch.zeros(4, device="cuda"))
    assert x.tolist() == [2] * 4


HOOKED = triton.autotune([triton.Config({}, pre_hook=print)], [])(kernels.only_read)


def with_a_hook(x):
    HOOKED[(1,)](x)  # here


def without_a_write(x):
    kernels.only_read[(1,)](x)  # here


def with_a_tuple(x):
    kernels.note_bits[(1,)]((x, x), x)  # here


def with_a_block_of_three(x):
    kernels.add_rows[(1,)](x, 1, x, 1, 1.0, 3)  # here


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (with_a_hook, "pre_hook"),
        (without_a_write, "writes to none"),
        (with_a_tuple, "gets x as a tuple"),
        (with_a_block_of_three, "cannot compile the kernel add_rows"),
    ],
)
def test_what_cannot_be_served_is_refused_at_its_line(function, problem):
    with pytest.raises(amppass.CaptureError, match=problem) as refusal:
        eager(function)(randn(4))
    assert line_marked(function) in str(refusal.value)
    assert "run" not in vars(kernels.only_read)
