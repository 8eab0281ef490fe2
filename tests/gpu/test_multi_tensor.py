"""The multi-tensor kernels against plain PyTorch. The rest of each graph runs op by op."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, both_ways, changes, nodes, state_of, weights
from torch import nn

import amppass
from amppass.lowering.cuda import launch, stages
from gpu import simulator


def network():
    """Its lengths are odd, whole vectors, and several blocks. One weight is in channels-last."""
    first = nn.Conv2d(2, 3, 3, padding=1).to(memory_format=torch.channels_last)
    layers = [first, nn.Conv2d(3, 4, 3, padding=1), nn.Flatten(), nn.Linear(64, 100), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(100, 16), nn.Linear(16, 1)).cuda()


def data():
    return torch.randn(6, 2, 4, 4).cuda(), torch.randn(6, 1).cuda()


def training(wrap, make_optimizer, norm_type=2.0):
    model = network()
    ema, opt = weights(model), make_optimizer(model.parameters(), lr=0.01)

    @wrap
    def step(x, y):
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type)
        opt.step()
        with torch.no_grad():
            for average, weight in zip(ema, model.parameters(), strict=True):
                average.lerp_(weight, 0.1)
        return norm

    return step, model, opt, ema


class Lamb(torch.optim.Optimizer):
    """A user's own, with a norm in the middle of each update."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            moment = self.state[weight].setdefault("moment", torch.zeros_like(weight))
            update = moment.mul_(0.9).add_(weight.grad.sign() * weight.grad.abs().sqrt())
            weight.sub_(self.param_groups[0]["lr"] * weight.norm() / update.norm() * update)


OPTIMIZERS = {
    **{name: getattr(torch.optim, name) for name in "AdamW Adamax Adagrad Adadelta NAdam".split()},
    "AMSGrad": functools.partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    "RMSprop": functools.partial(torch.optim.RMSprop, centered=True, momentum=0.5, eps=1e-4),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=False),
    "Lamb": Lamb,
}


def observed(make_optimizer, wrap, norm_type=2.0):
    step, model, _, ema = training(wrap, make_optimizer, norm_type)
    start, norms = weights(model), [step(*data()) for _ in range(3)]
    grads = [p.grad for p in model.parameters()]
    return norms, changes(model, start), ema, grads, [grad.stride() for grad in grads]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_updates_every_parameter_in_a_few_launches(name, graphs):
    both_ways(functools.partial(observed, OPTIMIZERS[name]), 1e-3, backend="inductor")
    assert 2 <= len(nodes(graphs[-1], "multi_tensor")) <= 6
    assert len(nodes(graphs[-1], "copy_")) <= 2, "only the counts of skips may be left"


@pytest.mark.parametrize("name", ["Adafactor", "RAdam", "ASGD", "Rprop"])
def test_what_no_kernel_can_take_is_left_to_inductor(name, graphs):
    both_ways(functools.partial(observed, getattr(torch.optim, name)), 1e-3, backend="inductor")
    assert nodes(graphs[-1], "multi_tensor")


@pytest.mark.parametrize("norm_type", [1.0, torch.inf])
def test_other_norms(norm_type, graphs):
    both_ways(lambda wrap: observed(OPTIMIZERS["SGD"], wrap, norm_type), 1e-3, backend="inductor")
    assert len(nodes(graphs[-1], "linalg_vector_norm")) == 1, "the norm of the norms"


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 0.05), (FP16, 0.01)])
def test_16_bit_weights_and_gradients_over_several_launches(dtype, tolerance, graphs, monkeypatch):
    monkeypatch.setattr("amppass.lowering.cuda.multi_tensor.MAX_POINTERS", 24)
    scale = 256.0 if dtype == FP16 else None
    scenario = functools.partial(observed, OPTIMIZERS["SGD"])
    both_ways(scenario, tolerance, backend="inductor", dtype=dtype, loss_scale=scale)
    assert len(nodes(graphs[-1], "multi_tensor")) > 4
    for cast in nodes(graphs[-1], "cast"):
        assert cast.args[0].meta.get("role") != "parameter"


@pytest.mark.parametrize("spoiled", [torch.inf, torch.nan])
def test_a_skipped_call_changes_no_bit(spoiled, graphs):
    step, model, opt, ema = training(amppass.compile(dtype=BF16), torch.optim.AdamW)
    step(*data()), step(*data())
    before, (x, y) = (state_of(model, opt), [each.clone() for each in ema]), data()
    step(x, y * spoiled)
    assert step.skipped and not any(p.grad.any() for p in model.parameters())
    assert_same((state_of(model, opt), ema), before)


def test_a_task_reads_what_another_overwrites_as_it_was(graphs, monkeypatch):
    monkeypatch.setattr(stages, "MIN_TASKS", 1)

    def scenario(wrap):
        a, b, c, d, count = (torch.randn(shape).cuda() for shape in [(4, 4)] * 4 + [()])

        @wrap
        def step():
            old_a, old_b, before = a.t().clone(), b.t().clone(), count.clone()
            count.add_(1)
            a.add_(old_b * before), b.add_(old_a)
            d.mul_(c.t()).clamp_(min=-1), c.add_(c.view(-1).view(4, 4) * count)

        step(), step(), step()
        return a, b, c, d, count

    both_ways(scenario, backend="inductor")
    assert nodes(graphs[-1], "multi_tensor")


def test_a_model_stored_in_16_bits_keeps_updates_that_are_too_small_for_it(graphs):
    held = [nn.Parameter(torch.ones(size, dtype=BF16, device="cuda")) for size in (3, 16, 5, 40)]
    opt = torch.optim.SGD(held, lr=2.0**-10)

    @amppass.compile(dtype=FP32)
    def step():
        sum(weight.sum() for weight in held).backward()
        opt.step()
        opt.zero_grad()

    for _ in range(8):
        step()
    assert all(weight.tolist() == [1 - 2.0**-7] * len(weight) for weight in held)
    assert nodes(graphs[-1], "multi_tensor")


def test_an_update_that_spoils_a_weight_is_named_without_a_wait(graphs):
    tables = nn.ModuleList(nn.Embedding(rows, 4) for rows in (2, 2, 3000, 2)).cuda()
    opt, rows = torch.optim.AdamW(tables.parameters(), eps=1.0), torch.arange(2).cuda()

    @amppass.compile(dtype=FP32)
    def step():
        sum(table(rows).sum() for table in tables).backward()
        opt.step()
        opt.zero_grad()

    step(), step()
    opt.param_groups[0]["eps"] = 0.0
    with pytest.warns(RuntimeWarning, match=r"^tables.2.weight became not finite in .* call 3 "):
        for _ in range(4):
            step()
    assert not nodes(graphs[-1], "update_check"), "it is a part of the multi-tensor kernel"


@pytest.mark.skipif(simulator.is_running(), reason="needs the binary that a card has loaded")
def test_a_kernel_for_many_parameters_needs_few_registers(graphs):
    held = [torch.zeros(32 * (1 + i), device="cuda") for i in range(150)]

    @amppass.compile(dtype=FP32)
    def step():
        for each in held:
            each.add_(1)

    step(), step()
    assert all(each.tolist() == [2] * len(each) for each in held)
    [node] = nodes(graphs[-1], "multi_tensor")
    [binary] = launch.kernel_for(node.args[0]).binaries.values()
    assert binary.n_regs <= 48 and not binary.n_spills
