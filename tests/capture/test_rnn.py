"""An LSTM, a GRU or an RNN is one node each way."""

import pytest
import torch
from support import BF16, FP16, backends, both_ways, eager, if_thorough, nodes, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

KINDS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 5, proj_size=2, batch_first=True),
    "gru": lambda: nn.GRU(3, 5, 3, bias=False, dropout=0.3, batch_first=True),
    "dropped": lambda: nn.LSTM(3, 5, 2, dropout=0.5, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 5, bidirectional=True),
    "relu": lambda: nn.RNN(3, 5, 2, nonlinearity="relu"),
}


def training(wrap, kind, loss_of, lengths=(7, 7, 7)):
    rnn = KINDS[kind]()
    opt = torch.optim.SGD(rnn.parameters(), 0.1)

    @wrap
    def step(x):
        opt.zero_grad()
        loss = loss_of(rnn, x)
        loss.backward()
        opt.step()
        return loss.detach()

    return [step(torch.randn(length, 4, 3)) for length in lengths], weights(rnn)


def carried_over(rnn, x):
    out, state = rnn(x)
    return out.square().mean() + rnn(x.flip(0), state)[1][0].sum()


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_in_plain_pytorch(kind):
    both_ways(lambda wrap: training(wrap, kind, carried_over))


@backends
@pytest.mark.slow
def test_the_graph_does_not_grow_with_the_sequence(backend):
    def scenario(wrap):
        return training(wrap, "lstm", lambda rnn, x: rnn(x)[0].square().mean(), (10, 1000, 33))

    step = both_ways(scenario, 1e-4, backend=backend, dtype=FP16)
    assert len(nodes(step.graph, "rnn")) == len(nodes(step.graph, "rnn_backward")) == 1
    assert step.trace_count == 2 and not nodes(step.graph, "sigmoid")


def penalized(rnn, x):
    x = x.clone().requires_grad_()
    [slope] = torch.autograd.grad(rnn(x)[0].sum(), x, create_graph=True)
    return slope.square().mean()


def twice(rnn, x):
    out = rnn(x)[0]
    out.sum().backward(retain_graph=True)
    return out.square().sum()


def checkpointed(rnn, x):
    return checkpoint(lambda x: rnn(x)[0].square(), x, use_reentrant=False).mean()


def unbatched(rnn, x):
    return rnn(x[0])[0].sum()


@pytest.mark.parametrize("kind", ["gru", "lstm", "tanh"])
def test_a_second_derivative_goes_through_the_steps(kind):
    step = both_ways(lambda wrap: training(wrap, kind, penalized, lengths=(4, 4)))
    assert nodes(step.graph, "tanh_backward") and not nodes(step.graph, "opaque")


@pytest.mark.parametrize("loss_of", [twice, checkpointed, unbatched])
@pytest.mark.parametrize("kind", ["gru", *if_thorough("tanh")])
@pytest.mark.slow
def test_other_ways_through_it(kind, loss_of):
    both_ways(lambda wrap: training(wrap, kind, loss_of))


def test_the_report_counts_its_flops_as_fp32():
    rnn, head = nn.RNN(4, 4, bias=False), nn.Linear(4, 8, bias=False)
    step = eager(lambda x: head(rnn(x)[0]), dtype=BF16)
    step(torch.randn(5, 2, 4))
    assert step.explain().share_in_16_bits == 0.5  # each has 32 weights
