"""A small conv net and real images for it, shared by the examples and the benchmarks."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

HELD_OUT = 300
Batch = tuple[Tensor, Tensor]


def conv_net() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def digit_batches(count: int, size: int, device: torch.device) -> tuple[list[Batch], Batch]:
    """Training batches of scikit-learn's digits, and those held out. The same on every run."""
    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device).unsqueeze(1)
    labels = torch.tensor(digits.target, device=device)
    picks = torch.randint(HELD_OUT, len(images), (count, size), generator=generator)
    batches = [(images[pick], labels[pick]) for pick in picks.to(device)]
    return batches, (images[:HELD_OUT], labels[:HELD_OUT])
