"""What the examples share: the device, the loop, and the comparison with plain fp32."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parse_steps(description: str | None, default: int) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=default, help="default: %(default)s")
    return parser.parse_args().steps


def train(label: str, step: Callable[..., Any], batches: Sequence[Sequence[Any]]) -> float:
    """Run the step on each batch. Returns the mean loss of the last tenth of them."""
    losses = []
    with tqdm(batches, desc=label, unit="step") as progress:
        for index, batch in enumerate(progress):
            losses.append(step(*batch).detach())
            if index % 10 == 0:  # reading a loss makes the host wait
                progress.set_postfix(loss=f"{losses[-1].item():.3f}", refresh=False)
    return statistics.fmean(loss.item() for loss in losses[-max(1, len(losses) // 10) :])


def compare(mixed: float, plain: float) -> None:
    print(f"\nfinal loss: amppass {mixed:.4f}, plain fp32 {plain:.4f}")
    if not abs(mixed - plain) <= max(0.02 * plain, 0.02):
        raise SystemExit("the two differ by more than 2%, and by more than 0.02")
