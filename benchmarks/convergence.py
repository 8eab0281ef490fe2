"""Validation loss of a GPT and a conv net over three seeds: in fp32, stock AMP and amppass."""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import amppass

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))
from digits import Batch, conv_net, digit_batches  # noqa: E402
from gpt import GPT, encode, python_manual, sample_batches  # noqa: E402

SEEDS, LENGTH, EVALUATIONS = (0, 1, 2), 32, 15
LINE_STYLES = {"fp32": "-", "stock AMP": "--", "amppass": ":"}
Curve = dict[int, float]  # the validation loss after so many steps
Curves = dict[str, list[Curve]]  # by recipe, one for each seed


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    batches: list[Batch]
    held_out: Batch


def workloads(steps: int, device: torch.device) -> list[Workload]:
    tokens, vocabulary = encode(python_manual())
    training, validation = tokens.to(device).tensor_split([len(tokens) * 9 // 10])
    return [
        Workload(
            "GPT on Python's manual",
            partial(GPT, vocabulary, LENGTH, width=64, heads=4, layers=2),
            partial(torch.optim.AdamW, lr=3e-3),
            sample_batches(training, steps, size=16, length=LENGTH),
            sample_batches(validation, 1, size=128, length=LENGTH)[0],
        ),
        Workload(
            "conv net on digits",
            conv_net,
            partial(torch.optim.SGD, lr=0.02, momentum=0.9),
            *digit_batches(steps, size=32, device=device),
        ),
    ]


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def make_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, recipe: str, args: argparse.Namespace
) -> Callable[[Tensor, Tensor], None]:
    dtype, device_type = getattr(torch, args.dtype), args.device.type
    scaler = torch.amp.GradScaler(device_type, enabled=dtype == torch.float16)

    def stock_step(inputs: Tensor, targets: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast(device_type, dtype):
            loss = loss_of(model, inputs, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def plain_step(inputs: Tensor, targets: Tensor) -> None:
        optimizer.zero_grad()
        loss_of(model, inputs, targets).backward()
        optimizer.step()

    if recipe == "amppass":
        return amppass.compile(plain_step, dtype=dtype, backend=args.backend)
    return stock_step if recipe == "stock AMP" else plain_step


def train(workload: Workload, recipe: str, seed: int, args: argparse.Namespace) -> Curve:
    """The seed picks the initial weights and the order of the batches. Validation is in fp32."""
    torch.manual_seed(seed)
    model = workload.model().to(args.device)
    step = make_step(model, workload.optimizer(model.parameters()), recipe, args)
    order, curve = torch.randperm(args.steps).tolist(), {}
    label = f"{workload.name}, {recipe}, seed {seed}"
    for done, index in enumerate(tqdm(order, desc=label, unit="step"), start=1):
        step(*workload.batches[index])
        if (args.steps - done) % max(args.steps // EVALUATIONS, 1) == 0:
            with torch.no_grad():
                curve[done] = loss_of(model.eval(), *workload.held_out).item()
            model.train()
    return curve


def plot(results: dict[str, Curves], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    for axes, (name, curves) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for recipe, seeds in curves.items():
            steps = list(seeds[0])
            losses = [[curve[step] for curve in seeds] for step in steps]
            means, lows, highs = (list(map(f, losses)) for f in (statistics.fmean, min, max))
            (line,) = axes.plot(steps, means, LINE_STYLES[recipe], label=recipe)
            axes.fill_between(steps, lows, highs, color=line.get_color(), alpha=0.15)
        axes.set(title=name, xlabel="step", ylabel="validation loss")
        axes.legend()
    figure.savefig(path, dpi=120)


def report(name: str, curves: Curves) -> bool:
    """Print the final losses. True if amppass's mean is within the spread of the fp32 seeds."""
    finals = {recipe: [curve[max(curve)] for curve in seeds] for recipe, seeds in curves.items()}
    print(f"\n{name:26}{''.join(f'seed {seed}'.rjust(9) for seed in SEEDS)}{'mean':>9}")
    for recipe, losses in finals.items():
        print(f"{recipe:26}{''.join(f'{x:9.4f}' for x in (*losses, statistics.fmean(losses)))}")
    return min(finals["fp32"]) <= statistics.fmean(finals["amppass"]) <= max(finals["fp32"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "convergence.png")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    results = {
        workload.name: {
            recipe: [train(workload, recipe, seed, args) for seed in SEEDS]
            for recipe in LINE_STYLES
        }
        for workload in workloads(args.steps, args.device)
    }
    outside = [name for name, curves in results.items() if not report(name, curves)]
    plot(results, f"{args.dtype} on {args.device}: mean and spread of the seeds", args.plot)
    print(f"\nThe curves are in {args.plot}")
    if outside:
        raise SystemExit(f"amppass is outside the spread of the fp32 seeds: {', '.join(outside)}")


if __name__ == "__main__":
    main()
