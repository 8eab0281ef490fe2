"""Milliseconds per training step of a GPT: amppass beside the two stock recipes."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import amppass

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, encode, python_manual, sample_batches

Step = Callable[[Tensor, Tensor], Tensor]
BATCH, LENGTH, WARMUP = 4, 128, 4


def make_step(model: nn.Module, recipe: str, device: torch.device, dtype: torch.dtype) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    stock = recipe != "amppass"
    scaler = torch.amp.GradScaler(device.type, enabled=stock and dtype == torch.float16)

    def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of) if recipe == "torch.compile + autocast" else loss_of

    def stock_step(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else torch.enable_grad():
            loss = forward(tokens, targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    def plain_step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss = loss_of(tokens, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return stock_step if stock else amppass.compile(plain_step, dtype=dtype)


def timed(step: Step, batch: tuple[Tensor, Tensor]) -> tuple[float, float]:
    """The seconds that one step takes, and its loss."""
    start = time.perf_counter()
    loss = step(*batch).item()  # waits for the device
    return time.perf_counter() - start, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16, or float32 on a CPU without native bfloat16",
    )
    parser.add_argument("--steps", type=int, default=40, help="timed steps of each recipe")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument(
        "--emulation", action="store_true", help="instead, time amppass in bfloat16 and in float32"
    )
    args = parser.parse_args()
    device = torch.device(args.device)
    native = device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtype = getattr(torch, args.dtype or ("bfloat16" if native else "float32"))

    tokens, vocabulary = encode(python_manual())
    batches = sample_batches(tokens.to(device), WARMUP + args.steps, BATCH, LENGTH)
    steps, startup = {}, {}
    contenders = {
        name: (name, dtype) for name in ("eager autocast", "torch.compile + autocast", "amppass")
    }
    if args.emulation:
        dtype = torch.bfloat16
        contenders = {
            "amppass in float32": ("amppass", torch.float32),
            "amppass": ("amppass", dtype),
        }
    for name, (recipe, precision) in contenders.items():
        torch.manual_seed(0)
        model = GPT(vocabulary, LENGTH, width=384, heads=6, layers=args.layers).to(device)
        steps[name] = make_step(model, recipe, device, precision)
        startup[name] = sum(timed(steps[name], batch)[0] for batch in batches[:WARMUP])

    # Interleaved, so that noise hits all recipes alike.
    rounds = [
        {name: timed(step, batch) for name, step in steps.items()} for batch in batches[WARMUP:]
    ]
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    print(f"GPT of {millions:.1f}M parameters, batch {BATCH} x {LENGTH}, {dtype} on {device}")
    print(f"{'':26}{'ms/step':>9}{'quartiles':>16}{'start-up s':>12}{'last loss':>11}")
    medians = {}
    for name in steps:
        low, medians[name], high = statistics.quantiles(1000 * each[name][0] for each in rounds)
        spread, loss = f"{low:.1f} - {high:.1f}", rounds[-1][name][1]
        print(f"{name:26}{medians[name]:9.1f}{spread:>16}{startup[name]:12.0f}{loss:11.4f}")
    ours = medians.pop("amppass")
    print(f"amppass runs at {min(medians.values()) / ours:.2f}x the speed of the fastest other one")


if __name__ == "__main__":
    main()
