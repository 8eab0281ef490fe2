"""Block-sparse attention as one op each way.

An op cannot take a function, so the `score_mod` and the `mask_mod` travel as the source of their
graphs. The tensors that they read are operands of the op.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import _torch


class Pattern(NamedTuple):
    """What `flex_attention` is given, apart from tensors."""

    score_mod: str
    mask_mod: str
    block_size: Sequence[int]
    kernel_options: dict[str, Any] | None


def source_of(result: fx.Node, arguments: Sequence[fx.Node], body: Sequence[fx.Node]) -> str:
    """A function of these arguments. Equal functions have equal text, so layers share a kernel."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(arguments)}
    for node in body:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(node.target, args, dict(kwargs))  # type: ignore[arg-type]
    graph.output(copies[result])
    return graph.python_code("self").src.strip()


@functools.cache
def _function_from(source: str) -> Any:
    names = fx.Graph().python_code("self").globals  # such as `torch`, `inf` and `nan`
    exec(source, names)
    return functools.partial(names["forward"], None)


def _call(*args: Any) -> _torch.FlexCall:
    q, k, v, scale, text, blocks, tables = args
    score_mod, mask_mod, block_size, options = Pattern(*json.loads(text))
    functions = _function_from(score_mod), _function_from(mask_mod)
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
