"""Counts what one steady step does on the simulated GPU, and the peak of the whole run.

It does so for amppass and for the stock recipe, which is `torch.compile` on the model, `autocast`,
a fused optimizer and, in fp16, `GradScaler`. docs/gpu.md says how each figure is counted. The exit
status is 1 if amppass misses a target.
"""

import argparse
import dataclasses
import gc
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpu.simulator.device  # noqa: F401
from amppass.passes.analysis.timeline import peak_of
from gpu import calls
from gpu.simulator import kernels, running_card, stream

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import recipes
import workloads

MB = 10**6
STEADY_CALL = 3
# How far the peak of a whole run may lie above the stock recipe's.
PEAK_MARGIN = 0.03


def flex_llama() -> workloads.Workload:
    workload = workloads.llama(size=2, length=4096, layers=2)
    workload.model.set_attn_implementation("flex_attention")
    return workload


MODELS = {
    "gpt2": partial(workloads.gpt2, dropout=0.1),
    "llama": partial(workloads.llama, size=8, length=1024),
    "bert": partial(workloads.bert, size=32, length=128, dropout=0.1),
    "resnet50": workloads.large_resnet,
    "distilgpt2": partial(workloads.gpt2, layers=6, length=512),
    "deep-gpt": workloads.deep_gpt,
    "llama-flex": flex_llama,
    "llama-1b": workloads.large_llama,
    "llama-1b-lora": workloads.WORKLOADS["llama-1b-lora"],
    "llama-wide": workloads.wide_llama,
}


# Of a transformer, or of each stage of the ResNet.
QUICK_LAYERS = {"gpt2": 2, "llama": 2, "bert": 2, "resnet50": 1, "llama-1b": 1}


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


@dataclasses.dataclass
class Counts:
    parameters: int
    has_16_bit_weights: bool
    launches: int
    after_last_gradient: int
    megabytes_moved: int
    peak_megabytes: int
    predicted_megabytes: int
    call_1_peak_megabytes: int
    call_2_peak_megabytes: int
    call_10_peak_megabytes: int
    whole_run_peak_megabytes: int
    heavy_ops_in_fp32: int
    waits: int


def workload_on_gpu(model: str, quick: bool) -> workloads.Workload:
    workload = MODELS[model](
        **{"layers": QUICK_LAYERS[model]} if quick and model in QUICK_LAYERS else {}
    )
    workload.model.cuda()
    workload.batches = [tuple(x.cuda() for x in workload.batches[0])]
    return workload


def count(model: str, dtype: torch.dtype, recipe: str, quick: bool) -> Counts:
    gc.collect()
    held = torch.cuda.memory_allocated()
    workload = workload_on_gpu(model, quick)
    step = recipes.make_step(workload, recipe, dtype)
    log, backward_ends = stream.log, []
    if not recipe.startswith("amppass"):
        for weight in (each for each in workload.model.parameters() if each.requires_grad):
            weight.register_post_accumulate_grad_hook(lambda _: backward_ends.append(len(log)))
    peaks = {}
    for number in calls.NUMBERS:
        log.clear()
        backward_ends.clear()
        launches, waits = stream.launches.value, stream.waits.value
        peaks[number] = (calls.peak_of_call(step, workload.batches[0], number)[0] - held) // MB
        if number == STEADY_CALL:
            steady, tail = log.copy(), log[(backward_ends or [last_gradient(log) + 1])[-1] :]
            launched, waited = stream.launches.value - launches, stream.waits.value - waits
    log[:] = steady  # for the caller to look at
    return Counts(
        parameters=len(list(workload.model.parameters())),
        has_16_bit_weights=any(each.itemsize == 2 for each in workload.model.parameters()),
        launches=launched,
        after_last_gradient=sum(launch.count for launch in tail),
        megabytes_moved=sum(launch.bytes_moved for launch in log if not launch.heavy_dtype) // MB,
        peak_megabytes=peaks[STEADY_CALL],
        predicted_megabytes=predicted(step) // MB if recipe.startswith("amppass") else 0,
        call_1_peak_megabytes=peaks[1],
        call_2_peak_megabytes=peaks[2],
        call_10_peak_megabytes=peaks[10],
        whole_run_peak_megabytes=max(peaks.values()),
        heavy_ops_in_fp32=sum(launch.heavy_dtype == torch.float32 for launch in log),
        waits=waited,
    )


def predicted(step: Any) -> int:
    """`explain()` would read values, and there are none here."""
    return peak_of(step._runner.last.launcher.versions.timeline())


def misses(ours: Counts, stock: Counts) -> list[str]:
    """The stock recipe keeps the residual stream of a 16-bit model in 16 bits, and ours in fp32."""
    allowed = 12 + ours.parameters // 16
    most = (1 + PEAK_MARGIN) * stock.whole_run_peak_megabytes
    is_lighter = ours.megabytes_moved < stock.megabytes_moved
    targets = {
        "no peak above the stock recipe's": ours.whole_run_peak_megabytes <= most,
        f"at most {allowed} launches after the last gradient": ours.after_last_gradient <= allowed,
        "fewer launches than the stock recipe": ours.launches < stock.launches,
        "fewer bytes than the stock recipe": is_lighter or ours.has_16_bit_weights,
        "no matmul, convolution or attention in fp32": not ours.heavy_ops_in_fp32,
        "no wait for the device": not ours.waits,
    }
    return [target for target, holds in targets.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("dtype", choices=("bfloat16", "float16"))
    parser.add_argument("--quick", action="store_true", help="as for ./run gpu")
    parser.add_argument("--launches", action="store_true", help="list every launch")
    args, counts = parser.parse_args(), []
    for recipe in ("amppass", "compile model"):
        kernels.compiles = recipe == "amppass" and not args.quick
        counts.append(count(args.model, getattr(torch, args.dtype), recipe, args.quick))
        for launch in stream.log if args.launches else ():
            print(f"{recipe}: {launch.count} x {launch.name}, {launch.bytes_moved / MB:.1f} MB")
    print(f"{f'{args.model} in {args.dtype}':26}{'amppass':>10}{'stock':>10}")
    for field in dataclasses.fields(Counts):
        figures = "".join(f"{getattr(each, field.name):10}" for each in counts)
        print(f"{field.name.replace('_', ' '):26}{figures}")
    ratio = counts[0].whole_run_peak_megabytes / counts[1].whole_run_peak_megabytes
    print(f"the whole run peaks at {ratio:.0%} of the stock recipe")
    print(f"{len(kernels.compiled_for_card())} kernels compiled for {running_card().architecture}")
    if missed := misses(counts[0], counts[1]):
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
