"""Ops that tell Inductor what ATen cannot, and their lowerings."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch


@torch.library.custom_op("amppass::materialized", mutates_args=())
def _materialized(x: torch.Tensor) -> torch.Tensor:
    """The identity, which Inductor must store instead of inlining it."""
    return x.clone()


@torch.library.custom_op("amppass::rounded", mutates_args=())
def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An fp32 tensor rounded to a narrower dtype. Inductor would drop the same pair of casts."""
    return x.to(dtype).float()


@torch.library.custom_op("amppass::copy_after", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _copy_after(x: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    """A copy that Inductor can neither fuse nor move in front of `earlier`."""
    return x.clone()


_copy_after.register_fake(lambda x, earlier: x.clone())
_materialized.register_fake(lambda x: torch.empty_like(x))
_rounded.register_fake(lambda x, dtype: torch.empty_like(x))
materialized, rounded = torch.ops.amppass.materialized.default, torch.ops.amppass.rounded.default
copy_after = torch.ops.amppass.copy_after.default


@functools.cache
def register_lowerings() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import ops

    @lowering.register_lowering(materialized, type_promotion_kind=None)
    def store(x: Any) -> Any:
        x.realize()
        return lowering.clone(x)

    @lowering.register_lowering(rounded, type_promotion_kind=None)
    def round_trip(x: Any, dtype: torch.dtype) -> Any:
        def by_conversion(value: Any) -> Any:
            narrow = ops.to_dtype(value, dtype, src_dtype=torch.float32, use_compute_types=False)
            return ops.to_dtype(narrow, torch.float32, src_dtype=dtype)

        def by_addition(value: Any) -> Any:
            """Adding a large power of two pushes the surplus bits out."""
            info, size = torch.finfo(dtype), ops.abs(value)
            zero, tiny, largest, shift, inf = (
                ops.constant(n, torch.float32)
                for n in (0, info.tiny, info.max, info.eps * 2**23, math.inf)
            )
            bits = ops.to_dtype_bitcast(size, torch.int32, torch.float32)
            exponent = ops.bitwise_and(bits, ops.constant(0x7F800000, torch.int32))
            power = ops.mul(
                ops.maximum(ops.to_dtype_bitcast(exponent, torch.float32, torch.int32), tiny), shift
            )
            size = ops.where(ops.lt(power, inf), ops.sub(ops.add(size, power), power), size)
            size = ops.where(ops.gt(size, largest), inf, size)
            return ops.where(ops.lt(value, zero), ops.neg(size), size)

        # Before 2.13, the C++ code generator turns every conversion inside a kernel into nothing.
        converts = x.get_device().type != "cpu" or torch.__version__ >= "2.13"
        converts &= dtype.itemsize > 1  # its conversion to fp8 is slow
        compute = by_conversion if converts else by_addition
        return lowering.make_pointwise(compute)(x)
