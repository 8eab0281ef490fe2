"""The profile function, which tells the walker what runs and refuses what cannot be followed."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
from types import FrameType
from typing import Any

from amppass.capture.base import (
    PROGRAM,
    Owner,
    Restart,
    cannot_follow,
    instructions_left,
    is_identity_test,
    names_in,
    owner,
    refuse,
    stack,
)
from amppass.capture.guards import Pending
from amppass.capture.opaque import BYSTANDERS, OUTSIDE
from amppass.capture.parts import Parts, Rule
from amppass.capture.rules.builtin_overrides import BuiltinOverrides
from amppass.capture.rules.caught_errors import CaughtErrors

_MACHINERY = (Owner.AMPPASS, Owner.TORCH)
_TRITON = "triton.runtime.jit"
# By the id of their code.
_ENVIRONMENT_METHODS = {
    id(method.__code__) for method in vars(type(os.environ)).values() if hasattr(method, "__code__")
}
# By the id of their code: these read every attribute of their first argument, and name none.
_READS_WHOLE_OBJECT = {
    id(function.__code__) for function in (copy.copy, copy.deepcopy, argparse.Namespace.__repr__)
}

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
_CHANGES_SETTING = "The step changes a global setting of torch.", OUTSIDE
# By module and name, each with the problem and what to do about it.
_REFUSED_FUNCTIONS: dict[tuple[str, str], tuple[str, str]] = {
    ("torch.optim.lbfgs", "step"): (
        "LBFGS decides from the loss how often to run the closure, so no one graph holds its step.",
        "Use another optimizer, or leave this step uncompiled.",
    ),
    (_TRITON, "run"): (
        "The step calls run() on a Triton kernel that amppass has not found in any variable.",
        "Launch it as kernel[grid](...).",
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


class ProfileHook(Rule):
    def __init__(self, parts: Parts, overrides: BuiltinOverrides) -> None:
        super().__init__(parts)
        self._reachable = parts.context.reachable
        self._overrides, self.caught = overrides, CaughtErrors()
        # By id: each code object that has run, and the shadows that it gets.
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}
        # Those among them that are ours, torch's or a bystander's, and get none.
        self._machinery: set[int] = set()
        self._shadowed: dict[str, Any] = {}
        self._import: tuple[FrameType, contextlib.ExitStack] | None = None
        self._has_whole_environment = self._has_imported = False

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        """It runs for every call in torch's Python too, so it must be quick to do nothing."""
        if self._import:
            if event == "return" and frame is self._import[0]:
                self._end_import()
        elif event == "call":
            if self._shadowed or id(frame.f_code) not in self._machinery:
                self._enter(frame)
                self._shadow_for(frame)
                if id(frame.f_code) not in self._machinery:
                    self.caught.watch(frame)
        elif event == "return" and (caller := frame.f_back):
            if self._shadowed or id(caller.f_code) not in self._machinery:
                self._shadow_for(caller)
            if self._reachable.has_pending:
                _find_tested_results(frame, caller, arg)
            if frame in self._parts.escalation.candidates:
                self._parts.escalation.note_return(frame)
        elif event == "c_call" and id(frame.f_code) not in self._machinery:
            self._check_c_call(frame, arg)

    def _check_c_call(self, frame: FrameType, function: Any) -> None:
        if owner(frame) not in _MACHINERY:
            self._parts.c_functions.check(frame, function)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if id(code) in _ENVIRONMENT_METHODS and not self._has_whole_environment:
            self._guard_environment(frame)
        if id(code) in _READS_WHOLE_OBJECT and self._context.is_tracing():
            with self._context.without_modes():
                self._walker.mention_on(frame.f_locals[code.co_varnames[0]], None)
        if code.co_name == "__getitem__" and frame.f_globals.get("__name__") == _TRITON:
            self._reach_kernel(frame.f_locals["self"])
        if id(code) in self._seen:
            if "__dict__" in code.co_names and owner(frame) is Owner.USER:  # of another object
                with self._context.without_modes():
                    self._walker.open_by_name(frame, names_in(code).opened)
            return
        kind, module = owner(frame), frame.f_globals.get("__name__", "")
        if code.co_name == "_find_and_load" and kind is Owner.STDLIB:
            # A lazy import runs once, and what it makes must be real.
            self._import, self._has_imported = (frame, contextlib.ExitStack()), True
            self._import[1].enter_context(self._context.without_modes())
            return
        for prefix, refusal in _REFUSED_PACKAGES.items():
            if module.startswith(prefix):
                refuse(*refusal)
        if (module, code.co_name) in _REFUSED_FUNCTIONS:
            refuse(*_REFUSED_FUNCTIONS[module, code.co_name])
        if (module, code.co_name) in _OPAQUE_FUNCTIONS:
            cannot_follow(_OPAQUE_FUNCTIONS[module, code.co_name], OUTSIDE, has_effect=True)
        if module in self._context.history.opaque_modules:
            self._parts.escalation.into_library(has_effect=False)
        if module == "torch.amp.grad_scaler" and code.co_name in _SCALER_METHODS:
            if frame.f_locals["self"].is_enabled():
                refuse("The step uses an enabled GradScaler.", _SCALER_CURE)
            return
        shadows: dict[str, Any] = {}
        is_bystander = module.startswith(BYSTANDERS)
        if kind is not Owner.AMPPASS and not is_bystander:
            names = names_in(code)
            self._shadow_for(None)
            with self._context.without_modes():
                self._walker.mention(frame, names, kind)
            frame.f_locals  # noqa: B018  refreshed, or Python writes the cells' old values back
            numeric = kind in PROGRAM or module.startswith(("torch.optim", "torch.nn"))
            if numeric or module == "dataclasses":
                shadows = self._overrides.wanted(frame, names, numeric)
        self._seen[id(code)] = code, shadows
        if (kind in _MACHINERY or (is_bystander and kind is not Owner.USER)) and not shadows:
            self._machinery.add(id(code))

    def _reach_kernel(self, kernel: Any) -> None:
        if self._context.is_tracing() and id(kernel) not in self._reachable.reached:
            if self._has_imported:
                raise Restart  # the next walk finds it in its module, and guards that slot
            with self._context.without_modes():
                self._reachable.visit(kernel, self._walker.pinned(kernel, "a Triton kernel"))

    def _guard_environment(self, frame: FrameType) -> None:
        """One variable at a time where that is enough, since Inductor and others set their own."""
        callers = (each for each in map(owner, stack(frame)) if each is not Owner.STDLIB)
        if next(callers, None) not in PROGRAM:
            return
        guards, key = self._context.guards, frame.f_locals.get("key")
        module = guards.constant(os)
        if frame.f_code.co_name == "__getitem__" and type(key) is str:
            now = guards.fetch(f"{module}.getenv({key!r})", f"os.environ[{key!r}]")
            guards.require_equal(now, os.getenv(key))
        else:
            self._has_whole_environment = True
            table = guards.fetch(f"{module}.environ._data", "os.environ")
            with self._context.without_modes():
                self._parts.containers.visit_dict(vars(os.environ)["_data"], table)

    def _shadow_for(self, frame: FrameType | None) -> None:
        wanted = self._seen.get(id(frame.f_code), (None, {}))[1] if frame else {}
        if wanted or self._shadowed:
            self._shadowed = wanted
            self._overrides.install(frame.f_globals if frame else {}, wanted)

    def close(self) -> None:
        self.caught.close()
        self._end_import()
        self._shadow_for(None)

    def _end_import(self) -> None:
        if self._import:
            self._import[1].close()
            self._import = None


def _find_tested_results(frame: FrameType, caller: FrameType, returned: Any) -> None:
    """`is None` has no hook, so each frame that ends is searched for a tested `Pending`."""
    names = names_in(frame.f_code).tested if owner(frame) in PROGRAM else ()
    found = [frame.f_locals.get(name) for name in names]
    if type(returned) is Pending and owner(caller) in PROGRAM:
        found += [returned] * is_identity_test(instructions_left(caller))
    for each in found:
        if type(each) is Pending:
            each.amppass_on_use()
