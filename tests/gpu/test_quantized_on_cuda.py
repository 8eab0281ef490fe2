"""Tensors that wrap 8-bit codes, on CUDA."""

import torch
from support import BF16, assert_same, changes, nodes, textbook, weights
from torch import nn
from wrapper_classes import Int8, Momentum, adapted, contents, wrap_weights

import amppass
from amppass.lowering.cuda import stages


def test_no_launch_dequantizes_several_weights_and_the_state_is_gated(graphs, monkeypatch):
    monkeypatch.setattr(stages, "MIN_TASKS", 1)

    def run(wrap):
        torch.manual_seed(0)
        model = wrap_weights(adapted(32, 4).cuda(), Int8.of)
        trained = nn.ParameterList(p for p in model.parameters() if p.requires_grad)
        optimizer, start = Momentum(trained, Int8), weights(trained)
        step, (x, y) = wrap(textbook(model, optimizer)), torch.randn(2, 16, 32).cuda()
        for _ in range(3):
            step(x, y)
        return changes(trained, start), lambda: step(x * torch.nan, y), (model, optimizer)

    want, _, _ = run(lambda step: step)
    got, spoil, holders = run(amppass.compile(dtype=BF16))
    assert_same(got, want, 0.05)
    before = contents(*holders)
    spoil()
    assert_same(contents(*holders), before)
    read = [n.name for call in nodes(graphs[-1], "multi_tensor") for n in call.all_input_nodes]
    assert read and not any("base_weight_codes" in name for name in read)
