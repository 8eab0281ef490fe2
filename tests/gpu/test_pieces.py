"""A deep model is compiled in pieces, with the multi-tensor kernels between them."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import graph_replays
from support import both_ways, small_pieces, textbook, weights
from torch import nn

from amppass.lowering.inductor import backend


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + F.gelu(self.linear(self.norm(x)))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_with_sizes_that_change(mode, monkeypatch):
    were_cut, outline = [], backend.outline
    monkeypatch.setattr(backend, "outline", lambda *x: were_cut.append(outline(*x)) or were_cut[-1])

    def scenario(wrap):
        model = nn.Sequential(*(Block() for _ in range(8))).cuda()
        step = wrap(textbook(model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)))
        batches = (torch.randn(2, rows, 8, device="cuda") for rows in (6, 4, 4, 5, 4, 4))
        return [step(*each) for each in batches], weights(model)

    with small_pieces():
        step = both_ways(scenario, 1e-4, backend="inductor", mode=mode)
    assert were_cut == [True]
    assert graph_replays(step, torch.randn(2, 4, 8, device="cuda")) == bool(mode)
