"""The error of one fp8 matmul beside torchao's, and a small GPT trained in fp8 beside fp32."""

import argparse
import copy
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from workloads import GPT, cross_entropy, encode, python_manual, sample_batches

import amppass

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE, LENGTH = 1024, 64
DATA: dict[str, Callable[[], Tensor]] = {
    "normal": lambda: torch.randn(SIZE, SIZE),
    "rows of many sizes": lambda: torch.randn(SIZE, SIZE) * (2 * torch.randn(SIZE, 1)).exp(),
    "heavy tails": lambda: torch.randn(SIZE, SIZE) ** 5,
}


def matmul_errors() -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name("rowwise")
    object.__setattr__(config, "emulate", DEVICE.type == "cpu")
    print("relative errors of the result, the input's gradient and the weight's")
    for name, draw in DATA.items():
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(SIZE, SIZE, bias=False)).to(DEVICE)
        x, seed = (draw().bfloat16().float().to(DEVICE) for _ in range(2))
        theirs = convert_to_float8_training(copy.deepcopy(layer), config=config)

        def results(layer: nn.Module, x: Tensor, seed: Tensor) -> list[Tensor]:
            y = layer(x)
            # Another matmul must follow, or this would be the output layer.
            last = y @ torch.eye(SIZE, device=DEVICE, dtype=y.dtype)
            return [y, *torch.autograd.grad(last, (x, layer[0].weight), seed.to(last.dtype))]  # type: ignore[index]

        ours = amppass.compile(
            results, dtype=torch.bfloat16, fp8=True, backend="eager", audit=False
        )
        exact, found = results(layer, x.requires_grad_(), seed), {"amppass": ours(layer, x, seed)}
        with torch.autocast(DEVICE.type, torch.bfloat16):
            found["torchao"] = results(theirs, x, seed)
        for who, values in found.items():
            errors = ((a - b).norm() / b.norm() for a, b in zip(values, exact, strict=True))
            print(f"{name:20}{who:9}", *(f"{each:.5f}" for each in errors))


def final_loss(seed: int, steps: int, width: int, fp8: bool) -> float:
    tokens, vocabulary = encode(python_manual())
    training, held_out = tokens.to(DEVICE).tensor_split([len(tokens) * 9 // 10])
    torch.manual_seed(seed)
    model = GPT(vocabulary, LENGTH, width, heads=4, layers=2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def train_step(x: Tensor, y: Tensor) -> None:
        cross_entropy(model, x, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    step = amppass.compile(train_step, dtype=torch.bfloat16, fp8=True) if fp8 else train_step
    for batch in sample_batches(training, steps, 16, LENGTH):
        step(*batch)
    if fp8:
        print(*str(step.explain()).splitlines()[1:3], step.state_dict()["repairs"])  # type: ignore[attr-defined]
    with torch.no_grad():
        return cross_entropy(model, *sample_batches(held_out, 1, 512, LENGTH)[0]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("matmul", "training"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    if args.part == "matmul":
        return matmul_errors()
    width, means = 128 if DEVICE.type == "cpu" else 512, []
    for fp8 in (False, True):
        losses = [final_loss(seed, args.steps, width, fp8) for seed in range(args.seeds)]
        print("fp8" if fp8 else "fp32", *(f"{each:.4f}" for each in losses), flush=True)
        means.append(statistics.mean(losses))
    print(f"the held-out loss in fp8 is {means[1] / means[0] - 1:+.2%} from fp32's")


if __name__ == "__main__":
    main()
