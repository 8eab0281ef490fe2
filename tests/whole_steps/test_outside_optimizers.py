"""An optimizer that cannot be traced runs as it is, after the graph."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    assert_same,
    batch,
    both_ways,
    eager,
    line_marked,
    mlp,
    nan_batch,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import amppass


@torch.library.custom_op("outside::momentum", mutates_args=("weight", "mean"))
def momentum(weight: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, rate: float) -> None:
    weight.sub_(rate * mean.mul_(0.9).add_(grad))


def on_raw_memory(weight, grad, mean, rate):
    """As a kernel in C does, it takes each pointer for one to fp32, and changes no version."""
    arrays = ((ctypes.c_float * x.numel()).from_address(x.data_ptr()) for x in (weight, grad, mean))
    weight, grad, mean = (torch.frombuffer(array, dtype=torch.float32) for array in arrays)
    weight.sub_(rate * mean.mul_(0.9).add_(grad))


def through_numpy(weight, grad, mean, rate):
    mean.numpy()[...] = 0.9 * mean.numpy() + grad.numpy()
    weight.detach().numpy()[...] -= rate * mean.numpy()


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, kernel=momentum, lr=0.1):
        super().__init__(parameters, {"lr": lr, "steps": 0})
        self.kernel = kernel

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state["mean"] = torch.zeros_like(weight)
                rate = group["lr"] * (1 - 0.5 ** group["steps"])
                self.kernel(weight, weight.grad, state["mean"], rate)
        return loss


def clipping(model, optimizer, scheduler=None):
    def train_step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        if scheduler:
            scheduler.step()
        optimizer.zero_grad()
        return loss.detach(), optimizer.param_groups[0]["steps"]

    return train_step


@pytest.mark.parametrize("kernel", [momentum, on_raw_memory, through_numpy])
def test_it_follows_plain_pytorch_in_few_traces(kernel):
    def scenario(wrap):
        model = mlp()
        optimizer = Momentum(model.parameters(), kernel)
        step = wrap(clipping(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)))
        return [step(*batch()) for _ in range(12)], state_of(model, optimizer)

    step = both_ways(scenario)
    assert step.trace_count <= 2 and step.status.applied
    assert "Momentum runs as it is after the graph" in str(step.explain())


def test_a_count_that_it_indexes_with():
    rates = tuple(0.1 / (1 + i) for i in range(20))

    class Scheduled(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            group = self.param_groups[0]
            group["steps"] += 1
            for weight in group["params"]:
                weight.sub_(sum(rates[: group["steps"]]) * weight.grad)

    def scenario(wrap):
        model = mlp()
        step = wrap(clipping(model, Scheduled(model.parameters(), {"steps": 0})))
        return [step(*batch()) for _ in range(12)], state_of(model)

    assert both_ways(scenario).trace_count <= 3


def test_gradients_that_stay_and_a_closure():
    def scenario(wrap):
        model = mlp()
        optimizer = Momentum(model.parameters())

        def train_step(x, y):
            def closure():
                optimizer.zero_grad(set_to_none=False)
                loss = F.mse_loss(model(x), y)
                loss.backward()
                return loss.detach()

            return optimizer.step(closure)

        step = wrap(train_step)
        losses = [step(*batch()) for _ in range(4)]
        return losses, state_of(model, optimizer), [p.grad for p in model.parameters()]

    both_ways(scenario)


def averaging(model, optimizer, average):
    update = get_ema_multi_avg_fn(0.9)

    def train_step(x, y):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            before = model[0].weight.clone()
            model[0].weight.mul_(0.99)
            optimizer.step()
            model[0].weight.clamp_(-0.3, 0.3)
            update(list(average.parameters()), list(model.parameters()), None)
            return (model[0].weight - before).norm(), model(x)

    return train_step


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_what_follows_the_update_sees_the_new_weights(backend):
    def scenario(wrap):
        model = mlp()
        average, optimizer = copy.deepcopy(model), Momentum(model.parameters())
        step = wrap(averaging(model, optimizer, average))
        return [step(*batch(size)) for size in (5, 6, 7, 9)], state_of(model, average, optimizer)

    assert both_ways(scenario, backend=backend).trace_count <= 2


@pytest.mark.parametrize("at", [0, 2])
def test_a_skipped_call_changes_nothing(at):
    model = mlp()
    average, optimizer = copy.deepcopy(model), Momentum(model.parameters())
    step = eager(averaging(model, optimizer, average), dtype=FP16)
    step.set_scale(128)
    for _ in range(at):
        step(*batch())
    before = state_of(model, average, optimizer)
    step(*nan_batch())
    assert step.skipped and step.get_scale() == 64
    assert_same(state_of(model, average, optimizer), before)


def test_it_never_sees_a_scaled_gradient():
    seen, model, data = [], mlp(), batch()

    def kernel(weight, grad, *rest):
        seen.append(grad.numpy().copy())

    want = torch.autograd.grad(F.mse_loss(model(data[0]), data[1]), list(model.parameters()))
    eager(textbook(model, Momentum(model.parameters(), kernel)), dtype=FP16, loss_scale=1024)(*data)
    assert_same(tuple(map(torch.from_numpy, seen)), want, 5e-3)


def test_a_window_and_its_flush():
    torch.manual_seed(0)
    data, start = [batch() for _ in range(5)], mlp()

    def train(wrap, batches):
        model, average = copy.deepcopy(start), copy.deepcopy(start)
        optimizer = Momentum(model.parameters())
        step = wrap(averaging(model, optimizer, average))
        for each in batches:
            step(*each)
        getattr(step, "flush", lambda: None)()
        return state_of(model, average, optimizer)

    joined = [map(torch.cat, zip(*part, strict=True)) for part in (data[:3], data[3:])]
    got = train(lambda fn: eager(fn, accumulation_steps=3), data)
    assert_same(got, train(lambda fn: fn, joined), 1e-5)


@pytest.mark.parametrize("kernel", [momentum, on_raw_memory])
def test_small_updates_of_16_bit_weights_add_up_and_resume(kernel):
    torch.manual_seed(0)
    start, data = mlp().to(BF16), batch()

    def build(dtype, wrap):
        model = copy.deepcopy(start).to(dtype)
        optimizer = Momentum(model.parameters(), kernel, lr=1e-5)
        loss = lambda x, y: F.mse_loss(model(x.to(dtype)).float(), y)  # noqa: E731
        return model, optimizer, wrap(textbook(model, optimizer, loss))

    plain, ours, resumed = build(torch.float32, lambda fn: fn), *(build(BF16, eager) for _ in "ab")
    data = data[0].to(BF16).float(), data[1]
    for _ in range(6):
        plain[2](*data), ours[2](*data)
    for holder, saved in zip(resumed, state_of(*ours), strict=True):
        holder.load_state_dict(saved)
    for _ in range(6):
        plain[2](*data), ours[2](*data), resumed[2](*data)
    assert_same(state_of(*resumed[:2]), state_of(*ours[:2]))
    for step in (ours[2], resumed[2]):
        masters = step.state_dict()["masters"]
        for name, first in start.named_parameters():
            want = plain[0].get_parameter(name).detach() - first.detach().float()
            assert_same(masters[f"model.{name}"] - first.detach().float(), want, 1e-2)


def test_a_second_backward_pass_through_the_new_weights_is_refused():
    model = mlp()
    optimizer = Momentum(model.parameters(), on_raw_memory)

    def train_step(x, y):
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()  # here
            optimizer.step()

    before = weights(model)
    with pytest.raises(amppass.CaptureError, match="must run after the graph") as caught:
        eager(train_step)(*batch())
    assert line_marked(train_step) in str(caught.value) and not optimizer.state
    assert_same(weights(model), before)


def test_it_stays_in_the_graph_if_the_step_needs_that_and_it_can():
    def scenario(wrap):
        model = mlp()
        once = textbook(model, Momentum(model.parameters(), lambda *x: momentum(*x[:3], 0.1)))
        step = wrap(lambda x, y: (once(x, y), once(x, y)))
        return [step(*batch()) for _ in range(3)], state_of(model)

    assert "Left outside" not in str(both_ways(scenario).explain())


def test_a_kernel_in_the_closure_is_not_the_optimizers():
    model, scratch = mlp(), torch.zeros(3, 2).unbind()
    optimizer, scratch = torch.optim.SGD(model.parameters(), 0.1), [x.clone() for x in scratch]

    def closure():
        momentum(*scratch, 0.1)
        model(torch.ones(8)).sum().backward()

    step = eager(lambda: optimizer.step(closure))
    step()
    assert "Left outside" not in str(step.explain())


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedLion8bit"])
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_bitsandbytes(name):
    kind = getattr(pytest.importorskip("bitsandbytes").optim, name)

    def scenario(wrap):
        model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 4))
        optimizer = kind(model.parameters(), lr=1e-3)
        step = wrap(textbook(model, optimizer))
        return [step(*batch()) for _ in range(70)], state_of(model)

    assert both_ways(scenario).trace_count == 1
