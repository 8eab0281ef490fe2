"""Trains a Llama of about 1B parameters, and prints the time and the peak of the telling calls."""

import gc
import math
import sys
import time

import torch

from gpu import calls, simulator, smoke
from gpu.parts import ROOT
from gpu.smoke import turns

sys.path.insert(0, str(ROOT / "benchmarks"))
import kernel_times
import recipes
import workloads

LAYERS, LAST_TO_COMPILE, KERNELS_SHOWN = 16, 2, 30


def layers_that_fit() -> int:
    """Both recipes are on the card at once. Together they need up to 5 GB a layer."""
    gigabytes = torch.cuda.get_device_properties().total_memory / 1e9
    return max(1, min(LAYERS, int(gigabytes - 4) // 5))


def train(recipe: str, quick: bool) -> None:
    layers = 1 if quick else layers_that_fit()
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    with torch.device("cuda"):
        workload = workloads.large_llama(layers)
    batches = [tokens[: 2 if layers > 2 else 1].clone() for [tokens] in workload.batches]
    size = sum(weight.numel() for weight in workload.model.parameters()) / 1e9
    print(f"{recipe}: {layers} layers, {size:.2f}B parameters, {list(batches[0].shape)}, {dtype}")
    step = recipes.make_step(workload, recipe, dtype)
    for number in calls.NUMBERS:
        if number == LAST_TO_COMPILE + 1:
            gc.collect()  # what the compile has left would be charged to this call
            if not turns.wait_until_alone():
                print("Other items are still running, and may slow the next calls down.")
        torch.cuda.synchronize()
        start = time.perf_counter()
        peak, result = calls.peak_of_call(step, [batches[number % len(batches)]], number)
        torch.cuda.synchronize()
        seconds, loss = time.perf_counter() - start, result.item()
        if number in calls.TELLING:
            print(smoke.line_for(number, seconds, peak, loss))
        if not math.isfinite(loss):
            sys.exit(f"The loss of call {number} is {loss}")
    if not simulator.is_running():
        print(kernel_times.table(kernel_times.of_step(lambda: step(batches[0])), KERNELS_SHOWN))
