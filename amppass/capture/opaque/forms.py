"""The form of what an opaque call returns: all about it that a trace depends on.

The results are taken apart into leaves. Tensors, numbers and other objects flow on whatever their
value. A constant, such as a bool or None, is a part of the form, and so chooses a trace.
"""

from __future__ import annotations

import enum
from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import has_memory
from amppass.capture.state import CONSTANTS
from amppass.capture.symbolic import is_plain_number
from amppass.ir import TensorForm

# A longer container stays in one piece, as an object.
_MOST_ITEMS = 256
# A string that changes is text, and no choice between paths, unless it is one of so many names.
_MOST_NAMES = 8


class Sort(enum.Enum):
    OPERAND = enum.auto()  # the detail is its place among the call's operands
    CONSTANT = enum.auto()  # its type and its value
    TENSOR = enum.auto()  # its `TensorForm`
    NUMBER = enum.auto()  # its type
    OBJECT = enum.auto()  # its type


class Leaf(NamedTuple):
    sort: Sort
    detail: Any

    def admits(self, other: Leaf) -> bool:
        if self.sort is Sort.TENSOR and other.sort is Sort.TENSOR:
            own, seen = self.detail, other.detail
            pairs = zip(own.sizes, seen.sizes, strict=False)
            return (
                own._replace(sizes=len(own.sizes)) == seen._replace(sizes=len(seen.sizes))
            ) and all(size in (None, found) for size, found in pairs)
        return self == other or (self == _TEXT and _is_string(other))


_TEXT = Leaf(Sort.OBJECT, str)


class Form(NamedTuple):
    structure: Any
    leaves: tuple[Leaf, ...]

    def admits(self, other: Form) -> bool:
        same = self.structure == other.structure
        return same and all(map(Leaf.admits, self.leaves, other.leaves))

    def with_any_sizes(self) -> Form:
        return self._replace(leaves=tuple(map(_with_any_sizes, self.leaves)))

    def difference(self, other: Form) -> str:
        """For a message about a retrace."""
        if self.structure != other.structure:
            return "has another structure"
        pairs = zip(self.leaves, other.leaves, strict=True)
        before, now = next((pair for pair in pairs if pair[0] != pair[1]), (None, None))
        return f"was {_shown(before)}, and is now {_shown(now)}" if before and now else "changed"


def take_apart(results: Any, operands: Sequence[Any], held: Any) -> tuple[list[Any], Form]:
    """`held` is a result that some object holds. If the step can change it, it stays whole."""
    places = {id(operand): place for place, operand in enumerate(operands)}

    def is_whole(value: Any) -> bool:
        is_long = isinstance(value, (list, tuple, dict)) and len(value) > _MOST_ITEMS
        is_shared = value is held and isinstance(value, (MutableSequence, MutableMapping))
        return is_long or is_shared or id(value) in places or type(value) is torch.Size

    def leaf(value: Any) -> Leaf:
        kind = type(value)
        if is_plain_number(value) and not (kind is int and abs(value) > 2**53):
            return Leaf(Sort.NUMBER, kind)
        is_numpy = kind.__module__ == "numpy.dtypes" or kind.__name__ in ("bool", "bool_")
        if issubclass(kind, (*CONSTANTS, str, type, torch.Size)) or is_numpy:
            return Leaf(Sort.CONSTANT, (kind, value))
        if id(value) in places:
            return Leaf(Sort.OPERAND, places[id(value)])
        if isinstance(value, Tensor) and has_memory(value) and not value.is_quantized:
            form = value.dtype, value.device, tuple(value.shape), value.requires_grad
            return Leaf(Sort.TENSOR, TensorForm(*form))
        return Leaf(Sort.OBJECT, kind)

    values, structure = _torch.pytree.tree_flatten(results, is_whole)
    return values, Form(structure, tuple(map(leaf, values)))


def generalized(form: Form, earlier: list[Form]) -> Form:
    """The form for a new trace. A size that differs from an earlier one becomes a symbol."""
    alike = [each.leaves for each in earlier if each.structure == form.structure]
    return form._replace(leaves=tuple(map(_generalized, form.leaves, *alike)))


def _generalized(leaf: Leaf, *earlier: Leaf) -> Leaf:
    if _is_string(leaf):
        most = _MOST_NAMES if leaf.detail[1].isidentifier() else 1
        is_text = _TEXT in earlier or len({leaf, *filter(_is_string, earlier)}) > most
        return _TEXT if is_text else leaf
    if leaf.sort is not Sort.TENSOR:
        return leaf
    own = leaf.detail.sizes
    others = [each.detail.sizes for each in earlier if each.sort is Sort.TENSOR]
    columns = zip(own, *(sizes for sizes in others if len(sizes) == len(own)), strict=True)
    sizes = tuple(column[0] if len(set(column)) == 1 else None for column in columns)
    return Leaf(Sort.TENSOR, leaf.detail._replace(sizes=sizes))


def _with_any_sizes(leaf: Leaf) -> Leaf:
    if leaf.sort is not Sort.TENSOR:
        return leaf
    return Leaf(Sort.TENSOR, leaf.detail._replace(sizes=(None,) * len(leaf.detail.sizes)))


def _is_string(leaf: Leaf) -> bool:
    return leaf.sort is Sort.CONSTANT and leaf.detail[0] is str


def _shown(leaf: Leaf) -> str:
    if leaf.sort is Sort.TENSOR:
        sizes = ", ".join("any" if size is None else str(size) for size in leaf.detail.sizes)
        return f"a tensor of shape ({sizes}) in {leaf.detail.dtype}"
    if leaf.sort is Sort.OPERAND:
        return f"operand {leaf.detail}"
    return repr(leaf.detail[1]) if leaf.sort is Sort.CONSTANT else f"a {leaf.detail.__name__}"
