"""Assigns to a box whose corners change, as CutMix, Cutout and SpecAugment do.

The box becomes a mask over the whole tensor. As sizes, its corners would need a trace for each way
in which they can be 0, 1, equal or at the edge.

    x[..., a:b] = y[..., a:b]      ->      x[..., :] = where((a <= i) & (i < b), y, x)
"""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass import symbols
from amppass.capture.base import is_assigned_to_a_slice, running_line
from amppass.capture.parts import Parts, Rule
from amppass.capture.rules.scalar_arguments import ScalarArguments, has_number
from amppass.capture.symbolic import Number, is_scalar


class _Box(NamedTuple):
    # The index that takes all of each dimension with a changing slice.
    whole: tuple[Any, ...]
    # Those slices, by their dimension as counted from the end.
    slices: dict[int, slice]

    def is_same(self, other: _Box) -> bool:
        def ends(box: _Box) -> list[Any]:
            found = (x for dim, s in box.slices.items() for x in (dim, s.start, s.stop))
            return [x.expr if type(x) is Number else x for x in found]

        return ends(self) == ends(other)


class Boxes(Rule):
    def __init__(self, parts: Parts, operands: ScalarArguments) -> None:
        super().__init__(parts)
        self._operands = operands
        # What the step has been given in place of a box, on the bet that it assigns it to one.
        self._taken: tuple[Tensor, _Box, str] | None = None

    def take(self, tensor: Tensor, parts: list[Any], widths: list[int]) -> Tensor | None:
        """None leaves it to the caller."""
        box, line = _box(tensor, parts, widths), f"a box at {running_line()}"
        if self._taken or not box or line in self._context.history.concrete:
            return None
        if not is_assigned_to_a_slice():
            return None
        self._taken = tensor[box.whole], box, line
        return self._taken[0]

    def assign(self, tensor: Tensor, parts: list[Any], widths: list[int], value: Any) -> bool:
        """False leaves it to the caller."""
        box = _box(tensor, parts, widths)
        if self._taken and value is self._taken[0]:
            if not (box and box.is_same(self._taken[1]) and _has_sizes(value, box, tensor)):
                self.finish()
            self._taken = None
        elif not box or not (is_scalar(value) or _has_sizes(value, box, None)):
            return False
        assert box
        inside = torch.ones((), dtype=torch.bool, device=tensor.device)
        for dim, part in box.slices.items():
            inside = inside & self._mask(part, tensor, dim).view(-1, *[1] * (-dim - 1))
        if isinstance(value, Tensor):
            new = value.to(tensor.device, tensor.dtype)
        else:
            new = self._operands.tensor(value, tensor.dtype, tensor.device)
        tensor[box.whole] = torch.where(inside, new, tensor[box.whole])
        return True

    def _mask(self, part: slice, tensor: Tensor, dim: int) -> Tensor:
        size = tensor.shape[dim]

        def place(end: Any, default: Any) -> Tensor:
            at = self._operands.tensor(default if end is None else end, torch.int64, tensor.device)
            return torch.where(at < 0, at + size, at)

        places = torch.arange(size, device=tensor.device)
        return (place(part.start, 0) <= places) & (places < place(part.stop, size))

    def finish(self) -> None:
        if self._taken:
            self._context.history.restart_without(self._taken[2])


def _box(tensor: Tensor, parts: list[Any], widths: list[int]) -> _Box | None:
    """Only slices may follow a changing one, so that its dimension is that of the result too."""
    slices, whole = dict[int, slice](), list[Any]()
    for place, part in enumerate(parts):
        ends = (part.start, part.stop) if type(part) is slice else ()
        if has_number(ends) and part.step is None and all(map(_is_end, ends)):
            slices[sum(widths[:place]) - tensor.ndim] = part
            whole.append(slice(None))
        elif has_number([part]) or (slices and type(part) is not slice and part is not ...):
            return None
        else:
            whole.append(part)
    return _Box(tuple(whole), slices) if slices and max(slices) < 0 else None


def _is_end(end: Any) -> bool:
    return end is None or (type(end) is not torch.SymInt and isinstance(end, numbers.Integral))


def _has_sizes(value: Any, box: _Box, like: Tensor | None) -> bool:
    """Along the box: those of this tensor, or else sizes that are broadcast."""
    if not isinstance(value, Tensor):
        return False
    dims = (dim for dim in box.slices if -dim <= value.ndim)
    return all(
        symbols.known_equal(value.shape[d], 1 if like is None else like.shape[d]) for d in dims
    )
