"""What the forward pass leaves for the backward pass."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, both_ways, eager, nodes, peak_bytes
from torch import nn

import amppass
from amppass import _torch, ir
from amppass.lowering.cpu import emulation
from amppass.passes.analysis.stored_values import kernels_of

ROWS, WIDTH, WIDE = 48, 16, 40


@pytest.fixture(params=[True, False], ids=["native", "emulated"])
def cpu(request, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: request.param)
    monkeypatch.setattr(emulation, "is_small_matmul", lambda _: False)


class Adapted(nn.Module):
    """As PEFT has it: the adapter is in fp32, whichever dtype the frozen weight has."""

    def __init__(self, inputs, outputs, base=FP32, dropout=lambda x: x):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, dtype=base).requires_grad_(False)
        self.a, self.b = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        self.dropout = dropout

    def forward(self, x):
        result = self.base(x)
        return (result + self.b(self.a(self.dropout(x.float()))) * 2.0).to(result.dtype)


class Gated(nn.Module):
    def __init__(self, linear, width=WIDTH, wide=WIDE):
        super().__init__()
        self.gate, self.up, self.down = (
            linear(width, wide),
            linear(width, wide),
            linear(wide, width),
        )

    def forward(self, x):
        normed = x * x.square().mean(-1, keepdim=True).rsqrt()
        return x + self.down(F.gelu(self.gate(normed)) * self.up(normed))


def gradients(model, loss_of=lambda y: y.float().square().mean()):
    trained = [each for each in model.parameters() if each.requires_grad]

    def step(x):
        loss = loss_of(model(x))
        return loss.detach(), torch.autograd.grad(loss, trained)

    return step


def held(step, width):
    """The dtypes of the forward's values of this width that the backward pass reads."""
    program = step._runner.last.launcher.versions._plain.lower().program
    kernels = kernels_of(program, fused=True)
    read = {x for node, xs in kernels.items() if ir.notes(node).phase == "backward" for x in xs}
    values = [ir.val(x) for x in sorted(read) if ir.notes(x).phase == "forward" and ir.dtype_of(x)]
    return [each.dtype for each in values if each.shape == (ROWS, width)]


def test_a_gated_layer_holds_neither_its_product_nor_its_normed_input(graphs):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(8, WIDTH), Gated(nn.Linear), nn.Linear(WIDTH, 8))
        return wrap(gradients(model))(torch.randn(ROWS, 8))

    step = both_ways(scenario, backend="inductor")
    # The gate and the other factor. Of the norm, its input, and then the last layer's.
    assert held(step, WIDE) == [FP32, FP32] and held(step, WIDTH) == [FP32, FP32]


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 0.03), (FP16, 0.004)])
def test_a_layer_with_an_adapter_holds_one_sum(dtype, tolerance, cpu, graphs):
    def scenario(wrap):
        return wrap(gradients(nn.Sequential(Gated(Adapted), Gated(Adapted))))(x)

    x = torch.randn(ROWS, WIDTH)
    step = both_ways(scenario, tolerance, dtype=dtype, loss_scale=None, backend="inductor")
    assert held(step, WIDE) == [dtype] * 4


@pytest.mark.parametrize(
    "dropout",
    [nn.Dropout(0.3), lambda x: torch.native_dropout(x, 0.3, True)[0]],
    ids=["cpu", "gpu"],
)
def test_an_adapters_dropout_holds_its_mask_alone(dropout, graphs):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(8, WIDTH), Gated(partial(Adapted, dropout=dropout)))
        return wrap(gradients(model))(torch.randn(ROWS, 8))

    step = both_ways(scenario, 0.03, dtype=BF16, backend="inductor")
    assert sorted(held(step, WIDE), key=str) == [BF16, BF16, torch.bool]


def test_the_forward_pass_goes_on_with_the_exact_sum(cpu, graphs):
    """An adapter's first updates are far below what 16 bits resolve of the frozen result."""
    model = nn.Sequential(Adapted(WIDTH, WIDE), nn.Tanh())
    step, x = amppass.compile(gradients(model, torch.sum), dtype=BF16), torch.randn(ROWS, WIDTH)
    small = model[0].b.weight.detach() * 1e-4
    losses = []
    for weight in (small * 0, small):
        with torch.no_grad():
            model[0].b.weight.copy_(weight)
        losses.append((step(x)[0], model(x).sum().detach()))
    assert_same(losses[1][0] - losses[0][0], losses[1][1] - losses[0][1], 0.05)


def test_holding_a_sum_leaves_the_forward_pass_as_it_is(cpu, graphs):
    head = nn.Linear(WIDE, 1, bias=False).requires_grad_(False)
    model, x = nn.Sequential(Adapted(WIDTH, WIDE), nn.GELU(), head), torch.randn(ROWS, WIDTH)

    def step(x):
        y = model(x)
        return y.detach(), torch.autograd.grad(y.sum(), model[0].b.weight)

    compiled = amppass.compile(step, dtype=BF16)
    assert_same(compiled(x)[0], eager(step, dtype=BF16)(x)[0])
    assert held(compiled, WIDE) == [BF16]


def test_a_sum_beyond_fp16_keeps_its_gradient(cpu, graphs):
    def scenario(wrap):
        a, b = (nn.Parameter(torch.full((1, WIDE), 200.0)) for _ in range(2))

        @wrap
        def step(x):
            total = x @ a + 2 * (x @ b)
            return torch.autograd.grad((total * total * 2**-24 @ head).sum(), [a, b])

        head = torch.full((WIDE, 1), 0.5)
        return step(torch.full((ROWS, 1), 256.0))

    step = both_ways(scenario, 1e-3, dtype=FP16, loss_scale=None, backend="inductor")
    assert not step.skipped and nodes(graphs[-1], "materialized")
    assert held(step, WIDE) == [FP16]


LOSSES = {
    "amax": lambda y, _: y.amax(-1),
    "logsumexp": lambda y, _: y.logsumexp(-1),
    "a difference": lambda y, teacher: (y - teacher).square(),
    "maximum": torch.maximum,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_derivative_that_rounding_would_spoil_sees_the_exact_sum(name, cpu, graphs):
    model, head, x = Adapted(WIDTH, WIDE), torch.randn(ROWS), 30 * torch.randn(ROWS, WIDTH)
    model.b.weight.data *= 1e-3
    teacher = copy.deepcopy(model.base)
    step = gradients(model, lambda y: (head @ LOSSES[name](y, teacher(x)).view(ROWS, -1)).sum())
    compiled = amppass.compile(step, dtype=BF16, audit=False)
    assert_same(compiled(x), eager(step, dtype=BF16, audit=False)(x), 0.01)


def test_a_16_bit_model_narrows_an_input_once_for_all_its_adapters():
    model = Gated(lambda *sizes: Adapted(*sizes, base=BF16))
    step = eager(gradients(model), dtype=BF16)
    step(torch.randn(ROWS, WIDTH, dtype=BF16))
    casts = [
        n for n in nodes(step.graph, "cast") if n.args[1] == BF16 and n.meta["phase"] == "forward"
    ]
    shapes = [tuple(n.meta["val"].shape) for n in casts]
    assert shapes.count((ROWS, WIDTH)) == shapes.count((ROWS, WIDE)) == 1


@pytest.mark.slow
def test_a_deep_model_with_adapters_needs_little_more_than_its_sums(monkeypatch):
    monkeypatch.setattr(_torch, "cpu_is_native", lambda _: True)
    layers, rows, wide = 12, 256, 512
    model = nn.Sequential(*(Gated(Adapted, 32, wide) for _ in range(layers)))
    step, x = amppass.compile(gradients(model), dtype=BF16, audit=False), torch.randn(rows, 32)
    assert_same(step(x), gradients(model)(x), 0.05)
    # Each layer holds two sums. With their terms and their product, it would be five such tensors.
    assert peak_bytes(lambda: step(x)) < 3.5 * layers * rows * wide * BF16.itemsize
