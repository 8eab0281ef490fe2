"""A rank whose audit fails keeps the others going. A fake process group stands in for them."""

import pytest
import torch
import torch.distributed as dist
from sharded_runs import in_parallel, sharded, tokens, trainer
from support import BF16, eager
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from amppass.audit import graphs, interpreter


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def exhaust_allocator(*_):
    return torch.empty(2**60)


def test_a_rank_without_memory_votes_until_the_others_are_done(mesh, monkeypatch):
    others = [True, True, False]
    monkeypatch.setattr(graphs, "anyone_runs", lambda _, wants_to: wants_to or others.pop(0))
    monkeypatch.setattr(interpreter, "free_bytes", exhaust_allocator)
    step = eager(trainer(sharded(mesh=mesh))[0], dtype=BF16, audit=False)
    with pytest.warns(match="does not fit"):
        step.audit(tokens(0))
    assert not others


def test_a_failed_run_sends_the_sizes_of_its_own_call(mesh, monkeypatch):
    step = eager(trainer(in_parallel(mesh), clips=False)[0], dtype=BF16, audit=1)
    for size in (3, 3, 5):
        step(tokens(0, size=size))
    monkeypatch.setattr(interpreter, "free_bytes", exhaust_allocator)
    with torch.profiler.profile(record_shapes=True) as profile, pytest.warns(match="does not fit"):
        step(tokens(0, size=7))
    sent = [e.input_shapes[0] for e in profile.events() if e.name == "_c10d_functional::all_reduce"]
    assert step.trace_count == 3 and {shape[0] for shape in sent if len(shape) == 3} == {7}
