"""A dequantized weight exists only while its own layer runs."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, assert_same, both_ways, eager, nodes, peak_bytes, textbook
from torch import nn
from torch.utils.checkpoint import checkpoint
from wrapper_classes import Int8, adapted, wrap_weights

import amppass

WIDTH, DEPTH = 256, 4
ONE_IN_16_BITS = WIDTH * WIDTH * 2


@torch.library.custom_op("amppass_tests::unpack", mutates_args=())
def unpack(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return codes * scale


unpack.register_fake(lambda codes, scale: codes * scale)


class Packed(nn.Module):
    """Autograd saves the dequantized weight."""

    def __init__(self, width, dequantize):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (width, width), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(width, 1) / 1000)
        self.dequantize = dequantize

    def forward(self, x):
        return F.linear(x, self.dequantize(self.codes, self.scale))


def packed(dequantize, width=WIDTH, depth=DEPTH):
    model = adapted(width, depth)
    for layer in model:
        layer.base = Packed(width, dequantize)
    return model


def training(model, forward=None):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    return textbook(model, optimizer, forward and (lambda x, y: F.mse_loss(forward(model, x), y)))


def with_reference(model, x):
    with torch.no_grad():
        reference = model(x * 2)
    return model(x) - reference


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("make", "forward", "backend"),
    [
        (lambda: wrap_weights(adapted(WIDTH, DEPTH), Int8.of), None, "eager"),
        (lambda: packed(unpack), None, "eager"),
        (lambda: packed(torch.mul), checkpointed, "eager"),
        (lambda: packed(torch.mul), with_reference, "inductor"),
    ],
    ids=["a wrapper", "a custom op", "a checkpoint", "two forward passes"],
)
def test_each_call_holds_one_weight_at_a_time(make, forward, backend):
    step = amppass.compile(training(make(), forward), dtype=BF16, backend=backend)
    given = torch.randn(2, 4, WIDTH).unbind()
    peaks = [peak_bytes(lambda: step(*given)) for _ in range(3)]
    # It exists in fp32, in bf16, and in fp32 again where a CPU emulates bf16.
    assert max(peaks) < 6 * ONE_IN_16_BITS


@pytest.mark.parametrize("dequantize", [torch.mul, unpack])
def test_the_backward_pass_dequantizes_to_the_same_values(dequantize):
    def scenario(wrap):
        model = packed(dequantize, 8, 3)
        step = wrap(training(model))
        return [step(*torch.randn(2, 4, 8)) for _ in range(2)], model.state_dict()

    graph = both_ways(scenario).graph
    readers = [n.users for n in graph.graph.nodes if n.name.endswith("base_codes")]
    assert list(map(len, readers)) == [1, 2, 2]  # the first layer's input needs no gradient


def test_a_weight_with_noise_in_it_is_held():
    def noisy(codes, scale):
        return codes * scale + torch.randn(8, 8) / 100

    def scenario(wrap):
        model = packed(noisy, 8, 3)
        return wrap(training(model))(*torch.randn(2, 4, 8)), model.state_dict()

    assert len(nodes(both_ways(scenario).graph, "randn")) == 3


@pytest.mark.parametrize(
    ("index", "is_checked"),
    [
        (lambda codes: (codes >> 4).long(), False),
        (lambda codes: (codes & 15).int(), False),
        (lambda codes: torch.where(codes > 9, 8, 0) + torch.where(codes > 99, 7, 0), False),
        (lambda codes: codes.long().clamp(max=15), False),
        (lambda codes: (codes >> 3).long(), True),
        (lambda codes: (codes & 16).long(), True),
        (lambda codes: (codes.view(torch.int8) >> 2).long(), True),
        (lambda codes: torch.where(codes > 9, 8, 0) + torch.where(codes > 99, 8, 0), True),
        (lambda codes: torch.stack([codes & 15, codes]).long(), True),
    ],
)
def test_codes_are_checked_only_if_they_can_miss_their_table(index, is_checked):
    table, codes = torch.randn(16), torch.arange(256).to(torch.uint8)
    step = eager(lambda codes: table[index(codes)])
    if is_checked:
        with pytest.raises(IndexError):
            step(codes)
    else:
        assert_same(step(codes), table[index(codes)])
        assert not nodes(step.graph, "max")
