"""The profile function, which tells the walker what runs and refuses what cannot be followed."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import copy
import datetime
import io
import os
import random
import sys
import threading
from types import FrameType
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import (
    PROGRAM,
    Owner,
    Rules,
    cannot_follow,
    module_owner,
    names_in,
    owner,
    refuse,
    stack,
)
from amppass.capture.opaque import Escalation
from amppass.capture.recording import TraceContext
from amppass.capture.rules.builtin_overrides import BuiltinOverrides
from amppass.capture.state import Walker
from amppass.capture.symbolic import AS_A_FORMAT, TOKEN

_AFTER = "Wrap that call in amppass.host, which makes it after the graph, on real values."
_BEFORE = "Do that before the call, and pass the result as an argument."
_OUTSIDE = "Do that outside the step, or in an amppass.host function if the step needs no result."
# Modules written in C whose functions reach outside the process's Python state.
_IMPURE_MODULES = {
    "time": ("reads the clock or sleeps", _OUTSIDE),
    **dict.fromkeys(
        ("posix", "nt", "io", "_io", "_csv", "_sqlite3"), ("uses files or the system", _OUTSIDE)
    ),
    **dict.fromkeys(
        ("_socket", "select", "_posixsubprocess"), ("talks to another process", _AFTER)
    ),
}
_HARMLESS = set("fspath getpid _path_normpath _path_splitroot_ex cpu_count text_encoding".split())
_HARMLESS |= {"exc_info", "exception"}
# These open a file in C, where no hook sees it.
_FILE_READERS = ("fromfile", "from_file", "imread")
# These would pad or change the token in a string, and not the text that it stands for.
_TEXT_LAYOUT = set("ljust rjust center zfill expandtabs upper title swapcase".split())
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
# By the id of their code: these read every attribute of their first argument, and name none.
_READS_WHOLE_OBJECT = {
    id(function.__code__) for function in (copy.copy, copy.deepcopy, argparse.Namespace.__repr__)
}
_STATELESS = (contextvars.ContextVar, type(threading.Lock()), type(threading.RLock()))
# Modules that do their own business while the step runs, on the first call alone.
_BYSTANDERS = (
    "importlib",
    "_frozen_importlib",
    "warnings",
    "_py_warnings",
    "linecache",
    "sympy",
    "torch.fx.experimental",
    _torch.SYMPY_MODULE,
    "logging",
    "torch.distributed.tensor",
    "torch.distributed.device_mesh",
)

# By the start of a module's name.
_REFUSED_PACKAGES = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": (
        "The step uses FSDP1 (FullyShardedDataParallel), which amppass cannot compile.",
        "Use FSDP2: torch.distributed.fsdp.fully_shard.",
    ),
    "torch.distributed.pipelining": (
        "The step runs a pipeline schedule, which amppass cannot compile.",
        "Use fully_shard or tensor parallelism, or leave this step uncompiled.",
    ),
}
_SCALER_METHODS = ("scale", "unscale_", "step", "update")
_SCALER_CURE = """amppass scales the loss itself. Delete the scaler, and rewrite its lines:
    scaler.scale(loss).backward()  ->  loss.backward()
    scaler.unscale_(optimizer)     ->  (delete)
    scaler.step(optimizer)         ->  optimizer.step()
    scaler.update()                ->  (delete)"""
_SEEDS = "The step seeds torch's random generator.", "Seed it before the call."
_CHANGES_SETTING = "The step changes a global setting of torch.", _OUTSIDE
# By module and name, each with the problem and what to do about it.
_REFUSED_FUNCTIONS: dict[tuple[str, str], tuple[str, str]] = {
    ("torch.optim.lbfgs", "step"): (
        "LBFGS decides from the loss how often to run the closure, so no one graph holds its step.",
        "Use another optimizer, or leave this step uncompiled.",
    ),
    ("triton.runtime.jit", "run"): (
        "The step launches a Triton kernel, which cannot run on the fake tensors of a trace.",
        "Wrap the launch in torch.library.custom_op, or use the plain PyTorch form.",
    ),
    ("torch.random", "seed"): _SEEDS,
    ("torch.random", "manual_seed"): _SEEDS,
    ("torch.cuda.random", "seed"): _SEEDS,
    ("torch.cuda.random", "manual_seed"): _SEEDS,
    ("torch.cuda.random", "manual_seed_all"): _SEEDS,
    ("torch", "set_default_dtype"): _CHANGES_SETTING,
    ("torch", "set_default_device"): _CHANGES_SETTING,
    ("torch", "set_float32_matmul_precision"): _CHANGES_SETTING,
}
_USES_FILE, _MEASURES = "The step saves or loads a file.", "The step measures the device."
# The hook cannot see what these do, so they make a call around them opaque, or else are refused.
_OPAQUE_FUNCTIONS = {
    ("torch.serialization", "save"): _USES_FILE,
    ("torch.serialization", "load"): _USES_FILE,
    ("torch.utils.tensorboard.writer", "_get_file_writer"): _USES_FILE,
    ("torch.cuda.memory", "memory_stats_as_nested_dict"): _MEASURES,
    ("torch.cuda.streams", "record"): _MEASURES,
    ("unittest.mock", "__call__"): "The step calls a mock.",
    ("threading", "start"): "The step starts a thread.",
}


class ProfileHook:
    def __init__(
        self,
        context: TraceContext,
        walker: Walker,
        overrides: BuiltinOverrides,
        escalation: Escalation,
    ) -> None:
        self._escalation = escalation
        self._context, self._reachable = context, context.reachable
        self._walker, self._overrides = walker, overrides
        # By id: each code object that has run, and the shadows that it gets.
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._shadowed: dict[str, Any] = {}
        self._import: tuple[FrameType, contextlib.ExitStack] | None = None

    def register(self, rules: Rules) -> None:
        rules.check_builtin = self._check_builtin

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._import:
            if event == "return" and frame is self._import[0]:
                self._end_import()
        elif event == "call":
            self._enter(frame)
            self._shadow_for(frame)
        elif event == "return" and frame.f_back:
            self._shadow_for(frame.f_back)
            if frame in self._escalation.candidates:
                self._escalation.note_return(frame)
        elif event == "c_call" and owner(frame) not in (Owner.AMPPASS, Owner.TORCH):
            self._check_builtin(frame, arg)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is _READS_ENVIRONMENT and not self._reachable.source_of(os.environ):
            self._guard_variable(frame)
        if id(code) in _READS_WHOLE_OBJECT and self._context.is_tracing():
            with self._context.without_modes():
                self._walker.mention_on(frame.f_locals[code.co_varnames[0]], None)
        if id(code) in self._seen:
            if "__dict__" in code.co_names and owner(frame) is Owner.USER:  # of another object
                with self._context.without_modes():
                    self._walker.open_by_name(frame, names_in(code).opened)
            return
        kind, module = owner(frame), frame.f_globals.get("__name__", "")
        if code.co_name == "_find_and_load" and kind is Owner.STDLIB:
            # A lazy import runs once, and what it makes must be real.
            self._import = frame, contextlib.ExitStack()
            self._import[1].enter_context(self._context.without_modes())
            return
        for prefix, refusal in _REFUSED_PACKAGES.items():
            if module.startswith(prefix):
                refuse(*refusal)
        if (module, code.co_name) in _REFUSED_FUNCTIONS:
            refuse(*_REFUSED_FUNCTIONS[module, code.co_name])
        if (module, code.co_name) in _OPAQUE_FUNCTIONS:
            cannot_follow(_OPAQUE_FUNCTIONS[module, code.co_name], _OUTSIDE, has_effect=True)
        if module in self._context.history.opaque_modules:
            self._escalation.into_library(has_effect=False)
        if module == "torch.amp.grad_scaler" and code.co_name in _SCALER_METHODS:
            if frame.f_locals["self"].is_enabled():
                refuse("The step uses an enabled GradScaler.", _SCALER_CURE)
            return
        shadows: dict[str, Any] = {}
        if kind is not Owner.AMPPASS and not module.startswith(_BYSTANDERS):
            names = names_in(code)
            self._shadow_for(None)
            with self._context.without_modes():
                self._walker.mention(frame, names, kind)
            frame.f_locals  # noqa: B018  refreshed, or Python writes the cells' old values back
            numeric = kind in PROGRAM or module.startswith(("torch.optim", "torch.nn"))
            if numeric or module == "dataclasses":
                shadows = self._overrides.wanted(frame, names, numeric)
        self._seen[id(code)] = code, shadows

    def _guard_variable(self, frame: FrameType) -> None:
        """The program may read the environment through the standard library, as with `getenv`."""
        callers = (each for each in map(owner, stack(frame)) if each is not Owner.STDLIB)
        if next(callers, None) in PROGRAM and type(key := frame.f_locals["key"]) is str:
            guards = self._context.guards
            now = guards.fetch(f"{guards.constant(os)}.getenv({key!r})", f"os.environ[{key!r}]")
            guards.require_equal(now, os.getenv(key))

    def _shadow_for(self, frame: FrameType | None) -> None:
        wanted = self._seen.get(id(frame.f_code), (None, {}))[1] if frame else {}
        if wanted or self._shadowed:
            self._shadowed = wanted
            self._overrides.install(frame.f_globals if frame else {}, wanted)

    def close(self) -> None:
        self._end_import()
        self._shadow_for(None)

    def _end_import(self) -> None:
        if self._import:
            self._import[1].close()
            self._import = None

    def _check_builtin(self, frame: FrameType, function: Any) -> None:
        """Raising here keeps the function from running."""
        if owner(frame) in PROGRAM:
            self._escalation.builtin = frame, frame.f_lasti, function
        if owner(frame) is Owner.USER and _may_have_state(function):
            self._escalation.try_builtin(function, has_effect=True)
        problem = self._problem(function)
        # A trace that is given up would never release the lock.
        takes_lock = function.__name__ == "acquire"
        if problem is None and not takes_lock:
            return
        for caller in stack(frame):
            if caller.f_globals.get("__name__", "").startswith(_BYSTANDERS):
                return
            if owner(caller) is not Owner.STDLIB:
                if owner(caller) in PROGRAM and problem:
                    action = f"The step {problem[0]} ({function.__qualname__})."
                    cannot_follow(action, problem[1], has_effect=True)
                elif owner(caller) in PROGRAM:
                    self._escalation.into_library(has_effect=True)
                return

    def _problem(self, function: Any) -> tuple[str, str] | None:
        holder, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        kind = type(holder)
        if name in _FILE_READERS:
            return _IMPURE_MODULES["io"]
        if kind is str and name in _TEXT_LAYOUT and TOKEN.search(str(holder)):
            return "lays out a string that holds a value from the graph", AS_A_FORMAT
        if kind is type(sys):
            if name in ("print", "input", "breakpoint"):
                return "uses the terminal", _AFTER
            return None if name in _HARMLESS else _IMPURE_MODULES.get(holder.__name__)  # type: ignore[union-attr]
        if issubclass(kind, random.Random):
            return "draws from Python's random generator", _BEFORE
        if holder is datetime.datetime or holder is datetime.date:
            return _IMPURE_MODULES["time"] if name in ("now", "utcnow", "today") else None
        sealed = self._reachable.sealed.get(id(holder))
        if issubclass(kind, io.IOBase) and holder in (sys.stdout, sys.stderr):
            return "uses a file", _AFTER
        if issubclass(kind, torch.Generator):
            return "reads or sets the state of a generator", _OUTSIDE
        if sealed and not issubclass(kind, _STATELESS):
            return f"calls into {sealed.path}, whose state amppass cannot see", _OUTSIDE
        return None


def _may_have_state(function: Any) -> bool:
    """Of a module's function in C. With no arguments, it can only read or change some state."""
    module, name = str(function.__module__), function.__name__
    if function.__module__ is None or name in _HARMLESS or module.startswith("numpy"):
        return False
    return module_owner(module) in PROGRAM or function.__text_signature__ == "($module, /)"
