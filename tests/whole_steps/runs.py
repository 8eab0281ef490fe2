"""A tiny training run of any recipe, compiled or in plain PyTorch, for test_sequences.py."""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from support import FP16, FP32
from torch import nn, optim

import amppass


def stock(kind, **settings):
    return lambda parameters: kind(parameters, **{"lr": 0.002} | settings)


# With the default eps, these turn the rounding error of a zero gradient into a whole step.
ADAPTIVE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")
# All but LBFGS, which is refused, and SparseAdam, which takes no dense gradient.
OPTIMIZERS = {name: stock(getattr(optim, name), eps=1e-3) for name in ADAPTIVE} | {
    "SGD": stock(optim.SGD, lr=0.02),
    "momentum": stock(optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1),
    "ASGD": stock(optim.ASGD),
    "Adafactor": stock(optim.Adafactor),
    "Rprop": stock(optim.Rprop),
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], lr=0.002),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    batch_norm: bool
    spectral_norm: bool
    tied: bool
    ema: bool
    stored: torch.dtype
    optimizer: str
    dtype: torch.dtype
    window: int
    retries: int
    backend: str
    # From 65 on, a weight is large enough for a short master and for compact state.
    width: int = 4
    compact: bool = False

    def options(self):
        scaled = self.retries or self.dtype == FP16
        # In fp16 it starts near its limit and grows at once, so that gradients overflow too.
        scale = amppass.DynamicScale(2.0**16, growth_interval=2) if scaled else None
        return {
            "dtype": self.dtype,
            "loss_scale": scale,
            "accumulation_steps": self.window,
            "retries": self.retries,
            "backend": self.backend,
            "compact_state": self.compact,
        }


class Net(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.first = nn.Linear(recipe.width, recipe.width, bias=False)
        self.norm = nn.BatchNorm1d(recipe.width) if recipe.batch_norm else None
        self.last = nn.Linear(recipe.width, recipe.width, bias=not recipe.batch_norm)
        self.is_tied = recipe.tied
        if recipe.spectral_norm:
            nn.utils.spectral_norm(self.last)
            self.last.weight = self.last.weight.detach().clone()
        self.tie()

    def tie(self):
        if self.is_tied:
            name = "weight_orig" if hasattr(self.last, "weight_orig") else "weight"
            setattr(self.last, name, self.first.weight)

    def forward(self, x):
        h = self.first(x)
        return self.last((self.norm(h) if self.norm else h).tanh())


def tensors(module):
    return [*module.parameters(), *module.buffers()]


class Run(nn.Module):
    def __init__(self, recipe, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.recipe, self.model = recipe, Net(recipe).to(recipe.stored).to(dtype)
        self.ema = copy.deepcopy(self.model).requires_grad_(False) if recipe.ema else None
        self.new_optimizer()

    def new_optimizer(self):
        self.opt = OPTIMIZERS[self.recipe.optimizer](self.model.parameters())

    def freeze_or_thaw(self):
        first = next(self.model.parameters())
        first.requires_grad_(not first.requires_grad)

    def nets(self):
        return filter(None, (self.model, self.ema))

    def replace(self, how, seed):
        """The optimizer goes on holding the old objects."""
        for net in self.nets():
            if how == "the head":
                torch.manual_seed(seed)
                head = Net(dataclasses.replace(self.recipe, tied=False)).last
                net.last, net.is_tied = head.to(self.recipe.stored).to(net.first.weight), False
                net.last.requires_grad_(net is self.model)
            elif how == "all weights":
                net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
            else:  # two weights become one
                net.is_tied = True
            net.tie()

    def loss(self, x, y):
        return F.mse_loss(self.model(x.flatten(0, 1)).float(), y.flatten(0, 1))

    @torch.no_grad()
    def update(self):
        self.opt.step()
        self.model.zero_grad()
        pairs = zip(tensors(self.ema), tensors(self.model), strict=True) if self.ema else ()
        for average, now in pairs:
            average.lerp_(now, 0.25) if now.is_floating_point() else average.copy_(now)

    def batch(self, seed, size, is_spoiled=False):
        generator = torch.Generator().manual_seed(seed)
        x, y = torch.randn(2, *size, self.recipe.width, generator=generator)
        if is_spoiled:
            y[0, 0] = torch.inf
        return x.to(self.recipe.stored).to(self.model.first.weight.dtype), y.clone()


class Plain(Run):
    """The textbook loop in fp32, with the rules for a skipped call written out."""

    def __init__(self, recipe):
        super().__init__(recipe, FP32)
        self.calls, self.is_spoiled = 0, False

    def train_on(self, seed, size, is_spoiled):
        before = [buffer.clone() for buffer in self.model.buffers()]
        self.loss(*self.batch(seed, size, is_spoiled)).backward()
        self.calls, self.is_spoiled = self.calls + 1, self.is_spoiled or is_spoiled
        is_last = self.calls == self.recipe.window
        if is_spoiled or (is_last and self.is_spoiled):
            for buffer, old in zip(self.model.buffers(), before, strict=True):
                buffer.copy_(old)
        if is_last:
            self.flush()

    def flush(self):
        if self.calls and not self.is_spoiled:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self.calls
            self.update()
        self.model.zero_grad()
        self.calls, self.is_spoiled = 0, False


class Compiled(Run):
    def __init__(self, recipe):
        super().__init__(recipe, recipe.stored)
        self.step = amppass.compile(self.train_step, **recipe.options())

    def train_step(self, x, y):
        with torch.set_grad_enabled(self.training):
            loss = self.loss(x, y)
        if self.training:
            loss.backward()
            self.update()
        return loss

    def train_on(self, seed, size, is_spoiled):
        self.step(*self.batch(seed, size, is_spoiled))

    def flush(self):
        self.step.flush()
