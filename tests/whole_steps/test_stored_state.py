"""What a step stores is as exact as what plain PyTorch stores."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, batch, both_ways, eager, matmul_dtypes, mlp, sgd
from torch import nn


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_weight_that_a_matmul_corrects_keeps_its_small_updates(dtype):
    def scenario(wrap):
        model, optimizer = sgd(nn.Linear(8, 8, bias=False), lr=1e-5)
        w, eye = nn.init.orthogonal_(model.weight), torch.eye(8)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).sin().mean().backward()
            optimizer.step()
            with torch.no_grad():
                w.copy_(w @ (1.5 * eye - 0.5 * w.T @ w))

        for _ in range(3):
            step(batch()[0])
        return w.detach()

    both_ways(scenario, 1e-6, dtype=dtype, loss_scale=None)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("counts", torch.zeros(1, 8))

    def forward(self, x):
        self.counts += torch.ones(1, len(x)) @ (x > 0).float()
        return super().forward(x)


def test_counts_that_a_matmul_sums_are_whole():
    def scenario(wrap):
        model = Counting()
        wrap(lambda x: model(x).sum().backward())(batch(2001)[0])
        return model.counts

    both_ways(scenario, 0, dtype=BF16)


def distilling(teacher, center, comes_last=False):
    model, optimizer = sgd()

    @torch.no_grad()
    def follow(x):
        center.lerp_(teacher(x).mean(0), 0.1)

    def step(x, y):
        comes_last or follow(x)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        comes_last and follow(x)

    return step


def test_a_teacher_stays_in_16_bits():
    step = eager(distilling(mlp(), torch.zeros(4)), dtype=BF16)
    step(*batch())
    assert FP32 not in matmul_dtypes(step.graph)


@pytest.mark.parametrize("comes_last", [False, True])
def test_a_teacher_that_overflows_stores_no_infinity(comes_last):
    teacher, center, (x, y) = nn.Linear(8, 4), torch.zeros(4), batch()
    nn.init.constant_(teacher.bias, 1e5)
    step = eager(distilling(teacher, center, comes_last), dtype=FP16, loss_scale=8.0)
    applied = sum(not (step(x, y) or step.skipped) for _ in range(2))
    assert_same(center, (1 - 0.9**applied) * teacher(x).mean(0).detach(), 1e-4)
    assert applied


@pytest.mark.parametrize("rounds_to", [BF16, FP16])
@pytest.mark.parametrize("stored", ["buffer", "parameter"])
def test_a_cast_of_the_user_s_rounds_beside_a_tensor_in_16_bits(rounds_to, stored):
    def scenario(wrap):
        log = torch.zeros(4, dtype=FP16)
        log = log if stored == "buffer" else nn.Parameter(log, requires_grad=False)

        @wrap
        def step(x):
            log.add_(1)
            return x.to(rounds_to).float()

        return step(torch.randn(8)), log.detach()

    both_ways(scenario, 0)
