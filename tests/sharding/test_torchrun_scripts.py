"""The scripts that `torchrun` starts, in one process."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / folder)
    yield importlib.import_module
    if dist.is_initialized():
        dist.destroy_process_group()


class Joined(Exception):
    pass


@pytest.mark.parametrize("name", ["sharding", "train_fsdp", "train_ddp"])
def test_a_rank_takes_its_own_gpu_before_it_joins_the_others(script, monkeypatch, name):
    main, chosen = script(name).main, []

    def join(*_, **__):
        raise Joined

    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(dist, "init_process_group", join)
    with pytest.raises(Joined):
        main()
    assert chosen == [torch.device("cuda", 3)]


def test_a_llama_has_at_most_twice_the_collectives_of_fsdp2(script, capsys):
    pytest.importorskip("transformers")
    script("sharding").simulate(layers=2)
    # FSDP2: three for each layer, two for the root, and the norm of the gradients. Ours: five for
    # each layer, two for each of the root's three parameters, and the norm with the finite flag.
    assert "collectives in a step: 17, and 9 under FSDP2 alone" in capsys.readouterr().out
