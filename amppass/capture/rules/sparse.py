"""Sparse gradients, carried through the graph as dense rows and their indices.

Every size is fixed. An entry that a real sparse tensor would not have, such as a duplicate that
coalescing has merged, stays in place with an index one past the end, and counts for nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amppass import _torch, ir
from amppass.capture.base import Rules, refuse
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import is_fake
from amppass.capture.replay import Gate, Template, When
from amppass.ir import aten

_CONSTRUCTORS = (aten._sparse_coo_tensor_with_dims_and_tensors,)
# Ops that act on each stored value alone.
_ON_VALUES = {"neg", "mul", "div", "pow", "sqrt", "abs", "clone", "_to_copy"}


@dataclasses.dataclass
class Rows:
    index: Tensor
    values: Tensor
    size: int
    changed: bool = False
    zeroed: bool = False

    @property
    def safe_index(self) -> Tensor:
        return self.index.clamp_max(self.size - 1)

    @property
    def safe_values(self) -> Tensor:
        present = (self.index < self.size).reshape(-1, *[1] * (self.values.ndim - 1))
        return torch.where(present, self.values, 0)

    def coalesced(self) -> Rows:
        index, order = self.index.sort(stable=True)
        starts = torch.cat([torch.ones_like(index[:1], dtype=torch.bool), index[1:] != index[:-1]])
        slot = starts.cumsum(0) - 1
        merged = torch.full_like(index, self.size).index_put([slot], index)
        summed = torch.zeros_like(self.values).index_add(0, slot, self.safe_values[order])
        return Rows(merged, summed, self.size)


class Sparse(Rule):
    def __init__(self, parts: Parts, sums_gradients: bool) -> None:
        super().__init__(parts)
        # Gradients are summed over the calls of a window or over ranks.
        self._sums_gradients = sums_gradients
        self._lifted: dict[int, tuple[Tensor, Rows]] = {}

    def register(self, rules: Rules) -> None:
        rules.tensor_kinds.append((self._takes, self._dispatch))
        rules.functions[F.embedding] = self._embedding
        self._templates.of_sparse = self.template

    def _takes(self, op: Any, tensors: list[Tensor]) -> bool:
        return op.overloadpacket in _CONSTRUCTORS or any(tensor.is_sparse for tensor in tensors)

    def _embedding(self, func: Any, indices: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if options["sparse"] and weight.requires_grad and torch.is_grad_enabled():
            return _SparseEmbedding.apply(indices, weight, options)
        return func(indices, weight, **options)

    def _marked(self, marker: Any, tensor: Tensor) -> Tensor:
        rows, mark = self._rows(tensor), functools.partial(self._recorder.mark, marker)
        if self._sums_gradients:
            return self.through_dense(tensor, mark)
        return self._wrap(Rows(rows.index, mark(rows.safe_values), rows.size))

    def through_dense(self, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a sum over calls or ranks, whose indices differ, to all the rows.

        One more column counts the uses of each row, so that the result knows which it holds.
        """
        with self._context.paused(), self._recorder:
            rows = self._rows(tensor)
            values = rows.safe_values.reshape(rows.index.shape[0], -1)
            counted = torch.cat([values, (rows.index < rows.size).to(values.dtype)[:, None]], 1)
            dense = counted.new_zeros(rows.size, counted.shape[1]).index_add(
                0, rows.safe_index, counted
            )
            dense = function(dense)
            index = torch.where(
                dense[:, -1] != 0, torch.arange(rows.size, device=dense.device), rows.size
            )
            return self._wrap(Rows(index, dense[:, :-1].reshape(tensor.shape), rows.size))

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, x = _torch.op_name(op), args[0]
        if op in (ir.seed, ir.gradient):
            return self._marked(op, x)
        if op.overloadpacket in _CONSTRUCTORS and x == 1:
            return self._wrap(Rows(args[3][0], args[4], args[2][0]))
        if name in ("add", "add_", "sub", "sub_") and args[1].is_sparse:
            alpha = kwargs.get("alpha", 1) * (1 if "add" in name else -1)
            return self._add(x, self._rows(args[1]), alpha, name.endswith("_"))
        if name == "sparse_mask":
            rows = self._rows(args[1])
            return self._wrap(Rows(rows.index, x[rows.safe_index], rows.size))
        if name == "mul" and not x.is_sparse:
            x, args = args[1], (args[1], x)
        others = [arg for arg in args[1:] if isinstance(arg, Tensor) and arg.ndim]
        if isinstance(x, Tensor) and x.is_sparse and not others:
            result = self._unary(op, name, x, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        self._context.rules.escalation.use_real_kernel()
        refuse(
            f"The step applies {op} to a sparse tensor, which amppass cannot trace.",
            "Use a dense tensor there, for instance with sparse=False.",
        )

    def _unary(self, op: Any, name: str, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = op.overloadpacket
        if kind is aten.is_coalesced:
            return False
        if kind in (aten.sparse_dim, aten._dimI, aten.dense_dim, aten._dimV):
            return 1 if kind in (aten.sparse_dim, aten._dimI) else x.ndim - 1
        rows = self._rows(x)
        if kind in (aten._coalesced_, aten.detach_):
            return x
        if kind in (aten._indices, aten.indices):
            return rows.index.unsqueeze(0)
        if kind in (aten._values, aten.values):
            return rows.values.detach()
        if kind is aten._nnz:
            return rows.index.shape[0]
        if kind in (aten.detach, aten.alias):
            return self._wrap(rows)
        if kind is aten._coalesce:
            return self._wrap(rows.coalesced())
        if kind is aten._to_dense:
            return self._add(rows.values.new_zeros(x.shape), rows, 1, in_place=False)
        if kind is aten.zero_:
            rows.index = torch.full_like(rows.index[:1], rows.size)
            rows.values = torch.zeros_like(rows.values[:1])
            rows.changed = rows.zeroed = True
            return x
        if name.removesuffix("_") not in _ON_VALUES:
            return NotImplemented
        source = rows if name.removesuffix("_") not in ("pow", "sqrt", "abs") else rows.coalesced()
        kwargs = {key: value for key, value in kwargs.items() if key != "layout"}
        values = getattr(aten, name.removesuffix("_"))(source.values, *args, **kwargs)
        if not name.endswith("_"):
            return self._wrap(Rows(source.index, values, rows.size))
        rows.index, rows.values, rows.changed = source.index, values, True
        return x

    def _add(self, x: Tensor, added: Rows, alpha: Any, in_place: bool) -> Tensor:
        if not x.is_sparse:
            add = x.index_add_ if in_place else x.index_add
            return add(0, added.safe_index, added.safe_values.to(x.dtype), alpha=alpha)
        rows = self._rows(x)
        index = torch.cat([rows.index, added.index])
        values = torch.cat([rows.values, added.values * alpha])
        if not in_place:
            return self._wrap(Rows(index, values, rows.size))
        rows.index, rows.values, rows.changed = index, values, True
        return x

    def _wrap(self, rows: Rows) -> Tensor:
        """A fake sparse tensor with no entries, which serves as a handle."""
        shape, like = (rows.size, *rows.values.shape[1:]), rows.values
        with self._context.paused(), self._context.program.fake_mode:
            index = torch.empty(1, 0, dtype=torch.int64, device=like.device)
            values = torch.empty(0, *shape[1:], dtype=like.dtype, device=like.device)
            handle: Any = torch.sparse_coo_tensor(index, values, shape, check_invariants=False)
        handle.amppass_rows = rows
        return handle

    def _rows(self, tensor: Any) -> Rows:
        if is_fake(tensor):
            return tensor.amppass_rows
        if id(tensor) not in self._lifted:
            self._lifted[id(tensor)] = tensor, self._lift(tensor)
        return self._lifted[id(tensor)][1]

    def _lift(self, tensor: Tensor) -> Rows:
        """The number of entries varies between calls, so a real tensor enters with all its rows."""
        source, guards, parts = self._tensors.touch(tensor).source, self._context.guards, []
        with self._context.paused():
            if tensor.sparse_dim() != 1:
                refuse(
                    f"{source.path} is sparse in more than its first dimension.",
                    "Use a dense tensor there.",
                )
            for part in (_all_indices, _all_values):
                held = guards.converted(source, f"{guards.constant(part)}({source})")
                parts.append(self._values.input_tensor(part(tensor), held))
        return Rows(parts[0], parts[1], len(tensor))

    def template(self, tensor: Tensor, previous: Any, gate: Gate | None) -> Template:
        return self._template(self._rows(tensor), previous, gate)

    def _template(self, rows: Rows, previous: Any, gate: Gate | None) -> Template:
        size = rows.size
        with self._recorder:
            safe = rows.safe_index, rows.safe_values
        index, values = map(self._values.read, safe)
        output = self._templates.output
        parts = output(index), output(gate(values, previous) if gate else values)
        shape = (size, *ir.val(values).shape[1:])
        return lambda call: torch.sparse_coo_tensor(
            parts[0](call)[None], parts[1](call), shape, check_invariants=False
        )

    def write_back(self) -> None:
        """Writes to the user's own sparse tensors. They change size, so the host makes them."""
        for tensor, rows in self._lifted.values():
            target = self._templates.plan(tensor)
            if rows.zeroed:
                self._effects.add(Tensor.zero_, target)
            if rows.changed:
                value = self._template(rows, None, None)
                self._effects.add(Tensor.copy_, target, value, when=When.NOT_SKIPPED)


def _all_indices(tensor: Tensor) -> Tensor:
    stored = _torch.sparse_indices(tensor)[0]
    return stored.new_full((len(tensor),), len(tensor)).index_put_([stored], stored)


def _all_values(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense()


class _SparseEmbedding(torch.autograd.Function):
    """Torch's own backward drops the padding rows, which makes a size depend on the data."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape, ctx.padding = weight.shape, options["padding_idx"]
        return F.embedding(indices, weight, **options | {"sparse": False})

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        index, size = ctx.saved_tensors[0].reshape(1, -1).long(), ctx.shape[0]
        if ctx.padding is not None:
            index = index.masked_fill(index == ctx.padding % size, size)
        values = grad.reshape(-1, ctx.shape[1])
        return None, torch.sparse_coo_tensor(index, values, ctx.shape, check_invariants=False), None
