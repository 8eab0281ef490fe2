"""What skipping rows saves on the padded workloads, and what looking for them costs."""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import workloads
from measure import EACH_BATCH_TWICE, Contender, Job, added_bytes, in_new_process
from step_time import DTYPES
from torch import Tensor, nn

from amppass._torch import cpu_is_native

PEER = "compile model"
MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_")


def needed_flops(job: Job) -> tuple[int, float]:
    """Of the linear layers in plain PyTorch, on the rows that get a gradient. And the padding."""
    workload, flops = workloads.build(job.workload, torch.device(job.device)), []

    def count(layer: Any, given: tuple[Tensor], result: Tensor) -> None:
        matmuls = 1 + given[0].requires_grad + layer.weight.requires_grad
        each_row = 2 * matmuls * layer.weight.numel()
        result.requires_grad_().register_hook(lambda g: flops.append(each_row * g.any(-1).sum()))

    for layer in workload.model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(count)
    for batch in workload.batches:
        workload.loss(workload.model, *batch).backward()
    masks = torch.cat([mask.flatten() for _, mask, _ in workload.batches])
    return int(sum(flops)), 1 - masks.float().mean().item()


def flops_and_bytes(job: Job, name: str) -> tuple[int, int]:
    """The FLOPs of its matmuls in all batches, and the most that any call adds to the tensors."""
    contender = Contender(job, name)
    contender.run(EACH_BATCH_TWICE)
    with torch.profiler.profile(record_shapes=True) as profile:
        contender.run(workloads.BATCHES)
    flops = 0
    for event in profile.events():
        is_inner = event.cpu_parent and event.cpu_parent.name in MATMULS
        if event.name in MATMULS and not is_inner:
            left, right = event.input_shapes[event.name != "aten::mm" :][:2]
            flops += 2 * math.prod(left) * right[1]
    return flops, added_bytes(lambda: contender.run(workloads.BATCHES), job.device)


def share_of_counting(job: Job) -> float:
    """Of a call with nothing to skip, the share of the time in which amppass counts its rows."""
    contender, shares = Contender(job, "amppass"), []
    contender.run(EACH_BATCH_TWICE)
    planner = contender.step._runner.last.launcher.row_planner  # type: ignore[attr-defined]
    plan, spent = planner.plan, []

    def timed(*args: Any) -> Any:
        start, found = time.perf_counter(), plan(*args)
        spent.append(time.perf_counter() - start)
        return found

    planner.plan = timed
    for _ in range(workloads.BATCHES):
        seconds, _ = contender.run(1)
        shares.append(spent.pop() / seconds)
    return statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16, or float32 where that is emulated")
    add("--workloads", nargs="+", default=[*workloads.PADDED, "llama"])
    add("--cache", type=Path, help="keep compiled code here")
    args = parser.parse_args()
    is_native = args.device != "cpu" or cpu_is_native(torch.bfloat16)
    dtype = DTYPES[args.dtype or ("bfloat16" if is_native else "float32")]
    with tempfile.TemporaryDirectory() as folder:
        cache = args.cache or Path(folder)
        for name in args.workloads:
            job = Job(name, args.device, dtype, layers=6)
            if not workloads.is_padded(name):
                share = in_new_process(cache, share_of_counting, job)
                print(f"{name}: counting rows takes {share:.2%} of a call that counts them")
                continue
            needed, padding = in_new_process(cache, needed_flops, job)
            print(f"{name} in {dtype}: {padding:.0%} of its tokens are padding")
            for each in ("amppass", PEER):
                flops, added = in_new_process(cache, flops_and_bytes, job, each)
                print(
                    f"  {each:15}{flops / needed:.3f} times the FLOPs that the live rows need, "
                    f"and a call adds at most {added / 1e6:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
