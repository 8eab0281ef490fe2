"""Logs each call of one of ATen's CUDA kernels, and computes its values on the CPU.

Torch's own kernel runs first, so it checks its arguments and chooses its results' layout, and its
launches are counted. An op that needs a vendor's library gets its results from the fake kernel.
"""

import functools
import re
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gpu.simulator import libraries, stream

# These only deal with memory, which works as it is.
_UNTOUCHED = re.compile(
    r"empty|set_$|_?resize|record_stream|is_set_to|_local_scalar|_fused_sdp_choice|_?pin_memory"
    r"|_efficientzero|_use_cudnn|_sparse_coo|_nested"
)
_COMPOSITE_BUT_LAUNCHING = ("aten::copy_", "aten::convolution", "aten::_convolution")
_HEAVY = re.compile(r"(add|badd)?b?m[mv]_?$|_addmm_act|_?convolution|_scaled_(dot|mm)")
_VENDOR = re.compile(
    r"(add|badd)?b?m[mv]_?$|_addmm_act|v?dot$|_?convolution|.*cudnn|_?linalg_(?!vector|cross)|_fft"
    r"|_scaled_mm"
)
_library = torch.library.Library("aten", "IMPL")
_inside = threading.local()


def install() -> None:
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
    name, before = op._opname, stream.launches.value
    if (name != "index" and torch.Tag.dynamic_output_shape in op.tags) or name == "equal":
        stream.waits.value += 1
        host_args, host_kwargs = tree_map(stream.on_host, (args, kwargs))
        return tree_map_only(Tensor, Tensor.cuda, op(*host_args, **host_kwargs))
    written = _tensors(_written(op, args, kwargs))
    is_built_at_run_time = name == "exp2" or any(x.is_complex() for x in _tensors(args))
    if _VENDOR.match(name) or is_built_at_run_time:
        result = _results_without_kernel(op, args, kwargs)
        stream.launches.value += sum(args[-1]) if name == "convolution_backward" else 1
    else:
        result = launch()
    given = _tensors((args, [x for key, x in kwargs.items() if key != "out"]))
    fresh = [x for x in _tensors(result) if not any(x is each for each in written)]
    overwrites = name in ("copy_", "fill_", "zero_")
    reads, writes = stream.spans(given[overwrites:]), stream.spans([*written, *fresh])
    if count := stream.launches.value - before:
        dtype = given[name == "addmm"].dtype if _HEAVY.match(name) else None
        stream.log.append(stream.Launch(f"aten.{name}", count, reads, writes, dtype))
    if stream.HAS_VALUES or torch._guards.TracingContext.try_get():  # Inductor folds constants
        stream.enqueue(functools.partial(_compute, op, *tree_map(_alias, (args, kwargs, result))))
    return result


def _alias(value: Any) -> Any:
    with torch.inference_mode(False):
        return stream.on_host(value)


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in op._schema.arguments if a.is_write]


def _results_without_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    if written := _written(op, args, kwargs):
        return written[0] if len(written) == 1 else tuple(written)
    if op._opname == "_cudnn_rnn_flatten_weight":
        return args[0][0].new_empty(0)
    with FakeTensorMode():
        fake_args, fake_kwargs = tree_map_only(Tensor, _fake_like, (args, kwargs))
        like = op(*fake_args, **fake_kwargs)
    return tree_map_only(Tensor, functools.partial(_fake_like, device="cuda"), like)


def _fake_like(x: Tensor, device: Any = None) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or x.device)


def _compute(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    with torch.no_grad(), torch._C._DisableAutocast():
        values = libraries.host_kernel(op)(*args, **kwargs)
        for place, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            is_new = isinstance(value, Tensor) and value is not place
            # In evaluation, the CPU's batch norm leaves its saved statistics empty.
            if isinstance(place, Tensor) and is_new and place.numel() and value.numel():
                place.copy_(value.reshape(place.shape))
