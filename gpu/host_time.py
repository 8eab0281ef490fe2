"""Times the host's part of a steady call, for a model with 300 parameter tensors.

The tensors are tiny, so the device never holds the host up. The rival is the stock recipe of
`gpu.count`, and the two take turns. The exit status is 1 unless amppass is the quicker.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpu import simulator

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import recipes
import workloads

WIDTH, WARM_UP, ROUNDS, CALLS = 64, 5, 20, 4
CONTENDERS = ("amppass", "compile model")


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def warm_step(contender: str, blocks: int, dtype: torch.dtype) -> Callable[[], Any]:
    model = nn.Sequential(*(Block() for _ in range(blocks))).cuda()
    batch = torch.randn(32, WIDTH).cuda(), torch.randint(WIDTH, (32,)).cuda()
    workload = workloads.Workload(model, [batch], torch.optim.AdamW, clips=True)
    step = partial(recipes.make_step(workload, contender, dtype, audit=False), *batch)
    for _ in range(WARM_UP):
        step()
    return step


def milliseconds(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        step()
    return 1000 * (time.perf_counter() - start) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=("bfloat16", "float16"))
    parser.add_argument("--blocks", type=int, default=75, help="each has four parameter tensors")
    args = parser.parse_args()
    if simulator.is_running():
        from gpu.simulator import bare

        bare.install()
    steps = [warm_step(each, args.blocks, getattr(torch, args.dtype)) for each in CONTENDERS]
    rounds = [list(map(milliseconds, steps)) for _ in range(ROUNDS)]
    for contender, times in zip(CONTENDERS, zip(*rounds, strict=True), strict=True):
        print(f"{contender}: {statistics.median(times):.2f} ms a call")
    ratio = statistics.median(ours / stock for ours, stock in rounds)
    print(f"amppass takes {ratio:.2f} of the stock recipe's time on the host")
    if ratio >= 1:
        sys.exit("Missed: less time on the host than the stock recipe")


if __name__ == "__main__":
    main()
