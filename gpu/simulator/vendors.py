"""Calls an op that rests on a vendor's library, with the checks that a GPU would make.

Torch's own kernel runs as far as it can, so its checks of dtypes, sizes and the architecture are
the real ones. What only the library or the device would notice is checked here.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from gpu.simulator import stream

# The bytes that a kernel for tensor cores loads at a time.
VECTOR = 16
_MAY_USE_CUDNN = re.compile(r"_?convolution|cudnn_(convolution|batch_norm)|.*cudnn_attention")
# Torch's kernels for these need a library, or a compiler, that nothing stands in for.
_CANNOT_START = re.compile(r".*cudnn|_?linalg_(?!vector|cross)|_fft|exp2$")


def call(op: Any, launch: Callable[[], Any], given: dict[str, Any]) -> Any:
    """`launch` runs torch's kernel, and `given` are its arguments by name."""
    result = _results(op, launch, given)
    if check := _CHECKS.get(op._opname.removesuffix("_backward")):
        check(op._opname, **given)
    return result


def _results(op: Any, launch: Callable[[], Any], given: dict[str, Any]) -> Any:
    name, before = op._opname, stream.launches.value
    if _MAY_USE_CUDNN.match(name):
        try:
            return launch()
        except RuntimeError as error:
            if "CUDNN_STATUS_NOT_INITIALIZED" not in str(error):
                raise
    elif _can_start(op, given):
        return launch()
    count = sum(given["output_mask"]) if name == "convolution_backward" else 1
    stream.launches.value = before + count
    return _results_without_kernel(op, given)


def _can_start(op: Any, given: dict[str, Any]) -> bool:
    # This one wraps its number in a CUDA tensor, which the dispatcher cannot hand to Python.
    if op is torch.ops.aten.pow.Scalar or _CANNOT_START.match(op._opname):
        return False
    return not any(isinstance(x, Tensor) and x.is_complex() for x in tree_leaves(given))


def _results_without_kernel(op: Any, given: dict[str, Any]) -> Any:
    if written := [given.get(each.name) for each in op._schema.arguments if each.is_write]:
        return written[0] if len(written) == 1 else tuple(written)
    if op._opname == "_cudnn_rnn_flatten_weight":
        return given["weight_arr"][0].new_empty(0)
    with FakeTensorMode():
        fakes = tree_map_only(Tensor, _empty_like, given)
        named = {each.name for each in op._schema.arguments if each.kwarg_only} & fakes.keys()
        keywords = {name: fakes.pop(name) for name in named}
        like = op(*fakes.values(), **keywords)
    return tree_map_only(Tensor, functools.partial(_empty_like, device="cuda"), like)


def _empty_like(x: Tensor, device: Any = None) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or x.device)


def _require_aligned_rows(name: str, *operands: Tensor) -> None:
    for x in operands:
        steps = [
            step for size, step in zip(x.shape, x.stride(), strict=True) if 1 not in (size, step)
        ]
        if x.data_ptr() % VECTOR or any(step * x.itemsize % VECTOR for step in steps):
            raise RuntimeError(
                f"{name} needs rows aligned to {VECTOR} bytes, and has got an offset of "
                f"{x.storage_offset()} and strides of {x.stride()}"
            )


def _check_attention(name: str, /, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> None:
    """Older versions of torch leave this to the kernel, which fails with a misaligned address."""
    _require_aligned_rows(name, query, key, value)


def _check_cudnn_attention(name: str, /, attn_bias: Tensor | None = None, **given: Any) -> None:
    """Torch knows what cuDNN can take, but asks only when it chooses a kernel itself."""
    qkv = [given[each].detach() for each in ("query", "key", "value")]
    if attn_bias is not None and attn_bias.dtype != qkv[0].dtype:
        raise RuntimeError(f"cuDNN would read a mask of {attn_bias.dtype} as {qkv[0].dtype}")
    operands = SDPAParams(
        *(x.requires_grad_(name.endswith("backward")) for x in qkv),
        None if attn_bias is None else attn_bias.detach(),
        *(given.get("dropout_p", 0.0), given.get("is_causal", False), True),
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if not can_use_cudnn_attention(operands):
            can_use_cudnn_attention(operands, debug=True)
            raise RuntimeError(f"cuDNN has no kernel for this {name}. The warning says why.")
    _check_attention(name, **given)


def _check_scaled_mm(name: str, /, self: Tensor, mat2: Tensor, **_: Any) -> None:
    """Torch checks the sizes, and cuBLASLt the addresses."""
    _require_aligned_rows(name, self, mat2)


_CHECKS: dict[str, Callable[..., None]] = {
    "_flash_attention_forward": _check_attention,
    "_flash_attention": _check_attention,
    "_scaled_dot_product_flash_attention": _check_attention,
    "_scaled_dot_product_cudnn_attention": _check_cudnn_attention,
    "_scaled_mm": _check_scaled_mm,
}
