"""Counts what one steady step does on the simulated GPU. It prints JSON for `simulate`."""

import gc
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpu.simulator.device  # noqa: F401
from gpu.simulator import kernels, stream

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import recipes
import workloads

MODELS = {
    "gpt2": partial(workloads.gpt2, dropout=0.1),
    "llama": partial(workloads.llama, size=8, length=1024),
    "bert": partial(workloads.bert, size=32, length=128, dropout=0.1),
    "resnet50": workloads.large_resnet,
}


def last_gradient(log: list[stream.Launch]) -> int:
    """The place in amppass's log of the last launch that writes a gradient that is checked."""
    checks = [
        i
        for i, launch in enumerate(log)
        if "multi_tensor" in launch.name and "finite_check" in launch.name
    ]
    return max(
        index
        for check in checks
        for index in range(check)
        if "multi_tensor" not in log[index].name and _overlap(log[index].writes, log[check].reads)
    )


def _overlap(some: list[tuple[int, int]], others: list[tuple[int, int]]) -> bool:
    return any(a < b + length and b < a + size for a, size in some for b, length in others)


def count(model: str, dtype: torch.dtype, recipe: str) -> dict[str, Any]:
    workload = MODELS[model]()
    workload.model.cuda()
    workload.batches = [tuple(x.cuda() for x in workload.batches[0])]
    step, log, backward_ends = recipes.make_step(workload, recipe, dtype), stream.log, []
    if recipe != "amppass":
        for weight in workload.model.parameters():
            weight.register_post_accumulate_grad_hook(lambda _: backward_ends.append(len(log)))
    for _ in range(2):  # the optimizer's state is created, and the step compiled
        step(*workload.batches[0])
    gc.collect()
    log.clear()
    torch.cuda.reset_peak_memory_stats()
    launches, waits = stream.launches.value, stream.waits.value
    step(*workload.batches[0])
    tail = log[backward_ends[-1] if backward_ends else last_gradient(log) + 1 :]
    return {
        "parameters": len(list(workload.model.parameters())),
        "launches": stream.launches.value - launches,
        "tail": sum(launch.count for launch in tail),
        "bytes": sum(launch.bytes_moved for launch in log if not launch.heavy_dtype),
        "peak": torch.cuda.max_memory_allocated(),
        "in_fp32": sum(launch.heavy_dtype == torch.float32 for launch in log),
        "waits": stream.waits.value - waits,
        "compiled": sum(".target sm_90" in text for text in kernels.ptx),
        "log": [(launch.name, launch.count, launch.bytes_moved) for launch in log],
    }


if __name__ == "__main__":
    model, dtype, recipe, results = sys.argv[1:]
    Path(results).write_text(json.dumps(count(model, getattr(torch, dtype), recipe)))
