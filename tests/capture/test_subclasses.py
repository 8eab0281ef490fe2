"""Batches of a tensor class that decides what an augmentation does, as torchvision's do."""

import pytest
import torch
import torch.nn.functional as F
from support import batch, both_ways, eager, line_marked, sgd, textbook, weights

import amppass


class Mask(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        keeps_class = func in (torch.Tensor.to, torch.Tensor.clone, torch.Tensor.detach)
        return result.as_subclass(cls) if keeps_class else result


class Tagged(torch.Tensor):
    pass


def flipped(tensor):
    return tensor.flip(0).as_subclass(Mask) if type(tensor) is Mask else tensor


def wrapped_and_flipped(tensor):
    return flipped(tensor.as_subclass(Mask)) * 1


@pytest.mark.parametrize(
    ("kind", "prepare"),
    [
        (Mask, flipped),
        (Mask, lambda y: flipped(y.to("cpu"))),
        (Mask, lambda y: flipped(y.to(torch.float64).clone()).float()),
        (Mask, lambda y: flipped(y.as_subclass(torch.Tensor))),
        (torch.Tensor, lambda y: wrapped_and_flipped(y.sin())),
        (Tagged, torch.sin),
    ],
)
def test_the_class_of_a_batch_is_kept(kind, prepare):
    def scenario(wrap):
        model, opt = sgd()
        step = wrap(textbook(model, opt, lambda x, y: F.mse_loss(model(x), prepare(y))))
        for x, y in (batch() for _ in range(4)):
            step(x, y.as_subclass(kind))
        return weights(model)

    assert both_ways(scenario).trace_count == 1


def test_a_value_of_the_graph_is_refused_a_class_and_does_not_lose_it():
    def step(x):
        return flipped(x.sin().as_subclass(Mask))  # here

    with pytest.raises(amppass.CaptureError, match="class Mask") as refusal:
        eager(step)(torch.ones(2))
    assert line_marked(step) in str(refusal.value)
