"""A kernel that asserts on the device. As on a GPU, every later launch and wait then fails too."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

_CUDA_ERROR_ASSERT = 710
# The CPU kernels of these ops raise where their CUDA kernels assert.
_ASSERTING = re.compile(
    r"_?(unsafe_)?index|_?embedding|gather|scatter|take|put_?$|masked_scatter|max_unpool"
    r"|nll_loss|binary_cross_entropy(_backward)?$|multi(label)?_margin|multinomial|bernoulli"
    r"|_(functional_)?assert_async"
)
_error = ctypes.c_int.in_dll(ctypes.CDLL(None), "simulated_error")
# What has failed, if anything.
cause: str | None = None


def fail(what: str) -> None:
    """The launch itself has succeeded, so nothing is raised."""
    global cause
    if cause is None:
        _error.value, cause = _CUDA_ERROR_ASSERT, what
        print(f"The simulated GPU has failed in {what}", file=sys.stderr)


def raise_if_failed() -> None:
    if cause is not None:
        raise torch.AcceleratorError(f"CUDA error: device-side assert triggered, in {cause}")


def reset() -> str | None:
    """Only a new process has this effect on a GPU. Returns what had failed."""
    global cause
    _error.value, cause, before = 0, None, cause
    return before


@contextlib.contextmanager
def as_device_asserts(op: Any) -> Iterator[None]:
    """Around the CPU kernel that computes an op, whose arguments torch has checked already."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) or not _ASSERTING.match(op._opname):
            raise
        fail(f"aten.{op._opname}: {error}")
