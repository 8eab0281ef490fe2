"""Logs each call of one of ATen's CUDA kernels, and computes its values on the CPU.

Torch's own kernel runs first, so it checks its arguments and chooses its results' layout, and its
launches are counted.

Without values, a float that the host waits for reads as 1, which is a harmless norm, loss or scale.
Anything else reads as 0, such as the report that a step sends without waiting.
"""

import functools
import math
import os
import re
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from amppass.capture.base import frames
from amppass.runtime import row_planner
from gpu.simulator import faults, libraries, stream, vendors

# These only deal with memory, which works as it is.
_UNTOUCHED = re.compile(
    r"empty|set_$|_?resize|record_stream|is_set_to|_local_scalar|_fused_sdp_choice|_?pin_memory"
    r"|_efficientzero|_use_cudnn|_sparse_coo|_nested"
)
_COMPOSITE_BUT_LAUNCHING = ("aten::copy_", "aten::convolution", "aten::_convolution")
_HEAVY = re.compile(
    r"(add|badd)?b?m[mv]_?$|_addmm_act|_?convolution|_scaled_(dot|mm)|_grouped_mm|_flash_attention"
)
# The host looks at no more elements than this. A larger copy only parks a tensor there.
_MOST_READ = 2**16
_library = torch.library.Library("aten", "IMPL")
_inside = threading.local()


def install() -> None:
    # A trace makes its constants for real, and must take the device's code for a part of torch.
    frames._TORCH = frames._TORCH, os.path.dirname(__file__) + os.sep
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in {*names, *_COMPOSITE_BUT_LAUNCHING}:
            space, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if space == "aten" and not _UNTOUCHED.match(packet):
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view:
                    kernel = functools.partial(_run, op, torch.library.get_kernel(op, "CUDA"))
                    _library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)
        for op in libraries.RNNS:
            _library.impl(op, functools.partial(libraries.rnn, op), "AutogradCUDA")
            _library.impl(op, functools.partial(libraries.rnn, op), "CUDA")
        if not stream.HAS_VALUES:
            row_planner.MIN_GPU_SECONDS = math.inf  # every label would read as 0
            op = torch.ops.aten._local_scalar_dense.default
            kernel = functools.partial(_read_unwritten, torch.library.get_kernel(op, "CUDA"))
            _library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _computes() -> bool:
    is_folding_constants = torch._guards.TracingContext.try_get() is not None
    return stream.HAS_VALUES or is_folding_constants


def _read_unwritten(original: Any, keys: Any, x: Tensor) -> Any:
    number = original.call_boxed(keys, x)
    return number if _computes() else type(number)(x.is_floating_point())


def _run(op: Any, original: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    launch = functools.partial(original.call_boxed, keys, *_numbers_wrapped(op, args), **kwargs)
    if getattr(_inside, "op", None):
        return launch()
    _inside.op = op
    if op._opname.startswith(("bitwise", "remainder")):  # their CPU kernels take no number either
        args = tuple(_numbers_wrapped(op, args))
    try:
        return _run_outermost(op, launch, args, kwargs)
    finally:
        _inside.op = None


def _numbers_wrapped(op: Any, args: Any) -> list[Any]:
    """The dispatcher unwraps the 1 of `x + 1` for Python, and does not take it back."""

    def wrapped(number: Any) -> Tensor:
        dtype = torch.result_type(_tensors(args)[0], number)
        return torch.tensor(number, device="cpu").to(dtype)

    return [
        wrapped(x) if isinstance(x, (int, float, complex)) and str(slot.type) == "Tensor" else x
        for x, slot in zip(args, op._schema.arguments, strict=False)
    ]


def _run_outermost(op: Any, launch: Any, args: Any, kwargs: Any) -> Any:
    faults.raise_if_failed()
    name, before = op._opname, stream.launches.value
    if _needs_values(op, args):
        stream.waits.value += 1
        host_args, host_kwargs = tree_map(stream.on_host, (args, kwargs))
        with faults.as_device_asserts(op):
            return tree_map_only(Tensor, Tensor.cuda, op(*host_args, **host_kwargs))
        faults.raise_if_failed()
    named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    written = _tensors([named.get(a.name) for a in op._schema.arguments if a.is_write])
    result = vendors.call(op, launch, named)
    given = _tensors((args, [x for key, x in kwargs.items() if key != "out"]))
    fresh = [x for x in _tensors(result) if not any(x is each for each in written)]
    overwrites = name in ("copy_", "fill_", "zero_")
    reads, writes = stream.spans(given[overwrites:]), stream.spans([*written, *fresh])
    if count := stream.launches.value - before:
        dtype = given[name == "addmm"].dtype if _HEAVY.match(name) else None
        stream.log.append(stream.Launch(f"aten.{name}", count, reads, writes, dtype))
    if _computes():
        stream.enqueue(functools.partial(_compute, op, *tree_map(_alias, (args, kwargs, result))))
    elif name == "copy_" and result.is_cpu and result.numel() <= _MOST_READ:
        result.fill_(result.is_floating_point() and not named.get("non_blocking"))
    return result


def _needs_values(op: Any, args: Any) -> bool:
    """Whether the host reads from the device to make the result."""
    if op._opname == "index":
        return any(x.dtype in (torch.bool, torch.uint8) for x in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op._opname == "equal"


def _alias(value: Any) -> Any:
    with torch.inference_mode(False):
        return stream.on_host(value)


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _compute(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    with torch.no_grad(), torch._C._DisableAutocast():
        values = None
        with faults.as_device_asserts(op):
            values = libraries.host_kernel(op)(*args, **kwargs)
        for place, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            is_new = isinstance(value, Tensor) and value is not place
            # In evaluation, the CPU's batch norm leaves its saved statistics empty.
            if isinstance(place, Tensor) and is_new and place.numel() and value.numel():
                place.copy_(value.reshape(place.shape))
