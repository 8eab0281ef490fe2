"""Reads from the measurements where an error is made."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import fx

from amppass import ir
from amppass.audit.experiment import Measurement, Sketches
from amppass.ir import Program
from amppass.ir.operands import ops
from amppass.passes.analysis.gradient_flow import gradient_flow, value_inputs

# A value is suspect if its error is so many times that of the matmuls behind it, and this large.
SUSPECT_GAIN, SUSPECT_ERROR = 8.0, 0.02
# Values of this size keep six bits in fp16.
UNDERFLOW = 2.0**-18
# These jump at a threshold. The few elements that rounding moves across it make a large error by
# norm, yet each is the true derivative at a point close by, and training does not mind.
_JUMPS = ops(
    "threshold_backward leaky_relu_backward hardtanh_backward elu_backward hardswish_backward "
    "hardsigmoid_backward hardshrink_backward softshrink_backward rrelu_with_noise_backward "
    "_prelu_kernel_backward grid_sampler_2d_backward grid_sampler_3d_backward _cdist_backward "
    "sgn sign round floor ceil trunc heaviside"
)


def amplifiers(program: Program, found: Measurement, dtype: torch.dtype) -> dict[fx.Node, float]:
    """The values that are far less accurate than what they are made from, each with that factor.

    A cancellation may take several ops, so a value is set against the nearest matmuls behind it.
    """
    rounding = torch.finfo(dtype).eps / 4
    errors: dict[fx.Node, float] = {}
    baselines: dict[fx.Node, float] = {}
    flipped, gains = set[fx.Node](), {}
    for node in program.nodes:
        op, name, inputs = ir.op_behind(node), ir.notes(node).value_id, value_inputs(node)
        handed_on = max((errors[each] for each in inputs), default=0.0)
        baseline = max((baselines[each] for each in inputs), default=rounding)
        is_measured = name in found.mixed and name in found.exact
        error = errors[node] = found.error_of([name]) if is_measured else handed_on
        is_draw = ir.is_random(op) and not ir.is_heavy(op)
        jumps = is_draw or ir.packet(op) in _JUMPS or not flipped.isdisjoint(value_inputs(op))
        baseline = max(baseline, handed_on) if ir.is_heavy(op) else baseline
        if not _is_inexact(node):
            flipped.update([node] if error and ir.dtype_of(node) else [])
            errors[node] = handed_on
        elif error >= max(SUSPECT_ERROR, SUSPECT_GAIN * baseline) and not jumps:
            if is_measured and baseline < math.inf:
                gains[node] = error / baseline
            baseline = error
        elif jumps or ir.is_heavy(op):
            baseline = max(error, rounding) if ir.is_heavy(op) else max(error, baseline)
        baselines[node] = baseline
    return gains


def _is_inexact(node: fx.Node) -> bool:
    dtype = ir.dtype_of(node)
    return bool(dtype and (dtype.is_floating_point or dtype.is_complex))


class NarrowValues:
    """The sizes, in fp32, of the operands and the results of the ops that run in fp16."""

    def __init__(self, program: Program, exact: Sketches, targets: set[str]) -> None:
        self._flow, self._exact = gradient_flow(program), exact
        self._ops = [n for n in program.nodes if ir.is_heavy(n) and ir.target_of(n) in targets]

    def _values(self) -> Iterator[tuple[fx.Node, bool, float, float]]:
        """Each value's op, whether it carries the loss scale, and its typical and largest size."""
        for op in self._ops:
            for value in [*ir.factors(op), *([op] if ir.dtype_of(op) else op.users)]:
                if found := self._exact.get(ir.notes(value).value_id):
                    yield op, value in self._flow, found.typical, found.peak

    def overflow(self, scale: float) -> bool:
        peaks = (peak * scale**is_scaled for _, is_scaled, _, peak in self._values())
        return max(peaks, default=0) >= ir.FP16_OVERFLOW

    def settled_scale(self, scale: float, lowest: float) -> float:
        """Where the loss scale will be once it has backed off for this batch."""
        peak = max((peak for _, is_scaled, _, peak in self._values() if is_scaled), default=0)
        while scale > lowest and 2 * peak * scale >= ir.FP16_OVERFLOW:
            scale = max(scale / 2, lowest)
        return scale

    def underflows(self, scale: float) -> set[fx.Node]:
        """The ops with a value that is too small."""
        sizes = ((op, size * scale**is_scaled) for op, is_scaled, size, _ in self._values())
        return {op for op, size in sizes if 0 < size < UNDERFLOW}
