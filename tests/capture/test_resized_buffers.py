"""Buffers that take their size from the first batch, as the observers of QAT do."""

import pytest
import torch
from support import BF16, batch, both_ways, eager, mlp, nan_batch, sgd, state_of, textbook
from torch import nn

quantization = pytest.importorskip("torch.ao.quantization")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def quantized(version):
    model = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model.train())


def training(version):
    def scenario(wrap):
        model = quantized(version)
        step = wrap(textbook(*sgd(model, momentum=0.9)))
        return [step(*batch()) for _ in range(4)], state_of(model)

    return scenario


@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(version):
    assert both_ways(training(version)).trace_count <= 3


def test_it_trains_in_bf16():
    both_ways(lambda wrap: training(1)(wrap)[0], 0.02, dtype=BF16)


def test_a_buffer_keeps_its_elements_and_a_skip_its_size():
    model, optimizer = sgd()
    seen, train = torch.tensor([7.0]), textbook(model, optimizer)

    @eager
    def step(x, y):
        seen.resize_(len(seen) + 1)[-1] = len(seen)
        return train(x * seen[0], y), seen.shape

    assert step(*nan_batch())[1] == (2,) and seen.tolist() == [7]
    step(*batch()), step(*batch())
    assert seen.tolist() == [7, 1, 2]
