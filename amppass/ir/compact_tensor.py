"""What an optimizer's state is between calls, under `compact_state`.

A tensor becomes a `CompactTensor` in place, so every reference to it stays good. To torch it is
still in fp32. Capture takes it for a plain tensor, and a launch hands the graph its parts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, symbols
from amppass.ir import compact
from amppass.ir.operands import written_names

# So many elements are converted at a time, which bounds the memory that it takes.
_SLICE = 2**20


@dataclasses.dataclass(eq=False)
class Parts:
    """The codes and their scales. After a plain write or a load, the values in fp32 alone.

    Loaded values may wait on the host, since the device need not have room for them.
    """

    values: Tensor
    scales: Tensor | None = None

    def slices(self, wide: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        assert self.scales is not None
        flat = (x.as_strided([x.numel()], [1]).split(_SLICE) for x in (wide, self.values))
        return zip(*flat, self.scales.split(_SLICE // compact.GROUP), strict=True)

    def decoded(self, device: Any = None) -> Tensor:
        if self.scales is None:
            return self.values.to(device)
        wide = torch.empty_like(self.values, dtype=torch.float32, device=device)
        for part, codes, scales in self.slices(wide):
            part.copy_(compact.decode(codes, compact.spread(scales, codes)))
        return wide

    def widen(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.values, self.scales = self.decoded(device), None

    @classmethod
    def encoded(cls, wide: Tensor, dtype: torch.dtype, device: Any = None) -> Parts:
        """What `decoded` has given gets back the same codes."""
        scales = wide.new_empty(compact.group_count(wide.numel()), device=device)
        parts = cls(torch.empty_like(wide, dtype=dtype, device=device), scales)
        for given, codes, scales in parts.slices(wide):
            part = given.to(codes.device)
            scales.copy_(compact.group_scales(part))
            codes.copy_(compact.encode(part, compact.spread(scales, part), None, dtype))
        return parts


class _Coded(Tensor):
    amppass_parts: Parts
    # From the whole tensor to this one.
    amppass_view: Callable[[Tensor], Tensor] = staticmethod(lambda whole: whole)
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, parts: Parts, like: Tensor, device: Any = None) -> Any:
        return _torch.wrappers.empty_wrapper(cls, like, torch.float32, device or like.device)

    def __init__(self, parts: Parts, like: Tensor, device: Any = None) -> None:
        self.amppass_parts = parts

    def decoded(self, device: Any = None) -> Tensor:
        return self.amppass_view(self.amppass_parts.decoded(device or self.device))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, tree = kwargs or {}, _torch.pytree
        if op.is_view:
            return _viewed(op, args[0], args[1:], kwargs)
        given = _torch.by_name(op, args, kwargs)
        targets = tree.tree_leaves([given.get(name) for name in written_names(op)])
        for target in (each for each in targets if isinstance(each, _Coded)):
            target.amppass_parts.widen(target.device)
        args, kwargs = tree.tree_map_only(_Coded, _Coded.decoded, (args, kwargs))
        result = op(*args, **kwargs)
        return targets[0] if targets and isinstance(result, Tensor) else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.decoded()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is an ordinary tensor."""
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return memo.setdefault(id(self), self.decoded().clone())

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)


class CompactTensor(_Coded):
    pass


class CompactView(_Coded):
    """It reads and writes the tensor that it was taken from."""


def _viewed(op: Any, base: _Coded, args: Any, kwargs: Any) -> Any:
    def taken(whole: Tensor) -> Any:
        return op(base.amppass_view(whole), *args, **kwargs)

    def wrapped(like: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        made = CompactView(base.amppass_parts, like, base.device)
        made.amppass_view = view
        return made

    shapes = taken(torch.empty_like(base.amppass_parts.values, dtype=torch.float32, device="meta"))
    if isinstance(shapes, Tensor):
        return wrapped(shapes, taken)
    return [wrapped(x, lambda whole, i=i: taken(whole)[i]) for i, x in enumerate(shapes)]  # type: ignore[misc]


def is_compactable(value: Any) -> bool:
    """By its form alone: it is large, in fp32, and one block of memory."""
    if value.dtype != torch.float32 or not all(type(size) is int for size in value.shape):
        return False
    is_block = value.permute(symbols.dim_order(value)).is_contiguous()
    return is_block and value.numel() > compact.SMALL


def tensors_behind(tensor: Tensor) -> list[Tensor]:
    """Those that have its memory."""
    if not isinstance(tensor, CompactTensor):
        return [tensor]
    return [each for each in vars(tensor.amppass_parts).values() if each is not None]


def some_groups(tensor: Tensor, numbers: Tensor, order: list[int]) -> Tensor:
    """A row for each of these whole groups. A compact tensor is decoded only there."""

    def rows(x: Tensor) -> Tensor:
        flat = x.permute(order).reshape(-1)
        return flat[: len(flat) - len(flat) % compact.GROUP].view(-1, compact.GROUP)[numbers]

    if not isinstance(tensor, CompactTensor):
        return rows(tensor)
    parts = tensor.amppass_parts
    if parts.scales is None or not tensor.permute(order).is_contiguous():
        return rows(tensor.decoded())
    return compact.decode(rows(parts.values), parts.scales[numbers, None])


def compacted(tensor: Tensor, dtype: torch.dtype) -> Parts:
    """The parts of a tensor, which is made compact unless it is so already."""
    if type(tensor) is CompactTensor and tensor.amppass_parts.values.dtype == dtype:
        return tensor.amppass_parts
    with torch.inference_mode(False), torch.no_grad():
        if type(tensor) is CompactTensor:
            parts = tensor.amppass_parts
            new = Parts.encoded(parts.decoded(), dtype, tensor.device)
            parts.values, parts.scales = new.values, new.scales
        else:
            parts = Parts.encoded(tensor, dtype)
            _swap(tensor, CompactTensor(parts, tensor))
    return parts


def expand(tensor: Tensor) -> None:
    """Turn a `CompactTensor` into an ordinary one."""
    if type(tensor) is CompactTensor:
        tensor.amppass_parts.widen(tensor.device)
        with torch.inference_mode(False):
            _swap(tensor, tensor.amppass_parts.values.detach())


def _swap(tensor: Tensor, other: Tensor) -> None:
    _torch.swap_contents(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
