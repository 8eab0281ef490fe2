"""Compiles one layer of the large Llama with `fp8=True` for sm_90, and shows how it is fused."""

import sys

import torch

from gpu.count import STEADY_CALL, recipes, workload_on_gpu
from gpu.simulator import kernels, stream

# The ops of a Llama that make the operand of a matmul.
PRODUCERS = ("rsqrt", "silu", "sigmoid", "neg")


def main() -> None:
    workload = workload_on_gpu("llama-1b", quick=True)
    # No value is computed here, so an audit would take every matmul out of fp8.
    step = recipes.make_step(workload, "amppass, fp8", torch.bfloat16, audit=False)
    for _ in range(STEADY_CALL):
        stream.log.clear()
        step(*workload.batches[0])
    names = [launch.name for launch in stream.log]
    converting = [name for name in names if "fp8" in name]
    fused = [name for name in converting if any(op in name for op in PRODUCERS)]
    compiled = sum("e4m3" in text for text in kernels.compiled_for_card())
    print(*dict.fromkeys(fused), sep="\n")
    print(f"{names.count('aten._scaled_mm')} of the layer's 21 matmuls are calls of _scaled_mm")
    print(f"{len(converting)} launches scale or convert, and {len(fused)} make their operand too")
    print(f"{compiled} kernels that convert to e4m3 are compiled for sm_90")
    by_aten = [name for name in names if name in ("aten._to_copy", "aten.amax", "aten.div")]
    if names.count("aten._scaled_mm") != 21 or by_aten or not (fused and compiled):
        sys.exit("Missed: every matmul of the layer in fp8, with fused conversions")


if __name__ == "__main__":
    main()
