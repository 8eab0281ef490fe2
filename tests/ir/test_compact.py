"""The codes of compact state and the short masters, by worked numbers and by their statistics."""

import copy
import pickle

import pytest
import torch
from support import BF16, FP16, FP32, assert_same

from amppass import ir
from amppass.ir.compact_tensor import Parts, compacted

INT8, UINT8 = torch.int8, torch.uint8


def wide_range(*shape, dtype=INT8):
    values = torch.randn(shape) * torch.randn(shape).mul(3).exp()
    return values if dtype.is_signed else values.square()


def test_worked_codes():
    signed = Parts.encoded(torch.tensor([-8.0, 2.0 * (128 / 127) ** 2, 0.0, 1e-9]), INT8)
    assert (signed.values.tolist(), signed.scales.tolist()) == ([-127, 64, 0, 0], [8.0])
    unsigned = Parts.encoded(torch.tensor([81.0, 1.0, 0.0, 1e-30]), UINT8)
    assert unsigned.values.tolist() == [255, 85, 0, 1], "what divides is never flushed to zero"


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_what_has_been_decoded_gets_the_same_codes(dtype):
    values = wide_range(301, 7, 3, 3, dtype=dtype).contiguous(memory_format=torch.channels_last)
    values[:5], values[5:10] = 0, values[5:10] * 1e-35
    first = Parts.encoded(values, dtype)
    assert_same(vars(Parts.encoded(first.decoded(), dtype)), vars(first))
    assert first.decoded().stride() == values.stride()
    assert_same(first.decoded(), values, 0.01)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_rounding_at_random_is_right_on_average(dtype):
    values, scale = torch.tensor([0.9, 0.3, 1e-2, 1e-4]), torch.ones(4)
    seeds = (torch.arange(2000.0)[:, None] + 0.5) / 2000
    mean = ir.decode(ir.encode(values, scale, seeds, dtype), scale).mean(0)
    torch.testing.assert_close(mean, values, rtol=1e-3, atol=0)


def test_16_bits_complete_a_bf16_weight():
    values = torch.cat([wide_range(10_000), torch.tensor([0.0, -0.0, 1 - 2.0**-24, torch.inf])])
    rest = ir.remainder(values, BF16, torch.int16)
    is_tie = values.view(torch.int32) & 0xFFFF == 0x8000
    assert_same(ir.follow(rest, values.bfloat16())[~is_tie], values[~is_tie])


@pytest.mark.parametrize(("half", "form"), [(BF16, torch.int16), (BF16, INT8), (FP16, INT8)])
def test_a_weight_that_is_written_from_outside_is_the_rounding_of_its_master(half, form):
    weights = torch.cat([torch.randn(1000), torch.tensor([0.0, -0.0, 0.3, torch.inf])]).to(half)
    for rest in (torch.iinfo(form).max, -torch.iinfo(form).max):
        master = ir.follow(torch.full_like(weights, rest, dtype=form), weights)
        is_power = weights.float().frexp().mantissa.abs() == 0.5
        assert_same(master.to(half)[~is_power], weights[~is_power])


@pytest.mark.parametrize("half", [BF16, FP16])
def test_8_bits_hold_what_has_been_dithered(half):
    values = torch.cat([torch.randn(10_000), 1 + torch.linspace(-0.01, 0.01, 10_000)])
    snapped = ir.dither(values, torch.tensor(0.3), half)
    master = ir.follow(ir.remainder(snapped, half, INT8), snapped.to(half))
    assert_same(master, values, torch.finfo(half).eps / 255)
    assert_same(master.to(half), snapped.to(half))


def test_a_compact_tensor_serves_as_the_plain_one():
    tensor = wide_range(70, 70)
    compacted(tensor, INT8)
    plain = tensor.clone()
    assert (type(tensor), type(plain), tensor.dtype) == (ir.CompactTensor, torch.Tensor, FP32)
    for copied in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)), tensor.data + 0):
        assert_same(copied, plain)
    assert tensor[3].tolist() == plain[3].tolist() and tensor.norm() == plain.norm()
    assert tensor.amppass_parts.values.dtype == INT8, "reading leaves it compact"
    for each in (tensor, plain):
        each[2:4] = 5
        each.view(-1).chunk(2)[1].mul_(3)
        assert each.add_(1) is each
    assert_same(tensor.clone(), plain)
