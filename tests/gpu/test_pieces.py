"""A deep model is compiled in pieces, with the multi-tensor kernels between them."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import graph_replays
from support import assert_same, both_ways, small_pieces, textbook, weights
from torch import nn

import amppass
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


@pytest.mark.slow
def test_a_sum_that_is_fused_with_a_sum_of_rows_keeps_its_dimensions():
    """Inductor joins the two only for a large tensor."""

    def sums(x):
        return (x * x).sum((0, 1), keepdim=True), x * (x * x).sum(-1, keepdim=True)

    x = torch.randn(8, 1024, 768, device="cuda")
    got, want = amppass.compile(sums, dtype=torch.float32)(x), sums(x)
    assert got[0].shape == (1, 1, 768)
    assert_same(got, want, 1e-4)
