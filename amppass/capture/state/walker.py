"""Finds the Python state that a step can reach, and guards it.

The walk starts at the function and its arguments. It enters every item of a container, but only
those attributes and globals whose names are mentioned by code that runs. `mention` is told of each
code object before it runs, so a slot is always seen before the step can read or assign it.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import gc
import inspect
import math
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from amppass import _torch
from amppass.capture.base import (
    PROGRAM,
    Names,
    Owner,
    describe_line,
    file_owner,
    module_owner,
    names_in,
)
from amppass.capture.guards import Source
from amppass.capture.recording import TraceContext
from amppass.capture.state.blind_reads import BlindReads
from amppass.capture.state.fixed_slots import FixedSlots
from amppass.capture.state.reads import Reads
from amppass.capture.state.snapshots import (
    MISSING,
    ClassSnapshot,
    DictSnapshot,
    FieldSnapshot,
    GlobalsSnapshot,
    HooksSnapshot,
    Snapshot,
)
from amppass.capture.symbolic import with_formats

_IMPORTERS = ("sys", "importlib", "import_module", "__import__")
_IMMUTABLE_TYPE = 1 << 8  # among the flags of a class


@functools.lru_cache(maxsize=4096)
def _has_library_base(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in (object, types.SimpleNamespace))
    return any(module_owner(base.__module__) in (Owner.TORCH, Owner.STDLIB) for base in bases)


class Walker:
    def __init__(self, context: TraceContext) -> None:
        self._context, self._reachable, self._guards = context, context.reachable, context.guards
        self.snapshots: dict[Any, Snapshot] = {}
        # The names of the program's code apply to any object. Those of torch and the standard
        # library apply to objects of their own classes alone.
        self._program_names = {"__wrapped__", "__call__"}
        self._all_names = set(self._program_names)
        self._global_names: set[str] = set()
        self._stored: dict[bool, set[str]] = {True: set(), False: set()}  # by in_program
        self._opened: set[str] = set()
        self._waiting: dict[tuple[bool, str], list[Snapshot]] = collections.defaultdict(list)
        self._entered: set[tuple[int, str]] = set()
        self._attributes: dict[int, list[Snapshot]] = collections.defaultdict(list)
        self._named: list[tuple[Snapshot, bool]] = []
        self._instances: list[tuple[Snapshot, bool]] = []
        self._ran: set[int] = set()
        # Unless the step looks into closures, only a function that runs can read its own.
        self._reads_closures = False
        # The snapshots whose attributes the step may go through, in their order.
        self._listed: set[int] = set()
        self.program_code: list[types.CodeType] = []
        self._closures: dict[int, list[tuple[Any, Source]]] = collections.defaultdict(list)
        # The code of each function that has been reached, or that running code can define.
        self._known_code: set[int] = set()
        self.fixed_slots, self.reads = FixedSlots(context), Reads(context)
        self.blind_reads = BlindReads(context.history, self)
        # The program has a format that can give a string a width.
        self.may_pad = False

    def mention(self, frame: types.FrameType, names: Names, owner: Owner) -> None:
        """Reach all that the code of this frame may use."""
        code, in_program = frame.f_code, owner in PROGRAM
        self._stored[in_program].update(names.stored)
        self.reads.mention(names, owner)
        self._ran.add(id(code))
        self._known_code.update(map(id, code.co_consts))
        self.program_code += [code] if in_program else []
        self.may_pad |= in_program and names.pads
        if owner is Owner.USER:
            self._mention_by_user(frame, names)
        self._reads_closures |= owner is Owner.USER and "__closure__" in names.attributes
        for key in list(self._closures) if self._reads_closures else [id(code)]:
            for function, source in self._closures.pop(key, ()):
                self._enter_closure(function, source)
        self.mention_attributes(names.attributes, in_program)
        if in_program:
            self._mention_stores(names.stored)
        hooks = {name for name in names.globals if name.startswith(_torch.GLOBAL_HOOK_PREFIX)}
        used = names.globals | names.stored if in_program else hooks
        self._global_names.update(used)
        if used:
            snapshot = self._globals(frame.f_globals, "")
            by_string = names.attributes if in_program and "globals" in names.globals else set()
            for name in sorted(used | by_string):
                self.enter(snapshot, name)
        if owner is Owner.TORCH and frame.f_globals.get("math") is math and "math" in names.globals:
            self._reachable.visit(math, self.pinned(math, "math"))
            self.mention_attributes(names.attributes.intersection(vars(math)))
        if in_program:
            imports = set(names.imports)
            added = names.globals.intersection(vars(builtins)).difference(frame.f_globals)
            if added := {name for name in added if _is_setting(name, vars(builtins)[name])}:
                imports.add("builtins")
                self.mention_attributes(added)
            if owner is Owner.USER and not names.globals.isdisjoint(_IMPORTERS):
                imports |= {*names.attributes, frame.f_globals.get("__name__", "")}
            for module in filter(None, map(sys.modules.get, sorted(imports))):
                self._reachable.visit(module, self.pinned(module, module.__name__))
            self.open_by_name(frame, names.opened)

    def _mention_by_user(self, frame: types.FrameType, names: Names) -> None:
        code, used = frame.f_code, names.attributes | names.globals
        self.fixed_slots.mention(names.attributes)
        if set(code.co_freevars) - {"__class__"} and id(code) not in self._known_code:
            # Torch or Python has called it, and only the collector knows of its function.
            for found in gc.get_referrers(code):
                if type(found) is types.FunctionType:
                    self._reachable.visit(found, self.pinned(found, code.co_name))
        if {"globals", "f_globals"} & used:
            self._add_globals(frame.f_globals)
        self.blind_reads.mention(used, code.co_consts)

    def mention_attributes(self, names: Iterable[str], in_program: bool = True) -> None:
        for name in sorted(set(names) - (self._program_names if in_program else self._all_names)):
            self._all_names.add(name)
            waiting = self._waiting.pop((True, name), [])
            if in_program:
                self._program_names.add(name)
                self._global_names.add(name)
                waiting += self._waiting.pop((False, name), [])
            with self._guards.at_one_position() if waiting else contextlib.nullcontext():
                for snapshot in waiting:
                    self._enter_by_name(snapshot, name)

    def _mention_stores(self, names: set[str]) -> None:
        """A slot must have its stand-in before it is assigned, or an equal value would go unseen.

        `None` gets none, so a slot that only ever receives results need not be guarded.
        """
        for name in sorted(names):
            for snapshot in (
                *self._waiting.get((True, name), ()),
                *self._waiting.get((False, name), ()),
            ):
                if snapshot.original[name] is not None:
                    self._enter_by_name(snapshot, name)

    def is_read(self, snapshot: Snapshot, name: Any) -> bool:
        """Whether the program's code reads this attribute or global anywhere."""
        return (id(snapshot), name) in self._entered if isinstance(name, str) else False

    def is_tested(self, name: Any) -> bool:
        """Whether the program's code tests an attribute or a global of this name with `is`."""
        return any(name in names_in(code).tested for code in self.program_code)

    @property
    def program_names(self) -> frozenset[str]:
        return frozenset(self._program_names)

    def reached_keys(self, snapshot: Snapshot) -> frozenset[Any] | None:
        """The slots that the step may read. None for a dict, of which it may read any item."""
        if type(snapshot) is DictSnapshot and snapshot.source.name != "__dict__":
            return None
        return frozenset(key for key in snapshot.original if (id(snapshot), key) in self._entered)

    def reach_slot(self, snapshot: Snapshot, key: Any) -> None:
        """Before the step assigns it on behalf of an opaque call."""
        if self.reached_keys(snapshot) is not None:
            self.enter(snapshot, key)

    def mention_on(self, instance: Any, name: str | None) -> None:
        """Reach one attribute of one object, or all of them: `getattr` and `vars`."""
        for snapshot in self._attributes.get(id(instance), ()):
            if name is None and type(snapshot) is DictSnapshot and id(snapshot) not in self._listed:
                self._listed.add(id(snapshot))
                self._guards.require_keys(snapshot.source, list(snapshot.original), "attribute")
            for key in snapshot.original if name is None else [name]:
                self.enter(snapshot, key)
        if name is not None and not any(name in p.original for p in self._attributes[id(instance)]):
            self.mention_attributes([name])

    def reach_attribute(self, instance: Any, name: Any) -> None:
        """`mention_on`, for a caller that runs as a part of the step."""
        if name is None or type(name) is str:
            with self._context.paused():
                self.mention_on(instance, name)

    def open_by_name(self, frame: types.FrameType, names: set[str]) -> None:
        self._opened |= names
        for name in names:
            holders = [frame.f_locals, *(snapshot.original for snapshot in self.snapshots.values())]
            for found in [holder[name] for holder in holders if name in holder]:
                self.mention_on(found, None)

    def line_that_mentions(self, name: str) -> str:
        """Where the program first names a slot, for a change that is only noticed afterwards."""
        for code in self.program_code:
            if line := names_in(code).lines.get(name):
                return describe_line(code.co_filename, line, code.co_name)
        return self._context.definition

    def pinned(self, value: Any, path: str) -> Source:
        return Source(self._guards.constant(value), path)

    def add(self, snapshot: Snapshot, key: Any = None) -> Any:
        return self.snapshots.setdefault(key or id(snapshot.owner), snapshot)

    def _globals(self, namespace: dict[str, Any], path: str) -> Snapshot:
        if id(namespace) not in self.snapshots:
            snapshot = GlobalsSnapshot(namespace, self.pinned(namespace, path), self._global_names)
            self._named.append((self.add(snapshot), False))
        return self.snapshots[id(namespace)]

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        """The step can get at this dict itself."""
        if id(namespace) not in self._attributes:
            self._wait_for_names(namespace, self._globals(namespace, ""), library=False)
            self.blind_reads.note_own(self.snapshots[id(namespace)])

    def add_module(self, module: types.ModuleType) -> None:
        snapshot = self._globals(vars(module), module.__name__)
        self._wait_for_names(module, snapshot, library=False)
        if module_owner(module.__name__) is Owner.USER:
            self.enter(snapshot, "__getattr__")

    def add_settings(self, holder: Any, source: Source) -> None:
        """For a part of Python or torch: follow only what a user may set, such as `sys.argv`."""
        names = [name for name, value in vars(holder).items() if _is_setting(name, value)]
        self._add_fields(holder, source, names, library=False)

    def _add_fields(self, holder: Any, source: Source, names: Iterable[str], library: bool) -> None:
        snapshot = self.add(FieldSnapshot(holder, source, names), (id(holder), "fields"))
        self._wait_for_names(holder, snapshot, library)

    def add_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *inspect.getmro(type(kind))):
            is_mutable = not base.__flags__ & _IMMUTABLE_TYPE
            if not is_mutable or id(base) in self.snapshots:
                continue
            if module_owner(base.__module__) not in PROGRAM:
                self.fixed_slots.add_members(base, self.pinned(base, base.__qualname__))
            else:
                snapshot = self.add(ClassSnapshot(base, self.pinned(base, base.__qualname__)))
                self._wait_for_names(base, snapshot, library=_has_library_base(base))
                self.mention_attributes(vars(base).get("__match_args__", ()))
                if module_owner(base.__module__) is Owner.USER:
                    self._instances.append((snapshot, True))
                    self.fixed_slots.add_fields(base, snapshot.source)

    def add_instance(self, instance: Any, source: Source, fetch: bool = True) -> bool:
        """Follow an object's attributes by name. False if it has no attributes to follow."""
        kind: Any = type(instance)
        library = _has_library_base(kind)
        self.add_class(kind)
        if torch.autocast in kind.__mro__ and module_owner(kind.__module__) is Owner.TORCH:
            # Each `with` notes the state around it there, which differs in an evaluation.
            settings = [name for name in vars(instance) if not name.startswith("prev")]
            self._add_fields(instance, source, settings, library)
            return True
        if fields := _fields(kind):
            self._add_fields(instance, source, fields, library)
        if not (kind.__dictoffset__ or kind.__module__ == "_thread"):
            return bool(fields)
        attributes = getattr(instance, "__dict__", None)
        if attributes is not None and id(attributes) not in self.snapshots:
            place = f"{source}.__dict__", source.path, source, "__dict__"
            held = self._guards.fetch(*place) if fetch else Source(*place)
            snapshot = self.add(DictSnapshot(attributes, held))
            self._instances.append((snapshot, fetch))
            self.reads.watch(snapshot, self._class_to_watch(kind))
            self._wait_for_names(instance, snapshot, library)
            if module_owner(kind.__module__) is Owner.USER or kind.__name__.endswith("Namespace"):
                self.blind_reads.note_own(snapshot)
            if issubclass(kind, types.SimpleNamespace):
                self.blind_reads.add_namespace(instance, source)
            if source.name in self._opened:
                self.mention_on(instance, None)
        elif attributes is not None:
            self.reads.watch(self.snapshots[id(attributes)], self._class_to_watch(kind))
        return attributes is not None

    def _class_to_watch(self, kind: type) -> Snapshot | None:
        """The class that gets hooks, to show which attributes are read.

        Of torch's classes, only two kinds are worth that. An optimizer's attributes change at the
        start, and each module has a dozen tables that would need a guard.
        """
        if id(kind) not in self.snapshots and issubclass(kind, (Optimizer, torch.nn.Module)):
            self.add(HooksSnapshot(kind, self.pinned(kind, kind.__qualname__)))
        return self.snapshots.get(id(kind))

    def mention_unless_unread(self, instance: Any, name: str) -> None:
        for snapshot in self._attributes.get(id(instance), ()):
            self._enter_by_name(snapshot, name)

    def add_function(self, function: types.FunctionType, source: Source) -> None:
        if file_owner(function.__code__.co_filename) in PROGRAM:
            self.add_instance(function, source, fetch=False)
            defaults = [key for key in ("__defaults__", "__kwdefaults__") if getattr(function, key)]
            snapshot = FieldSnapshot(function, source, ["__code__", *defaults])
            self.add(snapshot, (id(function), "fields")).install(
                "__code__", with_formats(function.__code__)
            )
            for key in defaults:
                # Python takes only a real tuple or dict here, however long it is.
                self._context.history.concrete.add(f"{source.path}.{key}".lstrip("."))
                self.enter(snapshot, key)
        self._known_code.add(id(function.__code__))
        if file_owner(function.__code__.co_filename) is Owner.USER:
            self.fixed_slots.add_fields(function, source)
            scope = function.__globals__
            self.fixed_slots.when_named(["__globals__"], lambda _: self._add_globals(scope))
        if self._reads_closures or id(function.__code__) in self._ran:
            self._enter_closure(function, source)
        else:
            self._closures[id(function.__code__)].append((function, source))

    def _enter_closure(self, function: types.FunctionType, source: Source) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for index, (name, cell) in enumerate(cells):
            if id(cell) not in self.snapshots:
                held = Source(f"{source}.__closure__[{index}]", name, None, name)
                if not source.path.startswith("step"):  # the step's own variables go by their names
                    held = Source(held.variable, f"{source.path}.<{name}>", source, f"<{name}>")
                self.enter(self.add(FieldSnapshot(cell, held, ["cell_contents"])), "cell_contents")

    def _wait_for_names(self, holder: Any, snapshot: Snapshot, library: bool) -> None:
        self._attributes[id(holder)].append(snapshot)
        self._named.append((snapshot, library))
        known = self._all_names if library else self._program_names
        ours = module_owner(type(holder).__module__) is Owner.AMPPASS
        for name in snapshot.original:
            if not isinstance(name, str) or (ours and name[0] == "_" and name != "__wrapped__"):
                continue
            is_special = isinstance(snapshot, ClassSnapshot) and name.startswith("__")
            is_stored = name in self._stored[True] and snapshot.original[name] is not None
            if (
                name in known
                or is_stored
                or (is_special and isinstance(snapshot.original[name], types.FunctionType))
            ):
                self._enter_by_name(snapshot, name)
            else:
                self._waiting[library, name].append(snapshot)

    def enter(self, snapshot: Snapshot, name: str) -> None:
        self.reads.count(snapshot, name)
        self._enter_by_name(snapshot, name)

    def _enter_by_name(self, snapshot: Snapshot, name: str) -> None:
        """Its guards are dropped in the end, if the step is known not to have read it."""
        value = snapshot.original.get(name, MISSING)
        if value is MISSING or (id(snapshot), name) in self._entered:
            return
        if name in ("__dict__", "__builtins__", "__annotations__", "__doc__", "__module__"):
            return
        self._entered.add((id(snapshot), name))
        self._global_names.add(name)
        holder = snapshot.source
        if isinstance(snapshot, FieldSnapshot):
            expression = f"{holder}.{name}"
        else:
            expression = f"{holder}{'.__dict__' * isinstance(snapshot, ClassSnapshot)}[{name!r}]"
        if name == "cell_contents":
            held = self._guards.converted(holder, expression)
        else:
            held = self._guards.fetch(expression, f"{holder.path}.{name}".lstrip("."), holder, name)
        guards = self._guards
        with (
            guards.checking((snapshot, name), held),
            guards.at_one_position(),
            self.reads.ignored(),
        ):
            stand_in = self._reachable.visit(value, held)
        if stand_in is not value and snapshot.holds(name, value):
            snapshot.install(name, stand_in)

    def override(self, snapshot: Snapshot, name: str, stand_in: Any) -> None:
        """Put a stand-in into a slot for good: the walk will not enter it later."""
        self._entered.add((id(snapshot), name))
        snapshot.install(name, stand_in)

    def finish(self) -> None:
        """Add the guards that depend on all that the step did."""
        self.fixed_slots.finish()
        stored = {False: self._stored[True], True: self._stored[True] | self._stored[False]}
        for snapshot, library in list(self._named):
            # An assignment of the value that was there already is not seen, so guard that value.
            unseen = stored[library].intersection(snapshot.original) - snapshot.assigned
            for name in sorted(unseen):
                self._enter_by_name(snapshot, name)

    def drop_needless_guards(self) -> None:
        """After this, no line may be added that uses a slot."""
        self._guards.drop(lambda slot: self.reads.is_unread(*slot))
        absent: dict[Any, frozenset[str]] = {}
        for snapshot, always in self._instances:
            if not (always or snapshot.original or snapshot.assigned):
                continue
            keys, read = frozenset(snapshot.original), self.reads.names_used(snapshot)
            if keys not in absent:
                absent[keys] = frozenset(n for n in self._all_names - keys if n[:2] != "__")
            names = absent[keys] if read is None else absent[keys] & (read | snapshot.assigned)
            held = f"{snapshot.source}{'.__dict__' * isinstance(snapshot, ClassSnapshot)}"
            if names and self._guards.is_kept(snapshot.source):
                condition = f"{self._guards.constant(names)}.isdisjoint({held})"
                reason = functools.partial(_new_attribute, snapshot.source.path, names)
                self._guards.require(condition, reason, Source(held, ""))

    def restore(self) -> None:
        for snapshot in reversed(self.snapshots.values()):
            snapshot.restore(snapshot.original)


# A logger's handlers do not concern the step, and any import may extend `sys.path`.
_NO_SETTINGS = ("handlers", "path", "meta_path", "path_importer_cache")


def _is_setting(name: str, value: Any) -> bool:
    kind = type(value)
    is_data = kind in (bool, int, float, str, list) or (kind is dict and name != "modules")
    is_users = module_owner(kind.__module__) is Owner.USER or kind is torch.Tensor
    is_open = name.isidentifier() and name[0] != "_" and name not in _NO_SETTINGS
    return is_open and (is_data or is_users)


def _new_attribute(path: str, absent: frozenset[str], attributes: Iterable[str]) -> str:
    return f"{path} has gained the attribute {min(absent.intersection(attributes))!r}"


@functools.lru_cache(maxsize=4096)
def _fields(kind: type) -> tuple[str, ...]:
    """The `__slots__` of a class and its bases."""
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
