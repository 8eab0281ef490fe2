"""How a report describes a node."""

from __future__ import annotations

import os
import re

import torch
from torch import fx

from amppass import _torch, ir

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n    (.*)$', re.MULTILINE)


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def op_label(node: fx.Node) -> str:
    """`addmm` for a call, and the name of an input."""
    if node.op != "call_function":
        is_owned = ir.notes(node).role in ("master", "sum", "scales")
        return node.name if is_owned else ir.notes(node).source or node.name
    return _torch.op_name(node.target) or getattr(node.target, "__name__", str(node.target))


def is_inserted(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "amppass"


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, (tuple, list)) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def source_line(node: fx.Node) -> tuple[str, str]:
    """The innermost line of the user's program: `model.py:12`, and its code."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return "", ""
    path, line, code = frames[-1]
    return f"{os.path.basename(path)}:{line}", code
