"""Compiles steps in bf16 and fp8 for a card that has no instructions for them.

The tests show that such steps give the right values, but Triton's interpreter takes any dtype.
"""

import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import amppass
import gpu.simulator.device  # noqa: F401
from amppass.passes.chunks import logits
from gpu.simulator import kernels, running_card


def compiles(stored_in: torch.dtype, fp8: bool) -> bool:
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1031))
    optimizer = torch.optim.SGD(model.to("cuda", stored_in).parameters())

    @amppass.compile(dtype=torch.bfloat16, fp8=fp8, audit=False)
    def step(x: Tensor, labels: Tensor) -> None:
        F.cross_entropy(model(x).float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    kernels.ptx.clear()
    x = torch.zeros(512, 128, dtype=stored_in, device="cuda")
    with mock.patch.multiple(logits, MIN_BYTES=0, MAX_SLOWDOWN=torch.inf):
        step(x, x[:, 0].long())
        has_chunks = "chunked_loss" in step.graph.code
    target, count = running_card().architecture, len(kernels.compiled_for_card())
    print(f"weights in {stored_in}, {fp8=}, {has_chunks=}: {count} kernels compiled for {target}")
    return bool(count) and has_chunks and ("scaled_mm" in step.graph.code) == fp8


def main() -> None:
    warnings.filterwarnings("ignore", "This GPU has no instructions")
    if not all([compiles(torch.bfloat16, fp8=False), compiles(torch.float32, fp8=True)]):
        sys.exit("Missed: a compiled loss in chunks, with and without fp8")


if __name__ == "__main__":
    main()
