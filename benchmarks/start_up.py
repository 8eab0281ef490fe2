"""How long a deep model takes until its step is steady, beside `torch.compile` on each layer.

Each run has a process of its own, and goes through six batches of three lengths in bfloat16. The
seconds are those of the CPU, compilers included, so other work on the machine has little say.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import recipes
import torch
import workloads
from measure import Contender, Job, in_new_process


class Start(NamedTuple):
    seconds: float
    megabytes: float
    # By stage, on the clock.
    stages: dict[str, float]


def start(job: Job, name: str) -> Start:
    contender, before = Contender(job, name), sum(os.times()[:4])
    contender.run(len(contender.workload.batches))
    seconds = sum(os.times()[:4]) - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    explain = getattr(contender.step, "explain", None)
    stages = explain().start_up_seconds if explain else {}
    return Start(seconds, peak / (1e6 if sys.platform == "darwin" else 1e3), stages)


def cold_and_warm(name: str, layers: int, device: str) -> tuple[Start, Start]:
    job = Job(workloads.NARROW_QWEN, device, torch.bfloat16, layers)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process(Path(cache), start, job, name) for _ in range(2))
    for label, each in (("empty cache", cold), ("second run", warm)):
        stages = "".join(f", {stage} {seconds:.0f} s" for stage, seconds in each.stages.items())
        figures = f"{each.seconds:.0f} s, {each.megabytes:.0f} MB{stages}"
        print(f"{name}, {layers} layers, {label}: {figures}", flush=True)
    return cold, warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, nargs=3, default=(3, 24, 80), help="three depths")
    args = parser.parse_args()
    few, usual, many = args.layers
    peer = cold_and_warm(recipes.EACH_LAYER, usual, args.device)
    shallow, ours, deep = (cold_and_warm("amppass", each, args.device) for each in args.layers)
    ratios = {
        f"{usual} layers over the peer, empty cache": ours[0].seconds / peer[0].seconds,
        f"{usual} layers over the peer, second run": ours[1].seconds / peer[1].seconds,
        f"{usual} layers over {few}, empty cache": ours[0].seconds / shallow[0].seconds,
        f"{many} layers over {usual}, empty cache": deep[0].seconds / ours[0].seconds,
        f"{many} layers over {usual}, second run": deep[1].seconds / ours[1].seconds,
        f"{many} layers over {usual}, memory": deep[0].megabytes / ours[0].megabytes,
    }
    for label, ratio in ratios.items():
        print(f"{label}: {ratio:.2f}")


if __name__ == "__main__":
    main()
