"""Small sharded models, trained plainly and compiled. Plain `fully_shard` is the oracle."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import DEVICE
from support import FP32, OptimizerState, assert_same, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import amppass


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, hidden), nn.Linear(hidden, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """No size is a multiple of the number of ranks, and some ranks get no part of the gate."""

    def __init__(self, hidden=13, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.blocks = nn.Sequential(*(Block(hidden) for _ in range(layers)))
        self.gate = nn.Linear(8, 1)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens))
        return self.head(x * self.gate(x).sigmoid())


@functools.cache
def mesh_of(*shape, names=None):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def sharded(model=None, mesh=None, **settings):
    model, mesh = Model() if model is None else model, mesh or mesh_of()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **settings)
    return model


def in_parallel(mesh, layers=2):
    model = Model(12, layers).to(DEVICE)
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def tokens(call, rank=None, size=4):
    seed = 100 * call + (dist.get_rank() if rank is None else rank)
    return torch.randint(11, (size, 6), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def loss_of(model, x):
    return F.cross_entropy(model(x).flatten(0, 1), x.roll(1).flatten())


def trainer(model, clips=True):
    trained = [p for p in model.parameters() if p.requires_grad]
    # The default on a GPU cannot take DTensors together with plain tensors.
    optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-4, foreach=False)

    def train_step(x, factor=1.0):
        optimizer.zero_grad()
        loss = factor * loss_of(model, x)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, 0.5) if clips else None
        optimizer.step()
        return loss.detach(), norm

    return train_step, optimizer


def compiler(**options):
    return functools.partial(amppass.compile, **{"backend": "eager", "dtype": FP32} | options)


def resumable(stored=FP32, hidden=13, **options):
    """A step, and all that `torch.distributed.checkpoint` is to save of its run."""
    model = sharded(Model(hidden).to(stored))
    update, optimizer = trainer(model)
    step = compiler(loss_scale=amppass.DynamicScale(8.0, growth_interval=2), **options)(update)
    return step, {"model": model, "optimizer": OptimizerState(model, optimizer), "step": step}


def assert_follows(run, tolerance=2e-5, **options):
    """`run(wrap)` returns what it has seen. This returns the last step that it compiled."""
    steps = []

    def wrap(function):
        steps.append(compiler(**options)(function))
        return steps[-1]

    want = whole(run(lambda function: function))
    assert_same(whole(run(wrap)), want, tolerance)
    return steps[-1]


def training(make, batch=tokens, calls=3, **settings):
    def run(wrap):
        model = make()
        step = wrap(trainer(model, **settings)[0])
        seen = [step(batch(call)) for call in range(calls)]
        return seen, torch.cat([x.flatten() for x in whole(model.state_dict()).values()])

    return run
