"""Small tensor subclasses that wrap other tensors, and models that use them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """A subclass names its `parts` and its `settings`, which its constructor takes in order."""

    parts, settings = (), ()
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, first, *_):
        return torch.Tensor._make_wrapper_subclass(
            cls, first.shape, first.stride(), dtype=torch.float32, device=first.device
        )

    def __init__(self, *values):
        for name, value in zip((*self.parts, *self.settings), values, strict=True):
            setattr(self, name, value)

    def __tensor_flatten__(self):
        return list(self.parts), [getattr(self, name) for name in self.settings]

    @classmethod
    def __tensor_unflatten__(cls, parts, settings, shape, strides):
        return cls(*(parts[name] for name in cls.parts), *settings)

    def __repr__(self):
        return f"{type(self).__name__}({self.__tensor_flatten__()[1]})"

    def map(self, function):
        names, settings = self.__tensor_flatten__()
        return type(self)(*(function(getattr(self, name)) for name in names), *settings)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        """Any op but a copy works on the dense value."""
        if op in (aten.detach.default, aten.clone.default):
            return args[0].map(op)
        if op is aten.copy_.default and type(args[0]) is type(args[1]):
            for name in cls.parts:
                getattr(args[0], name).copy_(getattr(args[1], name))
            return args[0]
        dense, keywords = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        if op._schema.is_mutable and isinstance(args[0], cls):
            args[0].store(op(dense[0].clone(), *dense[1:], **keywords))
            return args[0]
        return op(*dense, **keywords)


class Int8(Wrapper):
    parts, settings = ("codes", "scale"), ("levels",)

    @classmethod
    def of(cls, dense, levels=127):
        scale = dense.detach().abs().amax(-1, keepdim=True).clamp_min(1e-12)
        return cls((dense.detach() / scale * levels).round().to(torch.int8), scale, levels)

    def dense(self):
        return self.codes * (self.scale / self.levels)

    def store(self, dense):
        new = Int8.of(dense, self.levels)
        self.codes.copy_(new.codes)
        self.scale.copy_(new.scale)


class Rebinding(Int8):
    """A write gives it other inner tensors."""

    def store(self, dense):
        new = Int8.of(dense, self.levels)
        self.codes, self.scale = new.codes, new.scale


class Shifted(Wrapper):
    """Its first part is a wrapper too."""

    parts = "inner", "shift"

    @classmethod
    def of(cls, dense):
        shift = dense.detach().mean()
        return cls(Int8.of(dense - shift), shift)

    def dense(self):
        return self.inner.dense() + self.shift

    def store(self, dense):
        self.shift.copy_(dense.mean())
        self.inner.copy_(dense - self.shift)


class Pair(Wrapper):
    """Two tensors in step. Whatever is computed from one is a pair, so gradients are too."""

    parts = "left", "right"

    @classmethod
    def of(cls, dense):
        return cls(dense.detach().clone(), dense.detach() * 0.5)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        def run(side):
            given, keywords = tree_map_only(cls, lambda x: getattr(x, side), (args, kwargs or {}))
            return op(*given, **keywords)

        left, right = run("left"), run("right")
        if op._schema.is_mutable:
            return args[0]
        return cls(left, right) if isinstance(left, torch.Tensor) else left


class Momentum(torch.optim.Optimizer):
    """Keeps its average in a wrapper, which it writes to or replaces."""

    def __init__(self, parameters, kind, replaces=False):
        super().__init__(parameters, {"lr": 0.1})
        self.kind, self.replaces = kind, replaces

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["mean"] = self.kind.of(torch.zeros_like(p.grad))
                if self.replaces:
                    state["mean"] = self.kind.of(state["mean"] * 0.9 + p.grad)
                else:
                    state["mean"].mul_(0.9).add_(p.grad)
                p.sub_(state["mean"] * group["lr"])


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter."""

    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = (nn.Parameter(torch.randn(n) / 8) for n in ((width, 4), (4, width)))

    def forward(self, x):
        return x + F.tanh(self.base(x) + x @ self.down @ self.up)


def adapted(width=8, depth=2):
    return nn.Sequential(*(Adapted(width) for _ in range(depth)))


def wrap_weights(model, make):
    for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
        layer.weight = nn.Parameter(make(layer.weight.detach()), layer.weight.requires_grad)
    return model


def opened(value):
    """A copy in which each wrapper is its class's name and its parts, for a comparison."""
    if isinstance(value, dict):
        return {key: opened(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(opened, value))
    if hasattr(value, "__tensor_flatten__"):
        names, _ = value.__tensor_flatten__()
        return [type(value).__name__, *(opened(getattr(value, name)) for name in names)]
    if isinstance(value, torch.Tensor):
        return value.detach().float() + 0
    return value


def contents(*holders):
    return opened([holder.state_dict() for holder in holders])
