"""Where each op comes from: its source lines, its modules, and whether it must stay in fp32."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from amppass import _torch, ir
from amppass.capture.base import (
    PROGRAM,
    Owner,
    describe,
    innermost_line,
    names_in,
    owner,
    receiver_of,
    stack,
)
from amppass.capture.guards import Source
from amppass.capture.recording.keep_fp32 import KeepFp32
from amppass.ir.notes import Phase
from amppass.options import Options


@dataclasses.dataclass
class Origin:
    lines: str = ""
    modules: tuple[nn.Module, ...] = ()
    # The modules around the checkpoint that the op is in.
    checkpoint_callers: tuple[nn.Module, ...] = ()
    recomputed: bool = False
    fp32_reason: str | None = None
    in_optimizer: bool = False
    # The op belongs to a derivative formula, with no code of the program above the engine.
    in_formula: bool = False
    # Stands for an op of the forward, and is the same for the ops of its derivative.
    forward_op: int = dataclasses.field(default_factory=itertools.count().__next__)


class Provenance:
    def __init__(
        self, definition: str, options: Options, modules: list[tuple[nn.Module, Source]]
    ) -> None:
        self._definition, self.keep = definition, KeepFp32(options.keep_fp32, modules)
        self._has_window, casts = options.accumulation_steps > 1, options.dtype != torch.float32
        # What the step believes of autocast, by device type. The real one stays off.
        self.autocast: dict[str, bool] = collections.defaultdict(lambda: casts)
        self._casts = casts
        # The torch function that is running: `linear`, while its `addmm` is recorded.
        self.function_name = ""
        self._by_autograd_node: dict[int, Origin] = {}
        self._stacks: dict[Any, dict[str, Any]] = {}  # shared, since there are thousands of nodes
        # The origin of the op that is being recorded.
        self.now = Origin()
        # The phase of what runs outside the autograd engine.
        self.phase: Phase = "forward"
        # For the running op: the note `view`.
        self.view: Callable[[], str | None] = lambda: None
        # By id: objects of any class whose methods write gradients into parameters.
        self.updaters: dict[int, Any] = {}
        # For each method that has run ops: its object, and the attributes that it assigns.
        self._keepers: dict[tuple[int, int], tuple[Any, set[str]]] = {}

    def meta(self, op: Any, device: torch.device | None) -> dict[str, Any]:
        """The meta of the nodes for an op that is being called now."""
        node = _torch.current_autograd_node()
        origin = self.now = self._from_frames(in_backward=node is not None)
        view = None if node else self.view()
        origin.in_optimizer |= view is not None
        if node and not origin.in_optimizer:
            self._inherit(origin, self._by_autograd_node.get(_torch.sequence_number(node)))
        if self._casts and device and not origin.in_formula and not self.autocast[device.type]:
            origin.fp32_reason = "autocast is switched off here"
        names = (_torch.op_name(op), self.function_name)
        origin.fp32_reason = origin.fp32_reason or self.keep.reason(names, origin.modules)
        if op is not None:
            # Autograd makes an op's backward node just before the op is dispatched.
            self._by_autograd_node.setdefault(_torch.newest_autograd_node(), origin)
        named = tuple((self.keep.name(module), type(module)) for module in origin.modules)
        meta: dict[str, Any] = {
            "stack_trace": sys.intern(origin.lines),
            "nn_module_stack": self._stacks.setdefault(named, {pair[0]: pair for pair in named}),
        }
        notes = ir.notes(meta)
        self.phase = "update" if node else "forward" if origin.modules else self.phase
        notes.phase, notes.forward_op = "backward" if node else self.phase, origin.forward_op
        if node and not origin.recomputed:
            notes.derivative = sys.intern(node.name())
        if self._has_window and not (origin.in_formula or origin.in_optimizer):
            notes.keeper = self._keeper()
        if view:
            notes.view = view
        if origin.recomputed:
            notes.recomputed = True
        if origin.fp32_reason:
            notes.keep_fp32 = origin.fp32_reason
        return meta

    def _from_frames(self, in_backward: bool) -> Origin:
        origin, lines, modules = Origin(), [], []
        in_checkpoint = None  # how many of the modules are
        for frame in stack():
            code = frame.f_code
            if in_backward and code.co_name == _torch.ENGINE_ENTRY:
                break
            if code is _torch.MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif frame.f_globals is vars(checkpoint):
                in_checkpoint = len(modules)
            elif code.co_name == "step":
                origin.in_optimizer |= isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
            if owner(frame) in PROGRAM:
                lines.append(describe(frame))
        origin.in_formula = in_backward and not (lines or modules or origin.in_optimizer)
        origin.lines, origin.modules = "".join(reversed(lines)), tuple(reversed(modules))
        if in_checkpoint is not None:
            origin.checkpoint_callers = tuple(reversed(modules[in_checkpoint:]))
            origin.recomputed, origin.in_formula = in_backward, False
        origin.lines = origin.lines or innermost_line() or self._definition
        return origin

    def _inherit(self, origin: Origin, forward: Origin | None) -> None:
        if forward is None:
            return
        if origin.in_formula:
            origin.lines = forward.lines
        if not origin.recomputed:
            origin.forward_op = forward.forward_op
        if origin.recomputed:
            origin.modules = forward.checkpoint_callers + origin.modules
        else:
            origin.modules, origin.fp32_reason = forward.modules, forward.fp32_reason

    def note_update(self) -> None:
        """A parameter is being updated. A method that does nothing else is an optimizer's."""
        frames = [frame for frame in stack() if owner(frame) in PROGRAM]
        holder = receiver_of(frames[0]) if frames and not self.now.in_optimizer else None
        if not isinstance(holder, nn.Module) and _methods_of_helper(holder, frames):
            self.updaters[id(holder)] = holder

    def _keeper(self) -> tuple[int, int] | None:
        """By id: the object and its outermost method that run this op, unless the object trains."""
        frames = [frame for frame in stack() if owner(frame) not in (Owner.AMPPASS, Owner.STDLIB)]
        receivers = (x for x in map(receiver_of, frames) if not issubclass(type(x), Tensor))
        holder = next((x for x in receivers if x is not None), None)
        if not (methods := _methods_of_helper(holder, frames)):
            return None
        key = id(holder), id(methods[-1].f_code)
        _, assigned = self._keepers.setdefault(key, (holder, set()))
        assigned.update(*(names_in(frame.f_code).stored for frame in methods))
        return key

    def counters_of(self, keepers: set[Any]) -> set[tuple[int, str]]:
        """The attributes that these methods assign, each with the id of what holds it."""
        return {
            (id(holder), name)
            for keeper, names in map(self._keepers.__getitem__, keepers)
            for holder in (keeper, getattr(keeper, "__dict__", keeper))
            for name in names
        }


def _methods_of_helper(holder: Any, frames: list[FrameType]) -> list[FrameType]:
    """The frames of an object's methods, or none if it runs the step or a backward pass."""
    methods = [frame for frame in frames if holder is not None and receiver_of(frame) is holder]
    trains = any(frame is frames[-1] or "backward" in frame.f_code.co_names for frame in methods)
    return [] if trains else methods
