"""What the benchmark trains. Each workload has the same weights and batches on every run."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vision import ViT, resnet18

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, encode, python_manual, sample_batches

Batch = tuple[Tensor, ...]
BATCHES = 8


def cross_entropy(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclasses.dataclass
class Workload:
    model: nn.Module
    batches: list[Batch]
    optimizer: Callable[..., torch.optim.Optimizer]
    # The keyword that selects the fastest stock implementation of that optimizer.
    fastest: str = "fused"
    loss: Callable[..., Tensor] = cross_entropy
    clips: bool = False
    has_ema: bool = False
    channels_last: bool = False
    # Steps per timing, so that a timing is long enough for the clock and the caches.
    burst: int = 1


def labelled(size: int, *shape: int) -> list[Batch]:
    """Noise around one pattern per class."""
    patterns, labels = torch.randn(10, *shape), torch.randint(10, (BATCHES, size))
    return [(0.2 * patterns[y] + torch.randn(size, *shape), y) for y in labels]


def gpt(layers: int = 6) -> Workload:
    tokens, vocabulary = encode(python_manual())
    model = GPT(vocabulary, 128, width=384, heads=6, layers=layers)
    batches: Any = sample_batches(tokens, BATCHES, 4, 128)
    return Workload(model, batches, partial(torch.optim.AdamW, lr=3e-4), clips=True)


def pretrained(name: str, size: int, length: int) -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    # Without dropout, all contenders must reach the same loss.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(name, **no_dropout).train()
    text = AutoTokenizer.from_pretrained(name)(python_manual()[:200_000], verbose=False)
    windows = sample_batches(torch.tensor(text.input_ids), BATCHES, size, length)
    optimizer = partial(torch.optim.AdamW, lr=1e-5)
    return Workload(model, [window[:1] for window in windows], optimizer, loss=loss, clips=True)


def resnet() -> Workload:
    optimizer = partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=1e-4)
    return Workload(resnet18(10), labelled(8, 3, 112, 112), optimizer, channels_last=True)


def vit() -> Workload:
    model = ViT(side=32, patch=4, width=192, layers=6, classes=10)
    optimizer = partial(torch.optim.NAdam, lr=1e-5)
    return Workload(model, labelled(16, 3, 32, 32), optimizer, fastest="foreach", has_ema=True)


def mlp() -> Workload:
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return Workload(model, labelled(32, 64), partial(torch.optim.Adam, lr=1e-5), burst=50)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gpt": gpt,
    "distilgpt2": partial(pretrained, "distilbert/distilgpt2", 2, 128),
    "resnet18": resnet,
    "vit": vit,
    "mlp": mlp,
    "gpt2": partial(pretrained, "openai-community/gpt2", 8, 1024),
}
LARGE = ("gpt", "distilgpt2", "resnet18", "vit")


def build(name: str, device: torch.device, layers: int = 6) -> Workload:
    torch.manual_seed(0)
    workload = gpt(layers) if name == "gpt" else WORKLOADS[name]()
    workload.model.to(device)
    workload.batches = [tuple(x.to(device) for x in batch) for batch in workload.batches]
    return workload
