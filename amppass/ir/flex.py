"""Block-sparse attention as one op each way.

The `score_mod` and the `mask_mod` are bodies. An op cannot take one, so it takes the result of a
`flex_pattern`, which has their keys. The tensors that they read are operands of the op.

    pattern = flex_pattern(self.score_mod0, self.mask_mod1, [128, 128], None)
    out, logsumexp = flex_attention(q, k, v, scale, pattern, blocks, tables)
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch

# By the key of its body. Equal functions have one key, so layers share a kernel.
_functions: dict[str, Callable[..., Tensor]] = {}


def flex_pattern(score_mod: Any, mask_mod: Any, block_size: Sequence[int], options: Any) -> str:
    """What `flex_attention` is given, apart from tensors."""
    for body in (score_mod, mask_mod):
        _functions.setdefault(body.key, lambda *operands, body=body: body(*operands)[0])
    return json.dumps([score_mod.key, mask_mod.key, block_size, options])


def _call(*args: Any) -> _torch.FlexCall:
    q, k, v, scale, pattern, blocks, tables = args
    score_mod, mask_mod, block_size, options = json.loads(pattern)
    functions = _functions[score_mod], _functions[mask_mod]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return _torch.FlexCall(q, k, v, *functions, tuple(tables), blocks, block_size, scale, options)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    return _call(*args).forward()


def _backward(grad: Tensor, *args: Any) -> list[Tensor]:
    *operands, out, logsumexp = args
    return _call(*operands).backward(grad, out, logsumexp)


_library = torch.library.Library("amppass", "FRAGMENT")
_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, float? scale, str pattern, Tensor?[] blocks, Tensor[] tables"
)
_library.define(f"flex_attention({_OPERANDS}) -> (Tensor, Tensor)")
_library.define(
    f"flex_attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor logsumexp) -> Tensor[]"
)
_library.impl("flex_attention", _forward, "CompositeImplicitAutograd")
_library.impl("flex_attention_backward", _backward, "CompositeImplicitAutograd")
flex_attention = torch.ops.amppass.flex_attention.default
flex_attention_backward = torch.ops.amppass.flex_attention_backward.default
