"""Peaks and speeds of chunked logits, budgets, compact state and fp8, beside their rivals."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from measure import Job, interleaved, peaks, warmed_up
from step_time import DTYPES, speed_ratio

from amppass._torch import cpu_is_native

# By part: the workload and the contenders, of which the first is the one to compare with.
PARTS = {
    "logits": (
        "distilgpt2-8x512",
        ["amppass", "amppass, whole logits", "compile model", "compile step"],
    ),
    "budget": (
        "deep-gpt",
        ["amppass", "amppass, half", "amppass, checkpointed", "compile model, checkpointed"],
    ),
    "auto": ("deep-gpt", ["amppass, checkpointed", "amppass, checkpointed, auto"]),
    "state": (
        "llama-wide",
        [
            *("amppass", "amppass, compact", "amppass, compact, bf16 weights", "eager autocast"),
            *("eager autocast, bitsandbytes", "eager autocast, torchao AdamW"),
        ],
    ),
    "fp8": ("llama-1b", ["amppass", "amppass, fp8", "compile model, torchao"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=PARTS)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16, or float32 where that is emulated")
    add("--workload", help="another one of workloads.py")
    add("--contenders", nargs="+", help="others of recipes.py")
    add("--steps", type=int, default=6, help="timed rounds, in each of which every contender runs")
    add("--jobs", type=int, default=1, help="warm so many contenders up at once")
    add("--cache", type=Path, help="keep compiled code here")
    args = parser.parse_args()
    is_native = args.device != "cpu" or cpu_is_native(torch.bfloat16)
    dtype = DTYPES[args.dtype or ("bfloat16" if is_native else "float32")]
    workload, names = PARTS[args.part]
    job = Job(args.workload or workload, args.device, dtype, layers=6)
    with (
        tempfile.TemporaryDirectory() as folder,
        warmed_up({job: args.contenders or names}, args.cache or Path(folder), args.jobs) as field,
    ):
        timings, found = interleaved(job, field, args.steps), peaks(job, field)
    first = next(iter(timings.values()))
    print(f"{job.workload} in {dtype} on {job.device}")
    print(f"{'':32}{'ms/step':>9}{'speed':>8}{'peak, MB':>10}{'predicted':>11}{'last loss':>11}")
    for name, timing in timings.items():
        measured, predicted = (f"{each / 1e6:.0f}" if each else "" for each in found[name])
        times = f"{statistics.median(timing.milliseconds):9.0f}{speed_ratio(timing, first):8.2f}"
        print(f"{name:32}{times}{measured:>10}{predicted:>11}{timing.loss:11.4f}")


if __name__ == "__main__":
    main()
