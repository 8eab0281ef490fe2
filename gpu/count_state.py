"""Counts the peak of a whole run with `compact_state`, on the simulated GPU.

The peer has fp32 weights, `autocast` and fused AdamW. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import sys

import torch

from gpu import calls
from gpu.count import MB, recipes, workload_on_gpu
from gpu.simulator import kernels, running_card

PEER = "eager autocast"
# The most that each may take of the peer's peak.
TARGETS = {"amppass, compact, bf16 weights": 0.5, "amppass, compact": 0.7, "amppass": 1.0}


def peaks_of(contender: str, clears_first: bool) -> list[int]:
    gc.collect()
    held, workload = torch.cuda.memory_allocated(), workload_on_gpu("llama-wide", quick=False)
    workload.clears_first = clears_first
    step = recipes.make_step(workload, contender, torch.bfloat16)
    return [calls.peak_of_call(step, workload.batches[0], n)[0] - held for n in calls.NUMBERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", default=list(TARGETS))
    parser.add_argument("--clears-first", action="store_true", help="begin with zero_grad()")
    parser.add_argument("--quick", action="store_true", help="compile no kernel for the card")
    args, missed = parser.parse_args(), []
    kernels.compiles = not args.quick
    peer = max(peaks_of(PEER, args.clears_first))
    print(f"{PEER}: {peer // MB} MB")
    for contender in args.contenders:
        peaks = peaks_of(contender, args.clears_first)
        by_call = ", ".join(f"{n}: {x // MB}" for n, x in zip(calls.NUMBERS, peaks, strict=True))
        print(f"{contender}: {max(peaks) / peer:.2f} of that. MB by call: {by_call}", flush=True)
        missed += [contender] * (max(peaks) > TARGETS.get(contender, 1.0) * peer)
    print(f"{len(kernels.compiled_for_card())} kernels compiled for {running_card().architecture}")
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
