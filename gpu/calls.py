"""The first calls of a run, which hold its peak of memory.

Call 1 is audited and creates the optimizer's state, call 2 compiles, and call 3 is steady. Call 10
is audited again, now beside that state, and call 11 shows what the audit has left behind.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from amppass.audit import state_errors
from amppass.runtime import skips
from amppass.runtime.step import Step
from gpu import simulator

NUMBERS, TELLING, AUDITED = range(1, 12), (1, 2, 3, 10, 11), (1, 10)


def peak_of_call(step: Any, batch: Sequence[Any], number: int) -> tuple[int, Any]:
    """The most bytes that are allocated during the call, and its result."""
    if simulator.is_running():  # what the graph reports is unwritten memory there
        skips.GPU_LAG, state_errors.HARMFUL = len(NUMBERS), math.inf
    torch.cuda.reset_peak_memory_stats()
    result = step(*batch)
    if number in AUDITED and isinstance(step, Step):
        audit = step._runner.auditor.last
        if not (audit and audit.layers and audit.call == number):
            complaint = f"The audit of call {number} has not run to its end: {audit}"
            if simulator.is_running():  # the peak would be too low
                raise SystemExit(complaint)
            print(complaint)
    return torch.cuda.max_memory_allocated(), result
