"""Train a small GPT in fp16 on Python's own manual, and show what amppass made of the step."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from gpt import GPT, encode, python_manual, sample_batches
from torch import Tensor, nn
from training import DEVICE, compare, parse_steps, train

import amppass

LENGTH = 64
INSERTED = ("cast", "scale", "unscale", "finite_check", "commit", "update_scale")


def make_step(vocabulary: int) -> Callable[[Tensor, Tensor], Tensor]:
    """An ordinary fp32 step. Nothing in it knows of mixed precision."""
    torch.manual_seed(0)
    model = GPT(vocabulary, LENGTH, width=96, heads=4, layers=2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def train_step(tokens: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return train_step


def show_nodes(graph: torch.fx.GraphModule) -> None:
    print(f"\nThe graph has {len(graph.graph.nodes)} nodes. The first of each inserted kind:")
    for kind in INSERTED:
        lines = [line for line in graph.code.splitlines() if f"amppass.{kind}." in line]
        print(f"{len(lines):5} x {lines[0].partition(';')[0].strip()}")


def show_kernels(run_once: Callable[[], object]) -> None:
    """Inductor names each kernel after the nodes in it, so a profile shows what was fused."""
    with torch.profiler.profile() as profile:
        run_once()
    seen = dict.fromkeys(event.name for event in profile.events())
    names = [name for name in seen if "_fused_" in name or name.startswith("multi_tensor_")]
    print(f"\nThey were fused into these {len(names)} kernels, between the matmuls:")
    for name in names:
        print(f"  {name.removeprefix('graph_0_')}")


def main() -> None:
    steps = parse_steps(__doc__, default=300)
    tokens, vocabulary = encode(python_manual())
    batches = sample_batches(tokens.to(DEVICE), steps, size=16, length=LENGTH)

    shows_kernels = {"cpp.enable_kernel_profile": True}  # only for show_kernels
    step = amppass.compile(make_step(vocabulary), dtype=torch.float16, options=shows_kernels)
    mixed = train("amppass fp16", step, batches)
    plain = train("plain fp32", make_step(vocabulary), batches)

    show_nodes(step.graph)
    show_kernels(lambda: step(*batches[0]))
    print(f"\nloss scale: {step.get_scale():g}, traces: {step.trace_count}")
    compare(mixed, plain)


if __name__ == "__main__":
    main()
