"""What the tests share. The oracle is always the same step in plain PyTorch."""

import contextlib
import copy
import functools
import inspect
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import amppass
from amppass.lowering.repeats import cuts

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# CI has no time for long cases that only cross what other tests cover one at a time.
THOROUGH = "AMPPASS_THOROUGH" in os.environ


def if_thorough(*cases):
    return cases if THOROUGH else ()


def eager(fn=None, **options):
    return amppass.compile(fn, **{"backend": "eager", "dtype": FP32} | options)


def mlp(inputs=8, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def batch(size=16):
    return torch.randn(size, 8), torch.randn(size, 4)


def nan_batch():
    x, y = batch()
    x[1, 2] = torch.nan
    return x, y


def textbook(model, optimizer, loss_fn=None):
    def train_step(x, y):
        optimizer.zero_grad()
        loss = loss_fn(x, y) if loss_fn else F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train_step


def sgd(model=None, **options):
    model = mlp() if model is None else model
    return model, torch.optim.SGD(model.parameters(), **{"lr": 0.1} | options)


def state_of(*holders):
    return copy.deepcopy([holder.state_dict() for holder in holders])


def assert_same(got, want, tolerance=0.0):
    """Equal in structure, with each tensor and float within a relative error by norm."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(want, float) or (torch.is_tensor(want) and tolerance):
        if torch.is_tensor(want):
            assert (got.shape, got.dtype, got.layout) == (want.shape, want.dtype, want.layout)
        got, want = (torch.as_tensor(x, dtype=torch.complex128).to_dense() for x in (got, want))
        assert (got - want).norm() <= tolerance * want.norm(), (got, want)
    elif torch.is_tensor(want):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    else:
        assert got == want


def both_ways(scenario, tolerance=1e-5, **options):
    """Run `scenario(wrap)` plainly and compiled, compare the results, and return the step."""
    steps = []

    def wrap(fn):
        steps.append(eager(fn, **options))
        return steps[-1]

    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    torch.manual_seed(0)
    got = scenario(wrap)
    assert tree_leaves(want), "the scenario observed nothing"
    assert_same(got, want, tolerance)
    return steps[-1]


def changes(model, start):
    return [p.detach() - old for p, old in zip(model.parameters(), start, strict=True)]


def weights(model):
    return [p.detach().clone() for p in model.parameters()]


def nodes(graph, name):
    """The nodes of a GraphModule that call an op of this name."""
    return [n for n in graph.graph.nodes if getattr(n.target, "__name__", "").split(".")[0] == name]


def matmul_dtypes(graph):
    return [n.meta["val"].dtype for name in ("addmm", "mm", "bmm") for n in nodes(graph, name)]


def line_marked(fn, marker="# here"):
    """How an error spells the line of `fn` that ends in the marker."""
    lines, first = inspect.getsourcelines(fn)
    offset = next(i for i, line in enumerate(lines) if line.rstrip().endswith(marker))
    return f'{inspect.getsourcefile(fn)}", line {first + offset}'


def backends(test):
    """For the few tests of a file that are worth a compile."""
    return pytest.mark.parametrize("backend", ["eager", "inductor"])(test)


def parameter(*values, dtype=FP32):
    return nn.Parameter(torch.tensor(values, dtype=dtype))


@contextlib.contextmanager
def swapping(is_on=True):
    """Have `load_state_dict` and `to` go through `torch.utils.swap_tensors`."""
    torch.__future__.set_swap_module_params_on_conversion(is_on)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def small_pieces():
    """Has a graph cut into pieces although its layers are a tenth of a transformer's."""
    limits = {"MIN_SAVED": 50, "MIN_PIECE": 5, "COMPILE_COST": 4, "CALL_COST": 6}
    return mock.patch.multiple(cuts, **limits)


def peak_bytes(call):
    """The most that the call adds to the tensors that exist."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return sizes.cumsum(0).max().item()


def whole(values):
    """With each DTensor gathered."""
    return tree_map(lambda x: x.full_tensor().clone() if hasattr(x, "full_tensor") else x, values)


class OptimizerState:
    """An optimizer as `torch.distributed.checkpoint` wants it."""

    def __init__(self, model, optimizer):
        from torch.distributed.checkpoint import state_dict as parts

        self.state_dict = functools.partial(parts.get_optimizer_state_dict, model, optimizer)
        self.load_state_dict = functools.partial(parts.set_optimizer_state_dict, model, optimizer)
