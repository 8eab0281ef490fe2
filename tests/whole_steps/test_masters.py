"""A model that is stored in 16 bits trains as in fp32."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    backends,
    batch,
    eager,
    mlp,
    parameter,
    sgd,
    state_of,
    textbook,
)
from torch import nn, optim, tensor


def descent(w, lr=1.0, **options):
    """A step whose gradient is its argument."""
    opt = optim.SGD([w], lr=lr)

    def step(grad):
        opt.zero_grad()
        (w.float() * grad).sum().backward()
        opt.step()

    return eager(step, **{"dtype": FP16, "loss_scale": 1024.0} | options)


def master(step):
    (only,) = step.state_dict()["masters"].values()
    return only.tolist()


@backends
def test_small_updates_add_up_in_the_master(backend):
    w = parameter(*[1] * 32, dtype=FP16)
    step, read = descent(w, backend=backend), []
    for _ in range(3):
        step(tensor(2.0**-13))
        read.append(w[0].item())
    assert read == [1, 1, 0.99951171875] and w.dtype == w.grad.dtype == FP16
    w.data[1] = 2  # which no version counter shows
    step(tensor(2.0**-13))
    assert master(step)[:2] == [1 - 4 * 2**-13, 2 - 2**-13]


def test_widen_first_then_unscale():
    w = parameter(0, dtype=FP16)
    descent(w, lr=2.0**26)(tensor(2.0**-26))
    assert w.item() == -1


@pytest.mark.parametrize("across_calls", [False, True])
def test_a_16_bit_parameter_accumulates_in_fp32(across_calls):
    w = parameter(0, dtype=FP16)
    opt = optim.SGD([w], lr=1)

    @eager(dtype=FP16, loss_scale=8.0)
    def step(grads, last):
        for grad in grads:
            (w * grad).sum().backward()
        if last:
            opt.step()

    grads = [tensor([2048.0], dtype=FP16), tensor([1.0], dtype=FP16)]
    if across_calls:
        step([grads.pop(0)], False)
    step(grads, True)
    assert master(step) == [-2049]


def test_a_gradient_keeps_its_master_through_a_new_trace():
    w = parameter(0, dtype=FP16)
    opt = optim.SGD([w], lr=1)

    @eager(dtype=FP16, loss_scale=8.0)
    def step(grad, last):
        (w.float() * grad).sum().backward()
        if last:
            opt.step()

    step(tensor([2049.0]), False)  # fp16 has only even numbers here
    step(tensor([2.0]), True)
    assert master(step) == [-2051]


def test_zeroing_a_gradient_that_rounds_to_zero_is_noticed():
    w = parameter(0, dtype=FP16)
    opt = optim.SGD([w], lr=2.0**26)
    step = eager(lambda: ((w.float() * 2.0**-26).sum().backward(), opt.step()))
    for _ in range(3):
        step()
        opt.zero_grad(set_to_none=False)
    assert w.item() == -3


def test_a_parameter_with_no_gradient_is_left_alone():
    used, spare = parameter(1, dtype=FP16), parameter(1, dtype=FP16)
    opt = optim.AdamW([used, spare], lr=0.1, weight_decay=0.5)
    eager(lambda: (used.sum().backward(), opt.step()))()
    assert (spare.item(), spare.grad, list(map(id, opt.state))) == (1, None, [id(used)])


def test_one_overflow_skips_both_fp16_layers_and_fp32_norms():
    model, opt = sgd(nn.Sequential(nn.Linear(8, 4).half(), nn.BatchNorm1d(4)), momentum=0.9)

    def loss_fn(x, poison):
        return model[1](model[0](x.half()).float()).tanh().mean() + poison * model[1].bias.sum()

    step = eager(textbook(model, opt, loss_fn), dtype=FP16, loss_scale=8.0)
    step(batch()[0], tensor(0.0))
    before = state_of(model, opt), step.state_dict()["masters"]
    step(batch()[0], tensor(torch.inf))
    assert step.skipped
    assert_same((state_of(model, opt), step.state_dict()["masters"]), before)


def test_clipping_works_on_fp32_gradients():
    w = parameter(0, 0, dtype=FP16)
    opt = optim.SGD([w], lr=1)

    @eager(dtype=FP16)
    def step():
        (w * tensor([3.0, 4.0], dtype=FP16)).sum().backward()
        norm = nn.utils.clip_grad_norm_([w], 1)
        opt.step()
        return norm

    assert step() == 5
    assert master(step) == pytest.approx([-0.6, -0.8], rel=1e-6)
    assert_same(w.grad, tensor([0.6, 0.8], dtype=FP16))


@pytest.mark.parametrize("stored", [FP16, BF16])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "RMSprop", "Adagrad", "Adamax", "RAdam"])
def test_any_optimizer_follows_fp32_exactly(name, stored):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), mlp()).to(stored)
    twin = copy.deepcopy(model).float()

    def build(net):
        opt = getattr(optim, name)(net.parameters(), lr=1e-4)
        return textbook(
            net, opt, lambda x, y: F.mse_loss(net(x.type_as(net[0].weight)).float(), y)
        ), opt

    (step, opt), (plain, twin_opt) = build(model), build(twin)
    step = eager(step)
    for _ in range(4):
        data = batch()
        assert_same(step(*data), plain(*data), 1e-6)
    masters = step.state_dict()["masters"]
    for key, want in twin.state_dict().items():
        if want.is_floating_point():
            assert_same(masters[f"model.{key}"], want, 1e-6)
            assert_same(model.state_dict()[key], masters[f"model.{key}"].to(stored))
    assert_same(opt.state_dict()["state"], twin_opt.state_dict()["state"], 1e-5)


@pytest.mark.parametrize("how", ["in_place", "data", "assigned"])
def test_an_average_that_no_optimizer_owns(how):
    w, ema = parameter(2), types.SimpleNamespace(value=torch.ones(1, dtype=BF16))

    @eager
    def step():
        (0 * w).sum().backward()
        if how == "in_place":
            ema.value.lerp_(w.detach().to(BF16), 0.001)
        elif how == "data":
            ema.value.data = 0.999 * ema.value + 0.001 * w.detach().to(BF16)
        else:
            ema.value = 0.999 * ema.value + 0.001 * w.detach().to(BF16)

    for _ in range(100):
        step()
    assert master(step) == pytest.approx([2 - 0.999**100], rel=1e-5)
    assert_same(ema.value, tensor([2 - 0.999**100], dtype=BF16))


def test_optimizer_state_stays_fp32_when_it_is_reloaded():
    model = mlp().half()
    opt = optim.Adam(model.parameters())
    step = eager(textbook(model, opt, lambda x, y: 1e-4 * F.mse_loss(model(x.half()).float(), y)))
    step(*batch()), step(*batch())
    second_moment = opt.state[model[0].weight]["exp_avg_sq"].clone()
    opt.load_state_dict(opt.state_dict())
    assert_same(opt.state[model[0].weight]["exp_avg_sq"], second_moment)
    step(*batch())
    now = opt.state[model[0].weight]["exp_avg_sq"]
    assert now.dtype == FP32 and (now >= 0.998 * second_moment).all() and step.trace_count == 2


def test_two_steps_share_the_master_of_one_weight():
    w = parameter(1, dtype=FP16)
    first, second = descent(w), descent(w)
    for step in (first, second, first):
        step(tensor(2.0**-13))
    assert master(first) == master(second) == [1 - 3 * 2**-13]


def test_an_average_that_is_passed_in():
    step, average = eager(lambda average: average.mul_(0.999)), torch.ones(1, dtype=BF16)
    for _ in range(50):
        step(average)
    assert_same(average, tensor([0.999**50], dtype=BF16))
