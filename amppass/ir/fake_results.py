"""What an op gives for the fake values of its operands. The layers of a model ask alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, symbols
from amppass.ir.nodes import val

_READS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Unrepeatable(Exception):
    """What is known of a size that depends on data can grow from one call to the next."""


class FakeResults:
    """Equal calls share one result, so it must not be changed."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._shared: set[int] = set()
        # Kinds are numbered, since sympy is slow to hash.
        self._numbers: dict[Any, int] = {}
        # By the id of a fake value: its kind, and the value, so that the id stays its own.
        self._kinds: dict[int, tuple[Any, Any]] = {}

    def of(self, op: Any, args: Any, kwargs: Any, compute: Callable[..., Any]) -> Any:
        """`compute` is given the fake arguments and keywords."""
        if _may_read_data(op):
            fx.map_arg((args, kwargs), self._stop_sharing)
            return compute(*fx.map_arg((args, kwargs), val))
        try:
            key = op, torch.get_default_dtype(), self._kind((args, *kwargs.items()))
        except Unrepeatable:
            key = None
        if (known := self._results.get(key, self)) is not self:
            return known
        result = compute(*fx.map_arg((args, kwargs), val))
        leaves = _torch.pytree.tree_leaves(result)
        if key and not any(map(_depends_on_data, leaves)):
            self._results[key] = result
            self._shared.update(map(id, leaves))
        return result

    def kind_of_call(self, node: fx.Node) -> Any:
        """Equal for calls that differ only in which nodes they read. `x * x` is not `x * y`."""
        given, places = [], {each: place for place, each in enumerate(node.all_input_nodes)}
        fx.map_arg((node.args, node.kwargs), lambda each: given.append(places[each]))
        try:
            return node.target, self._kind((node, node.args, *node.kwargs.items())), *given
        except Unrepeatable:
            return node

    def kind_of_value(self, node: fx.Node) -> Any:
        try:
            return self._kind(node)
        except Unrepeatable:
            return node

    def _kind(self, arg: Any) -> Any:
        if isinstance(arg, (list, tuple)):
            return tuple(map(self._kind, arg))
        if not isinstance(arg, fx.Node):
            return kind_of(arg)
        if id(value := val(arg)) not in self._kinds:
            self._kinds[id(value)] = (
                self._numbers.setdefault(kind_of(value), len(self._numbers)),
                value,
            )
        return self._kinds[id(value)][0]

    def _stop_sharing(self, node: fx.Node) -> fx.Node:
        """Torch notes a count on the fake tensor itself, which would give two masks one count."""
        if isinstance(value := val(node), Tensor) and id(value) in self._shared:
            with _torch.DisableTorchFunction():
                node.meta["val"] = value.detach()
        return node


def _may_read_data(op: Any) -> bool:
    """A custom op need not say so."""
    is_custom = getattr(op, "namespace", "aten") not in ("aten", "prims", "amppass")
    return is_custom or not _READS_DATA.isdisjoint(getattr(op, "tags", ()))


def _depends_on_data(value: Any) -> bool:
    return isinstance(value, (Tensor, *symbols.SYMBOLIC)) and _torch.depends_on_data(value)


def kind_of(arg: Any) -> Any:
    """All of an argument that a fake result can depend on."""
    if isinstance(arg, (list, tuple)):
        return tuple(map(kind_of, arg))
    if isinstance(arg, Tensor):
        is_strided = arg.layout == torch.strided
        sizes = (*arg.shape, *((*arg.stride(), arg.storage_offset()) if is_strided else [id(arg)]))
        sizes = tuple(n if type(n) is int else kind_of(n) for n in sizes)
        return arg.dtype, arg.fake_device, sizes, arg.is_conj(), arg.is_neg()  # type: ignore[attr-defined]
    if isinstance(arg, symbols.SYMBOLIC):
        if arg.node.hint is None:
            raise Unrepeatable
        return type(arg), symbols.expression(arg)
    return type(arg), arg
