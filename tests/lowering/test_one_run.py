"""The first call, an audit and a retrace need no more memory than the stock recipe does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP32, assert_same, peak_bytes, state_of, textbook
from torch import nn

import amppass


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        return x + super().forward(x)


def training(dropout=0.0):
    model = nn.Sequential(*(Block() for _ in range(8)), nn.Dropout(dropout), nn.Linear(16, 4))
    return model, torch.optim.AdamW(model.parameters(), eps=1e-3)


def batch():
    return torch.randn(4096, 16), torch.randint(4, (4096,))


def step_of(model, optimizer):
    return textbook(model, optimizer, lambda x, y: F.cross_entropy(model(x), y))


@pytest.fixture(scope="module")
def stock_peak():
    model, optimizer = training()
    loss = torch.autocast("cpu", BF16)(lambda x, y: F.cross_entropy(model(x), y))
    step, given = textbook(model, optimizer, loss), batch()
    return peak_bytes(lambda: step(*given))


def test_the_first_call_and_its_audit(stock_peak):
    step, given, audits = amppass.compile(step_of(*training()), dtype=BF16), batch(), []
    assert peak_bytes(lambda: step(*given)) <= stock_peak
    assert peak_bytes(lambda: audits.append(step.audit(*given))) <= stock_peak
    assert audits[0].layers


def test_a_look_at_a_branch_behind_the_backward_pass(stock_peak):
    (model, optimizer), given = training(), batch()

    @amppass.compile(dtype=BF16, audit=False)
    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 100:
            optimizer.step()

    assert peak_bytes(lambda: step(*given)) <= stock_peak
    assert optimizer.state and step.trace_count == 1


def test_the_first_call_still_gives_plain_pytorch_s_results_and_draws():
    ours, given = training(dropout=0.5), batch()
    plain = copy.deepcopy(ours)
    results = []
    for step in (amppass.compile(step_of(*ours), dtype=FP32), step_of(*plain)):
        torch.manual_seed(1)
        results.append((step(*given), torch.rand(3)))
    assert_same(*results, 1e-5)
    assert_same(state_of(ours[0]), state_of(plain[0]), 1e-4)


def test_the_casts_of_a_16_bit_model_do_not_add_to_an_audit():
    def peak(widen):
        class Layer(nn.Sequential):
            def forward(self, x):
                wide = widen(x)
                normed = (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
                return x + self[2](F.silu(self[0](normed)) * self[1](normed))

        layers = (Layer(nn.Linear(16, 64), nn.Linear(16, 64), nn.Linear(64, 16)) for _ in range(16))
        model, x = nn.Sequential(*layers).bfloat16(), torch.randn(2048, 16, dtype=BF16)
        step = amppass.compile(lambda: model(x).square().mean().backward(), dtype=BF16)
        return peak_bytes(step.audit)

    assert peak(torch.Tensor.float) <= 1.05 * peak(lambda x: x)
