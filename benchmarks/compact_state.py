"""The held-out loss with `compact_state`, beside fp32 over three seeds and other 8-bit optimizers.

Each loss is that of the weights in fp32, or of their masters. `memory.py state` measures the memory
and the time.
"""

import argparse
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import recipes
import torch
import workloads
from gpt import GPT, encode, python_manual, sample_batches
from torch import Tensor, nn

CONTENDERS = ("fp32", "amppass, compact", "amppass, compact, bf16 weights")


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                weight.sub_(state["momentum"].lerp(weight.grad, 0.1).sign(), alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 0.01)


class MuonWithAdamW:
    def __init__(self, model: Any) -> None:
        hidden = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
        rest = [x for x in model.parameters() if all(x is not weight for weight in hidden)]
        self._parts = torch.optim.Muon(hidden, 0.01), torch.optim.AdamW(rest, 2e-3)

    def step(self) -> None:
        for part in self._parts:
            part.step()

    def zero_grad(self) -> None:
        for part in self._parts:
            part.zero_grad()


OPTIMIZERS: dict[str, Any] = {
    "AdamW": partial(torch.optim.AdamW, lr=2e-3),
    "Lion": partial(Lion, lr=3e-4),
    "Muon": MuonWithAdamW,
    "SGD": partial(torch.optim.SGD, lr=0.2, momentum=0.9),
}
Run = tuple[workloads.Workload, tuple[Tensor, ...]]


def small_gpt(optimizer: str, steps: int) -> Run:
    """The seed picks its weights and its batches."""
    tokens, vocabulary = encode(python_manual())
    training, validation = tokens.tensor_split([len(tokens) * 9 // 10])
    model, make = GPT(vocabulary, 32, width=96, heads=4, layers=2), OPTIMIZERS[optimizer]
    make = (lambda _: MuonWithAdamW(model)) if make is MuonWithAdamW else make
    batches: Any = sample_batches(training, steps, 16, 32)
    batches = [batches[index] for index in torch.randperm(steps)]
    [held_out] = sample_batches(validation, 1, 256, 32)
    return workloads.Workload(model, batches, make, clips=True), held_out


def distilgpt2(steps: int) -> Run:
    """It is pretrained and has a rate of 1e-5, so the seed picks only the order of its batches."""
    workload = workloads.pretrained("distilbert/distilgpt2", 2, 64, count=steps + 16)
    held_out = torch.cat([tokens for (tokens,) in workload.batches[steps:]])
    workload.batches = [workload.batches[index] for index in torch.randperm(steps)]
    return workload, (held_out,)


def final_loss(make: Callable[[], Run], contender: str, seed: int, args: Any) -> float:
    torch.manual_seed(seed)
    workload, held_out = make()
    workload.model.to(args.device).bfloat16().float()  # all start from the same weights
    if is_ours := contender.startswith("amppass"):
        step = recipes.make_step(workload, contender, torch.bfloat16, backend=args.backend)
    else:
        recipes.swap_optimizer(workload, contender)
        step = recipes.plain_step(workload)
    for batch in workload.batches:
        step(*(x.to(args.device) for x in batch))
    saved = step.state_dict() if is_ours else {}  # type: ignore[attr-defined]
    for repair in saved.get("repairs", ()):
        print(f"  repaired with seed {seed}: {repair['action']} {', '.join(repair['targets'])}")
    with torch.no_grad():
        model = workload.model.float().eval()
        for name, weight in model.named_parameters() if saved.get("masters") else ():
            weight.copy_(saved["masters"][f"model.{name}"])
        return workload.loss(model, *(x.to(args.device) for x in held_out)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", choices=[*OPTIMIZERS, "distilgpt2"])
    add(
        "--contenders", nargs="+", default=CONTENDERS, help="of recipes.py, or one of its IN_8_BITS"
    )
    add("--steps", type=int, default=300)
    add("--seeds", type=int, default=3)
    add("--backend", default="inductor")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for name in args.runs:
        make: Any = partial(small_gpt, name) if name in OPTIMIZERS else distilgpt2
        for contender in args.contenders:
            seeds = range(args.seeds)
            losses = [final_loss(partial(make, args.steps), contender, x, args) for x in seeds]
            each = "".join(f"{loss:9.4f}" for loss in losses)
            print(
                f"{name:11}{contender:32}{each:27}  mean {statistics.fmean(losses):.4f}", flush=True
            )


if __name__ == "__main__":
    main()
