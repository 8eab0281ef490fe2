"""Which writes a window makes on every call, and which once. The oracle is the textbook loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import BF16, assert_same, batch, eager, mlp, parameter, sgd, state_of
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


def same_as_the_loop(build, calls=7, **options):
    """`build()` returns a forward to a loss, an update, the optimizer, and what to compare.

    The last window is flushed.
    """

    def train(is_compiled):
        torch.manual_seed(0)
        forward, update, opt, observe = build()

        def whole(x, y):
            forward(x, y).backward()
            update()
            opt.zero_grad()

        step, seen = eager(whole, accumulation_steps=3, **options), []
        for call, data in enumerate([batch() for _ in range(calls)], 1):
            if is_compiled:
                step(*data)
                if call == calls:
                    step.flush()
            else:
                forward(*data).backward()
                if call % 3 == 0 or call == calls:
                    for p in (p for group in opt.param_groups for p in group["params"]):
                        p.grad = None if p.grad is None else p.grad / (call % 3 or 3)
                    update()
                    opt.zero_grad()
            seen.append(copy.deepcopy(observe()))
        return seen

    assert_same(train(True), train(False), 2e-5)


def supervised(model):
    return lambda x, y: F.mse_loss(model(x), y)


class Observed(nn.Linear):
    """Keeps an average of its own weight, and counts its calls."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("average", torch.zeros(8, 8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.average.lerp_(self.weight.detach(), 0.1)
        self.calls += 1
        return super().forward(x) * (1 if self.calls % 2 else 0.5)


class Renormed(nn.Embedding):
    def forward(self, x):
        return super().forward(x[:2].argmax(1)).sum(0) + x


LAYERS = {
    "batch_norm": lambda: nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)),
    "two_batch_norms": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8)),
    "cumulative": lambda: nn.BatchNorm1d(8, momentum=None),
    "instance_norm": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 4)),
        nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
        nn.Flatten(),
    ),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "observer": Observed,
    "max_norm": lambda: Renormed(8, 8, max_norm=1.0),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_what_a_forward_writes_moves_on_every_call(layer):
    def build():
        model, opt = sgd(nn.Sequential(LAYERS[layer](), nn.Linear(8, 4)))
        return supervised(model), opt.step, opt, model.state_dict

    same_as_the_loop(build)


@pytest.mark.parametrize(
    ("use_buffers", "backend"), [(True, "eager"), (False, "eager"), (False, "inductor")]
)
def test_batch_norm_with_an_average_of_weights_and_buffers(use_buffers, backend):
    def build():
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)))
        ema = optim.swa_utils.AveragedModel(model, use_buffers=use_buffers)
        ema.update_parameters(model)

        def update():
            opt.step()
            ema.update_parameters(model)

        return supervised(model), update, opt, lambda: state_of(model, ema)

    same_as_the_loop(build, backend=backend)


def test_statistics_without_a_module():
    def build():
        (model, opt), stats = sgd(nn.Linear(8, 4, bias=False)), [torch.zeros(4), torch.ones(4)]
        gain, u = nn.Parameter(torch.ones(4)), torch.ones(4)
        opt.add_param_group({"params": [gain]})

        def forward(x, y):
            with torch.no_grad():
                u.copy_(F.normalize(model.weight @ (u @ model.weight), dim=0))
            return F.mse_loss(F.batch_norm(model(x), *stats, gain, training=True) * u, y)

        return forward, opt.step, opt, lambda: (stats, u, model.state_dict())

    same_as_the_loop(build)


class Average:
    """Its rate warms up with a count in Python."""

    def __init__(self, tensors):
        self.shadows, self.count = [torch.zeros_like(x) for x in tensors], 0

    def update(self, tensors):
        self.count += 1
        rate = 1 / (1 + self.count)
        self.shadows = [
            (1 - rate) * old + rate * x.detach()
            for old, x in zip(self.shadows, tensors, strict=True)
        ]


class AverageModule(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.shadows = [torch.zeros_like(x) for x in tensors]

    def forward(self, tensors):
        self.count += 1
        for shadow, x in zip(self.shadows, tensors, strict=True):
            shadow.mul_(1 - 1 / (1 + self.count)).add_(x.detach() / (1 + self.count))

    def update(self, tensors):
        self(tensors)


@pytest.mark.parametrize("kind", [Average, AverageModule])
def test_an_average_of_frozen_weights_and_of_statistics_under_any_name(kind):
    def build():
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), mlp()))
        model[0].weight.requires_grad_(False)
        tensors = [*model.parameters(), model[0].running_var]
        average = kind(tensors)

        def update():
            opt.step()
            average.update(tensors)

        return supervised(model), update, opt, lambda: (average.shadows, average.count)

    same_as_the_loop(build)


def test_a_teacher_whose_statistics_are_both_its_own_and_averaged():
    def build():
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)))
        teacher = copy.deepcopy(model).requires_grad_(False)

        def update():
            opt.step()
            pairs = zip(teacher.state_dict().values(), model.state_dict().values(), strict=True)
            for old, new in pairs:
                if old.is_floating_point():
                    old.mul_(0.7).add_(new, alpha=0.3)

        def forward(x, y):
            return F.mse_loss(model(x), y + teacher(2 * x + 1))

        return forward, update, opt, lambda: state_of(model, teacher)

    same_as_the_loop(build)


def test_an_update_by_hand_that_starts_without_the_gradient():
    def build():
        model, opt = sgd()
        spare = nn.Parameter(torch.ones(3))
        momenta, power = [torch.zeros_like(p) for p in model.parameters()], torch.ones(())

        @torch.no_grad()
        def update():
            power.mul_(0.9)
            spare.mul_(0.9)
            for p, momentum in zip(model.parameters(), momenta, strict=True):
                momentum.mul_(0.9).add_(p.grad, alpha=0.1)
                p.mul_(0.9).sub_(0.1 * momentum / (1 - power))

        return supervised(model), update, opt, lambda: (model.state_dict(), power, spare.data)

    same_as_the_loop(build)


def test_what_follows_the_update_but_is_made_from_the_batch():
    model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8, momentum=1.0), nn.Linear(8, 4)))
    queue, place, total = torch.zeros(4, 8), torch.zeros(1, dtype=torch.long), torch.zeros(8)

    @eager(accumulation_steps=3)
    def step(x, y):
        F.mse_loss(model(x), y).backward()
        opt.step()
        opt.zero_grad()
        total.add_(model[0].running_mean)
        queue.index_copy_(0, place, x[:1])
        place.add_(1)
        with torch.no_grad():
            model(2 * x)

    xs = [batch() for _ in range(4)]
    for data in xs:
        step(*data)
    step.flush()
    assert_same(queue, torch.stack([x[0] for x, _ in xs]))
    assert_same(total, sum(x.mean(0) for x, _ in xs), 1e-5)
    assert_same(model[0].running_mean, 2 * xs[-1][0].mean(0), 1e-5)
    assert model[0].num_batches_tracked == 8


@pytest.mark.parametrize("how", ["in_place", "data", "assigned"])
def test_statistics_and_their_average_however_they_are_written(how):
    def blend(holder, name, new):
        old = getattr(holder, name)
        if how == "in_place":
            old.mul_(0.5).add_(0.5 * new)
        elif how == "data":
            old.data = 0.5 * old + 0.5 * new
        else:
            setattr(holder, name, 0.5 * old + 0.5 * new)

    class Centered(nn.Linear):
        def __init__(self):
            super().__init__(8, 4)
            self.calls = self.updates = 0
            for name in ("center", "slow_center", "slow_bias"):
                self.register_buffer(name, torch.zeros(4))

        def forward(self, x):
            self.calls += 1
            h = super().forward(x)
            blend(self, "center", h.detach().mean(0))
            return h - self.center

        def average(self):
            self.updates += 1
            blend(self, "slow_center", self.center)
            blend(self, "slow_bias", self.bias.detach())

    def build():
        model, opt = sgd(Centered())

        def update():
            opt.step()
            model.average()

        return supervised(model), update, opt, lambda: (state_of(model), model.calls, model.updates)

    same_as_the_loop(build)


def test_a_forward_in_a_closure_or_a_checkpoint():
    model, opt = sgd(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), lr=0.0)
    twin = copy.deepcopy(model)

    def backward(net, x, y):
        F.mse_loss(checkpoint(net, x, use_reentrant=False), y).backward()

    step = eager(lambda x, y: opt.step(lambda: backward(model, x, y)), accumulation_steps=3)
    for data in (batch(), batch()):
        step(*data), backward(twin, *data)
    step.flush()
    assert_same(state_of(model), state_of(twin), 1e-6)


def test_an_average_whose_rate_follows_a_changing_batch_size():
    w, average = parameter(1), torch.zeros(1)

    @eager(accumulation_steps=2)
    def step(x):
        (w * x).sum().backward()
        average.lerp_(w.detach(), x.new_ones(()) / len(x))

    for size in (3, 2, 5, 4):
        step(torch.ones(size))
    assert average.item() == 0.5 + 0.5 / 4


def test_statistics_of_a_forward_on_weights_that_an_inner_gradient_has_adapted():
    def build():
        model, opt = sgd(nn.Linear(8, 4, bias=False))
        norm = nn.BatchNorm1d(4, affine=False)

        def forward(x, y):
            (inner,) = torch.autograd.grad(supervised(model)(x, y), model.weight, create_graph=True)
            return F.mse_loss(norm(F.linear(x, model.weight - 0.1 * inner)), y)

        return forward, opt.step, opt, lambda: state_of(model, norm)

    same_as_the_loop(build)


def test_a_step_that_is_a_forward_itself():
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.opt = sgd(nn.Linear(8, 4))
            self.register_buffer("average", torch.zeros(4))

        def forward(self, x, y):
            self.average.lerp_(self.model.bias.detach(), 0.5)
            F.mse_loss(self.model(x), y).backward()
            self.opt.step()

    trainer = Trainer()
    step, bias = eager(trainer, accumulation_steps=2), trainer.model.bias.detach().clone()
    step(*batch()), step(*batch())
    assert_same(trainer.average, bias / 2)


def test_a_16_bit_weight_that_the_forward_writes_too():
    table = nn.Embedding.from_pretrained(torch.full((2, 1), 4.0, dtype=BF16), False, max_norm=1.0)
    opt = optim.SGD(table.parameters(), lr=1)
    step = eager(lambda i: (table(i).sum().backward(), opt.step()), accumulation_steps=3)
    step(torch.tensor([0]))
    assert table.weight.flatten().tolist() == [1, 4]
    step(torch.tensor([1])), step.flush()
    assert table.weight.flatten().tolist() == [0.5, 0.5]
