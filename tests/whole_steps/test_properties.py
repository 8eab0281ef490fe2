"""Seeded random models, losses and optimizers."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, both_ways, changes, eager, state_of, weights
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Residual(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.SiLU())
        self.recompute = recompute

    def forward(self, x):
        if self.recompute is None or not x.requires_grad:
            return x + self.inner(x)
        return x + checkpoint(self.inner, x, use_reentrant=self.recompute)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, 2, -1, 3 * WIDTH).chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3, padding=1)

    def forward(self, x):
        return self.conv(x.view(-1, 2, WIDTH // 2)).flatten(1)


LAYERS = [
    lambda _: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
    lambda _: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()),
    lambda _: nn.Sequential(
        nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.ELU(inplace=True)
    ),
    lambda _: nn.Sequential(nn.LayerNorm(WIDTH), nn.Softplus()),
    lambda rng: Residual(rng.choice([None, False, True])),
    lambda _: Attention(),
    lambda _: Convolution(),
]
LOSSES = [
    F.mse_loss,
    F.smooth_l1_loss,
    lambda out, y: F.cross_entropy(out, y.argmax(1)),
    lambda out, y: F.binary_cross_entropy_with_logits(out, (y > 0).float()),
    lambda out, y: (1 - F.cosine_similarity(out, y)).mean(),
]
OPTIMIZERS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


def build(seed, optimizer=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = [rng.choice(LAYERS)(rng) for _ in range(rng.randint(1, 3))]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 4))
    name = optimizer or OPTIMIZERS[seed % len(OPTIMIZERS)]
    opt = getattr(optim, name)(
        model.parameters(), lr=0.02, **{"momentum": 0.9} if name == "SGD" else {}
    )
    loss_fn, clip = rng.choice(LOSSES), rng.choice([None, "norm", "value"])

    def step(x, y):
        opt.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        if clip == "norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        elif clip == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        opt.step()
        return loss.detach()

    return step, model, opt, [(torch.randn(16, WIDTH), torch.randn(16, 4)) for _ in range(3)]


@pytest.mark.parametrize("seed", range(24))
def test_fp32_equals_plain_pytorch(seed):
    def scenario(wrap):
        step, model, opt, batches = build(seed)
        step = wrap(step)
        return [step(*batch) for batch in batches], state_of(model, opt), torch.rand(3)

    both_ways(scenario)


@pytest.mark.parametrize("seed", range(100, 110))
def test_update_does_not_depend_on_the_scale(seed):
    def update(**options):
        step, model, _, batches = build(seed, "SGD")
        start, step = weights(model), eager(step, **options)
        step(*batches[0])
        assert not step.skipped
        return torch.cat([change.flatten() for change in changes(model, start)])

    # A power of two changes no mantissa, and bf16 has the range of fp32.
    for dtype in (FP32, BF16):
        assert_same(update(dtype=dtype, loss_scale=2.0**20), update(dtype=dtype, loss_scale=None))
    exact = update(dtype=FP32)
    for scale in (100.0, 4096.0):
        assert_same(update(dtype=FP16, loss_scale=scale), exact, 0.01)


class Inject(torch.autograd.Function):
    """The identity, whose backward adds `poison` to one element of the gradient."""

    @staticmethod
    def forward(ctx, x, poison):
        ctx.save_for_backward(poison)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + F.pad(ctx.saved_tensors[0][None], (0, grad.numel() - 1)).view_as(grad), None


@pytest.mark.parametrize("seed", range(200, 212))
def test_an_inf_at_any_gradient_changes_no_state(seed):
    _, model, opt, batches = build(seed)
    parameters = dict(model.named_parameters())

    def step(x, y, poisons):
        opt.zero_grad()
        poisoned = {
            name: Inject.apply(p, poisons[i]) for i, (name, p) in enumerate(parameters.items())
        }
        F.mse_loss(model(x), y).add(sum(p.sum() for p in poisoned.values()) * 1e-3).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        opt.step()

    dtype = [FP16, BF16, FP32][seed % 3]
    step, healthy = eager(step, dtype=dtype, loss_scale=64.0), torch.zeros(len(parameters))
    for _ in range(2):  # before and after the optimizer has state
        before = state_of(model, opt)
        for index in range(len(parameters)):
            poisons = healthy.clone()
            poisons[index] = [torch.inf, -torch.inf, torch.nan][index % 3]
            step(*batches[0], poisons)
            assert step.skipped
            assert_same(state_of(model, opt), before)
        start = weights(model)
        step(*batches[0], healthy)
        assert not step.skipped and any(change.any() for change in changes(model, start))
