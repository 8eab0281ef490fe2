"""Chooses the call that becomes opaque when capture meets code that it cannot follow.

The model's and the user's own code stay in the graph as far as they can. So the first choice is the
call by which that code has entered a library, the next is the function written in C that it has
called, and the last are the functions around it, from the inside out. The trace then starts over.
A torch function that fails on fake tensors becomes a call of its real kernel.
"""

from __future__ import annotations

import builtins
import inspect
import io
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from amppass import _torch
from amppass.capture.base import (
    PROGRAM,
    Journal,
    Key,
    Owner,
    innermost_line,
    owner,
    receiver_of,
    stack,
)
from amppass.capture.opaque.sites import Site
from amppass.capture.recording import TraceContext
from amppass.capture.state import is_followed

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TRAINED = (nn.Module, torch.optim.Optimizer, torch.autograd.Function)
_OPERATORS = ("__matmul__", "__rmatmul__")
_AUTOGRAD = ("backward", "grad", "register_hook", "retain_grad")
_NOWHERE = "", ""
_STREAMS = ("stdout", "stderr", "stdin")


def name_of(function: Any) -> str:
    """What a function goes by among the opaque ones, however the step reaches it."""
    code = function if type(function) is CodeType else getattr(function, "__code__", None)
    if code:
        return f"{code.co_name} of {code.co_filename}:{code.co_firstlineno}"
    return f"{function.__qualname__} of {function.__module__}"


class Escalation:
    def __init__(self, context: TraceContext, journal: Journal) -> None:
        self._context, self._journal, self._history = context, journal, context.history
        # Each opaque call of this trace so far, with the frames that it was made in.
        self._made: list[tuple[Key, list[FrameType]]] = []
        # The last function written in C that the program has called, and from where.
        self.builtin: tuple[FrameType, int, Any] | None = None
        # Calls that could end a run of retraces, the best first, and whether each has returned.
        self.candidates: dict[FrameType, bool] = {}
        self._last_resort = _NOWHERE
        # The last error of a torch function, and where that was called.
        self._failure: tuple[Exception, tuple[str, str]] | None = None

    def forget_frames(self) -> None:
        """They hold the trace's autograd graph, and through that the user's parameters."""
        self._made, self.builtin, self.candidates, self._failure = [], None, {}, None

    def note_call(self, key: Key) -> None:
        self._made.append((key, list(stack())))

    def into_library(self, has_effect: bool) -> None:
        """Start over if the running code is a library's, and the call into that can be opaque."""
        with self._context.without_modes():
            for frame in reversed(_split(stack(), _is_own)[0]):
                if not _is_given_a_model(frame):
                    self._try(frame, has_effect)

    def avoid_retraces(self) -> None:
        """The trace can go on, so it watches which of the calls around this line need a gradient.

        An augmentation is made of modules without parameters, and is opaque as a whole.
        """
        if self.candidates:
            return
        self._context.rules.leave_optimizer("It takes another path in nearly every call.", False)
        with self._context.without_modes():
            inside, around = _split(stack(), _is_own_or_trains)
            frames = [f for f in (*reversed(inside), *around) if owner(f) is not Owner.TORCH]
            self.candidates = {f: False for f in frames if not _may_need_gradient(f)}
        self._last_resort = self._kernel_here()
        self._choose()

    def note_gradient(self) -> None:
        for frame in stack():
            self.candidates.pop(frame, None)
        self._choose()

    def note_return(self, frame: FrameType) -> None:
        self.candidates[frame] = True
        self._choose()

    def _choose(self) -> None:
        for frame, has_returned in list(self.candidates.items()):
            if not has_returned:
                return
            del self.candidates[frame]
            with self._context.without_modes():
                self._try(frame, has_effect=False)
        self._try_real_kernel(self._last_resort)

    def escalate(self, frames: Iterable[FrameType], has_effect: bool) -> None:
        """Start over with one of these calls opaque. Returns if none of them can be."""
        with self._context.without_modes():
            self._escalate(list(frames), has_effect)

    def _escalate(self, frames: list[FrameType], has_effect: bool) -> None:
        inside, around = _split(frames, _is_own)
        # A call that turns out to need a gradient has run once too often, so the likely ones wait.
        likely = list(filter(_is_given_a_model, inside))
        for frame in reversed(inside):
            if frame not in likely:
                self._try(frame, has_effect)
        if (
            self.builtin
            and self.builtin[0] in frames
            and self.builtin[0].f_lasti == self.builtin[1]
        ):
            self.try_builtin(self.builtin[2], has_effect)
        for frame in reversed(likely):
            self._try(frame, has_effect)
        for frame in around:
            if name_of(frame.f_code) in self._history.transparent or _may_need_gradient(frame):
                return  # what needs its gradient needs that of its callers too
            if owner(frame) in PROGRAM:
                self._try(frame, has_effect)

    def _try(self, frame: FrameType, has_effect: bool) -> None:
        code, receiver = frame.f_code, receiver_of(frame)
        source = None if receiver is None else self._context.reachable.source_of(receiver)
        # A progress bar's methods share its state, so either all of them are traced or none is.
        is_object = source and has_effect and not _is_own(frame)
        name = source.path if source and is_object else name_of(code)
        if not self._is_untried(name) or _may_need_gradient(frame):
            return
        made = [key for key, frames in self._made if frame in frames]
        made = [key for key in made if key in self._journal.entries]
        repeated = self._journal.since(made[0]) if made else []
        if all(self._journal.entries[key].is_repeatable for key in repeated):
            self._journal.forget(repeated)
            if not is_object and owner(frame) not in PROGRAM:
                self._note_homes(name, frame.f_globals["__name__"], type(receiver).__mro__)
            self._history.make_opaque(name, has_effect)

    def try_builtin(self, function: Any, has_effect: bool) -> None:
        """Start over with a function in C opaque, unless it is Python's own or torch's."""
        holder = getattr(function, "__self__", None)
        source = self._context.reachable.source_of(holder)
        if source and type(holder) is not types.ModuleType:
            name = source.path
        elif isinstance(holder, io.IOBase):
            name = next((f"sys.{n}" for n in _STREAMS if getattr(sys, n) is holder), "")
        elif holder is builtins or str(function.__module__).startswith("torch"):
            name = ""
        else:
            name = name_of(function)
            self._note_homes(name, str(function.__module__), ())
        if name and self._is_untried(name):
            self._history.make_opaque(name, has_effect)

    def torch_call(self) -> tuple[str, str]:
        """The running torch function, by its name and its line."""
        return self._context.provenance.function_name, innermost_line()

    def note_failure(self, error: Exception) -> None:
        if not self._failure or self._failure[0] is not error:
            self._failure = error, self.torch_call()

    def use_real_kernel(self, error: BaseException | None = None) -> None:
        """For the torch function that is running, or for the one that has raised this error."""
        if error is None:
            self._try_real_kernel(self._kernel_here())
        elif self._failure and self._failure[0] is error:
            frames = traceback.walk_tb(error.__traceback__)
            if all(frame.f_code is not Site.outcome.__code__ for frame, _ in frames):
                self._try_real_kernel(self._failure[1])

    def _kernel_here(self) -> tuple[str, str]:
        return _NOWHERE if _torch.current_autograd_node() else self.torch_call()

    def _try_real_kernel(self, place: tuple[str, str]) -> None:
        name, op = place[0], getattr(torch.ops.aten, place[0], None) if place[0] else None
        has_result = name in _OPERATORS or not (name.endswith("_") or name in _AUTOGRAD)
        # A real kernel would give the step a copy.
        is_view = op and any(getattr(op, overload).is_view for overload in op.overloads())
        if name and has_result and not is_view and place not in self._history.real_kernels:
            self._history.use_real_kernel(place)

    def _is_untried(self, name: str) -> bool:
        return name not in self._history.opaque and name not in self._history.transparent

    def _note_homes(self, name: str, module: str, classes: Iterable[type]) -> None:
        """The walk does not enter the standard library or torch, so their functions get patches."""
        packages = itertools.accumulate(module.split("."), "{}.{}".format)
        reached = (value for value, _, _ in self._context.reachable.reached.values())
        found = (builtins, *map(sys.modules.get, packages), *reached)
        modules = [
            each for each in found if type(each) is types.ModuleType and not is_followed(each)
        ]
        for holder in (*modules, *classes):
            for key, value in list(vars(holder).items()):
                is_function = type(value) in (types.FunctionType, types.BuiltinFunctionType)
                if is_function and name_of(value) == name:
                    self._history.homes[holder, key] = name


def _split(
    frames: Iterable[FrameType], is_own: Callable[[FrameType], bool]
) -> tuple[list[FrameType], list[FrameType]]:
    """The calls inside the innermost own code, and the others but for the step itself."""
    calls = [frame for frame in frames if _is_a_call(frame)]
    count = next((i for i, frame in enumerate(calls) if is_own(frame)), len(calls))
    step = next((frame for frame in reversed(calls) if owner(frame) in PROGRAM), None)
    end = calls.index(step) if step else 0
    return calls[: min(count, end)], calls[count:end]


def _is_a_call(frame: FrameType) -> bool:
    """Whether the program has called this function, or had a library call it."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    is_inlined = code.co_name.startswith("<") and code.co_name != "<lambda>"
    # `contextlib` only resumes a generator, and our own code runs through it too.
    if is_inlined or code.co_flags & _SUSPENDS or module in (*_torch.CALL_PLUMBING, "contextlib"):
        return False
    owners = (each for each in map(owner, stack(frame)) if each not in (Owner.TORCH, Owner.STDLIB))
    return next(owners, None) in PROGRAM


def _is_own(frame: FrameType) -> bool:
    """Whether it is the user's code, or that of a model or an optimizer."""
    if frame.f_code.co_filename != "<string>" and owner(frame) is Owner.USER:
        return True
    return issubclass(type(receiver_of(frame)), _TRAINED)


def _is_own_or_trains(frame: FrameType) -> bool:
    receiver = receiver_of(frame)
    if owner(frame) is Owner.PACKAGE and issubclass(type(receiver), nn.Module):
        return next(receiver.parameters(), None) is not None
    return _is_own(frame)


def _is_given_a_model(frame: FrameType) -> bool:
    held = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
    modules = (x for each in held for x in each if issubclass(type(x), nn.Module))
    return torch.is_grad_enabled() and any(p.requires_grad for m in modules for p in m.parameters())


def _may_need_gradient(frame: FrameType) -> bool:
    """What can be told without running it. A call is watched as well, when it is first made."""
    code, receiver = frame.f_code, receiver_of(frame)
    if "backward" in code.co_names or issubclass(type(receiver), torch.optim.Optimizer):
        return True
    if not torch.is_grad_enabled():
        return False
    if code.co_name == "forward" and issubclass(type(receiver), nn.Module):
        return any(parameter.requires_grad for parameter in receiver.parameters())
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    made = (value for name, value in frame.f_locals.items() if name not in given)
    return any(issubclass(type(value), Tensor) and value.grad_fn is not None for value in made)
