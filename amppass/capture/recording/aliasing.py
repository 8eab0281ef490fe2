"""Which node holds the current value of each tensor.

The graph is functional from the start. A tensor is a chain of views on a `Buffer`. An in-place op
gives the buffer a new node, and other views of it are made again when they are next read.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.capture.base import refuse
from amppass.capture.guards import Source
from amppass.capture.recording.context import TraceContext
from amppass.capture.recording.fakes import Fakes
from amppass.capture.recording.real_tensors import RealTensors
from amppass.capture.recording.subclasses import is_fake, needs_plain_tensor
from amppass.capture.recording.views import View, scatter


@dataclasses.dataclass(eq=False)
class Buffer:
    node: fx.Node
    # For the user's own memory: the graph input, the tensor and its slot.
    input: fx.Node | None = None
    real: Any = None
    source: Source | None = None
    zeroed: bool = False
    # It derives from a finished gradient, so it is the optimizer's business.
    after_gradient: bool = False
    # Each value that it has been given, in order.
    writes: list[fx.Node] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.start = self.node

    @property
    def is_written(self) -> bool:
        return self.input is not None and self.node is not self.input


@dataclasses.dataclass(eq=False)
class Alias:
    buffer: Buffer
    views: tuple[View, ...]
    node: fx.Node
    # The buffer's node from which `node` was made.
    made_from: fx.Node


class Values:
    def __init__(self, context: TraceContext, tensors: RealTensors) -> None:
        self._context, self._tensors, self._program = context, tensors, context.program
        self.fakes = Fakes(context.program)
        self._real: dict[int, Alias] = {}
        self._by_memory: dict[tuple[Any, ...], Buffer] = {}
        self.inputs: list[Buffer] = []
        # Whether a real tensor is torch's own scratch memory. `Distributed` registers this.
        self.is_bookkeeping: Callable[[Tensor], bool] = lambda _: False
        # Real tensors whose `.data` was assigned, with the buffer that each had before.
        self.rebound: dict[int, tuple[Tensor, Buffer]] = {}

    def alias(self, tensor: Any) -> Alias:
        tensor = self._tensors.local(tensor)
        if _torch.wrappers.is_wrapper(tensor):
            needs_plain_tensor(tensor)
        if not is_fake(tensor):
            if id(tensor) not in self._real:
                self._real[id(tensor)] = self._lift(tensor)
            return self._real[id(tensor)]
        if tensor.fake_mode is not self._program.fake_mode or not hasattr(tensor, "amppass_alias"):
            refuse(
                "The step uses a tensor that a cache kept from an earlier trace.",
                "Build the tensor before training, or keep it in an attribute or a dict.",
            )
        return tensor.amppass_alias

    def note_use(self, tensor: Tensor) -> None:
        """The step hands it to a wrapper's own code, which may read any of its parts."""
        if not is_fake(tensor):
            self._tensors.touch(tensor)
        if not _torch.wrappers.is_compound(tensor):
            self.alias(tensor)

    def _lift(self, tensor: Tensor) -> Alias:
        if self.is_bookkeeping(tensor):
            node = self._program.emit(ir.aten.zeros.default, list(tensor.shape), dtype=tensor.dtype)
            return Alias(Buffer(node, real=tensor), (), node, node)
        source = self._tensors.touch(tensor).source
        with self._context.paused():
            address = tensor.data_ptr() or -id(tensor)  # a compact tensor has none
            memory = (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride())
        buffer = self._by_memory.get(memory) if tensor.numel() else None
        if buffer and buffer.source:
            same = f"{source}.data_ptr() == {buffer.source}.data_ptr()"
            self._context.guards.require(same, f"{source.path} is no longer {buffer.source.path}")
        else:
            buffer = self._by_memory[memory] = self.add_input(tensor, source)
        return Alias(buffer, (), buffer.node, buffer.node)

    def input_tensor(self, tensor: Tensor, source: Source, value: Tensor | None = None) -> Tensor:
        """A fake tensor that the step holds in place of a real one."""
        buffer = self.add_input(tensor, source, value)
        fake = self._program.fake_like(ir.val(buffer.node))
        return self.bind(fake, Alias(buffer, (), buffer.node, buffer.node))

    def add_input(self, tensor: Tensor, source: Source, value: Tensor | None = None) -> Buffer:
        value = self._program.fake_like(tensor) if value is None else value
        node = self._program.add_input("input", value)
        self.inputs.append(Buffer(node, node, tensor, source))
        return self.inputs[-1]

    def read(self, tensor: Tensor) -> fx.Node:
        alias = self.alias(tensor)
        if alias.made_from is not alias.buffer.node:
            alias.node, alias.made_from = self._chain(alias)[-1], alias.buffer.node
        return alias.node

    def whole_input(self, tensor: Any) -> fx.Node | None:
        """The input whose memory a tensor that the step has used shares, if it is no view of it."""
        known = self._known_alias(tensor)
        return known.buffer.input if known and not known.views else None

    def buffer_of(self, tensor: Any) -> Buffer | None:
        """None if the step has not used the tensor."""
        known = self._known_alias(_torch.sharding.local_of(tensor))
        return known.buffer if known else None

    def _known_alias(self, tensor: Any) -> Alias | None:
        return getattr(tensor, "amppass_alias", None) or self._real.get(id(tensor))

    def _chain(self, alias: Alias) -> list[fx.Node]:
        nodes = [alias.buffer.node]
        for view in alias.views:
            nodes.append(self._program.emit(view.op, nodes[-1], *view.args, **view.kwargs))
        return nodes

    def write(self, tensor: Tensor, new: fx.Node) -> None:
        alias = self.alias(tensor)
        whole = new
        if alias.views:
            parents = self._chain(dataclasses.replace(alias, views=alias.views[:-1]))
            for view, parent in zip(reversed(alias.views), reversed(parents), strict=True):
                whole = scatter(self._program, view, parent, whole)
        alias.node, alias.made_from, alias.buffer.node = new, whole, whole
        alias.buffer.writes.append(whole)

    def tensor(self, node: fx.Node, like: Any = None) -> Tensor:
        """A new tensor for the step to hold, with the value of a node."""
        return self.bind(
            self.fakes.like(ir.val(node)) if like is None else like,
            Alias(Buffer(node), (), node, node),
        )

    def view(self, base: Tensor, view: View | None, result: Any) -> Tensor:
        """Make `result` a view of `base`, or a plain alias if `view` is None."""
        node, alias = self.read(base), self.alias(base)
        views = alias.views
        if view:
            node, views = (
                self._program.emit(view.op, node, *view.args, **view.kwargs),
                (*views, view),
            )
        return self.bind(result, Alias(alias.buffer, views, node, alias.buffer.node))

    def bind(self, tensor: Any, alias: Alias) -> Tensor:
        tensor.amppass_alias = alias
        return tensor

    def input_of(self, tensor: Tensor, lift: bool) -> fx.Node | None:
        """The node for what a real tensor held when the call began."""
        tensor = self._tensors.local(tensor)
        if _torch.wrappers.is_wrapper(tensor):
            return None
        if is_fake(tensor):
            return self.alias(tensor).buffer.input
        if id(tensor) in self.rebound:
            return self.rebound[id(tensor)][1].input
        return self.alias(tensor).buffer.input if lift or id(tensor) in self._real else None

    def was_zeroed(self, tensor: Tensor) -> bool:
        known = map(self._real.get, map(id, _torch.wrappers.plain_tensors(tensor)))
        return any(alias and alias.buffer.zeroed for alias in known)

    def is_abandoned(self, buffer: Buffer) -> bool:
        """Whether the tensor that an input came from has been given other `.data`."""
        alias = self._real.get(id(buffer.real))
        return alias is not None and (alias.buffer is not buffer or bool(alias.views))

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data = data`"""
        if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            refuse_conversion()
        if _torch.wrappers.is_wrapper(tensor):
            kind = type(tensor).__name__
            refuse(f"The step assigns the .data of a {kind}.", "Write into it with copy_().")
        self.read(data)
        alias = dataclasses.replace(self.alias(data))
        if is_fake(tensor):
            self.bind(tensor, alias)
        else:
            self.rebound.setdefault(id(tensor), (tensor, self.alias(tensor).buffer))
            self._real[id(tensor)] = alias

    def guard_sharing(self) -> None:
        """A write must not reach another input, in this call or in a later one."""
        written = [buffer for buffer in self.inputs if buffer.is_written]
        if not written:
            return
        by_storage = sorted(self.inputs, key=_extent)
        for _, group in itertools.groupby(by_storage, key=lambda buffer: _extent(buffer)[0]):
            for a, b in itertools.combinations(group, 2):
                if (a.is_written or b.is_written) and _extent(b)[1] < _extent(a)[2]:
                    changed = a if a.is_written else b
                    refuse(
                        f"{a.source and a.source.path} and {b.source and b.source.path} overlap "
                        "in memory, and the step writes to one of them.",
                        "Take one as a view of the other inside the step, or clone it.",
                        changed.node.meta["stack_trace"],
                    )
        others = [buffer for buffer in self.inputs if not buffer.is_written]
        guards = self._context.guards
        expected = _sharing([b.real for b in written], [b.real for b in others])
        lists = ", ".join(
            f"[{', '.join(str(b.source) for b in part)}]" for part in (written, others)
        )
        condition = f"{guards.constant(_sharing)}({lists}) == {expected}"
        ordered = [buffer.source for buffer in (*written, *others) if buffer.source]
        before = [_torch.storage_address(buffer.real) for buffer in (*written, *others)]
        reason = functools.partial(_change_of_sharing, [each.path for each in ordered], before)
        guards.require(condition, reason, Source(f"[{', '.join(map(str, ordered))}]", ""))


def refuse_conversion() -> NoReturn:
    refuse(
        "The step gives a tensor another shape, dtype or device, through .data or module.to().",
        "Do that once, before training.",
    )


def _sharing(written: list[Tensor], others: list[Tensor]) -> tuple[int, int]:
    storages = set(map(_torch.storage_address, written))
    return len(storages), len(storages.intersection(map(_torch.storage_address, others)))


def _change_of_sharing(paths: list[str], before: list[int], tensors: list[Tensor]) -> str:
    first_before: dict[int, int] = {}
    first_now: dict[int, int] = {}
    for index, (path, old, tensor) in enumerate(zip(paths, before, tensors, strict=True)):
        was = first_before.setdefault(old, index)
        now = first_now.setdefault(_torch.storage_address(tensor), index)
        if was != now:
            when = "now" if now < was else "no longer"
            return f"{paths[min(was, now)]} and {path} {when} share memory"
    return "the tensors that the step writes share memory differently"


def _extent(buffer: Buffer) -> tuple[int, int, int]:
    """The storage of an input, and the first and last byte that it covers."""
    tensor = buffer.real
    span = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.data_ptr()
    end = start + (span + 1) * tensor.element_size() * (tensor.numel() > 0)
    return _torch.storage_address(tensor), start, end


def same_layout(a: Tensor, b: Tensor) -> bool:
    equal = symbols.known_equal
    if (a.dtype, a.device) != (b.dtype, b.device) or not equal(tuple(a.shape), tuple(b.shape)):
        return False
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(equal(size, 1) or equal(left, right) for size, left, right in strides)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among some arguments, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found
