"""Mutable Python objects, each with what it held before the step ran."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from amppass.capture.guards import Source

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()


class Snapshot:
    """An object that holds slots by key. `store` goes around any override of the user's."""

    def __init__(self, owner: Any, source: Source) -> None:
        self.owner, self.source = owner, source
        self.original = self.read()
        # What changes are measured from: at first the original values, with their stand-ins.
        self.initial = dict(self.original)
        self.assigned: set[Any] = set()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    @staticmethod
    def store(owner: Any, key: Any, value: Any) -> None:
        """Set a slot, or delete it if the value is `MISSING`."""
        raise NotImplementedError

    @staticmethod
    def load(owner: Any, key: Any) -> Any:
        raise NotImplementedError

    def holds(self, key: Any, value: Any) -> bool:
        return self.read().get(key, MISSING) is value

    def install(self, key: Any, stand_in: Any) -> None:
        self.initial[key] = stand_in
        self.store(self.owner, key, stand_in)

    def changes(self, since: dict[Any, Any]) -> dict[Any, Any]:
        now = self.read()
        gone = {key: MISSING for key in since if key not in now}
        return gone | {key: new for key, new in now.items() if since.get(key, MISSING) is not new}

    def restore(self, contents: dict[Any, Any]) -> None:
        for key in self.changes(contents):
            self.store(self.owner, key, contents.get(key, MISSING))


class DictSnapshot(Snapshot):
    """A dict, or the `__dict__` of an object."""

    def read(self) -> dict[Any, Any]:
        return dict(base_of(self.owner).items(self.owner))

    @staticmethod
    def load(owner: Any, key: Any) -> Any:
        return dict.get(owner, key, MISSING)

    @staticmethod
    def store(owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            base_of(owner).__setitem__(owner, key, value)
        elif dict.__contains__(owner, key):
            base_of(owner).__delitem__(owner, key)

    def changes(self, since: dict[Any, Any]) -> dict[Any, Any]:
        changed, now = super().changes(since), self.read()
        return now | changed if self.is_reordered(since) else changed

    def is_reordered(self, since: dict[Any, Any]) -> bool:
        now = self.read()
        kept = [key for key in since if key in now]
        return any(old is not new and hash(old) != hash(new) for old, new in zip(kept, now))  # noqa: B905

    def restore(self, contents: dict[Any, Any]) -> None:
        super().restore(contents)
        if self.is_reordered(contents):
            base_of(self.owner).clear(self.owner)
            super().restore(contents)


def base_of(mapping: Any) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


class GlobalsSnapshot(DictSnapshot):
    """The globals of a module. Only names that the step mentions count: threads share the rest."""

    def __init__(self, owner: Any, source: Source, mentioned: set[str]) -> None:
        self.mentioned = mentioned
        super().__init__(owner, source)

    def is_reordered(self, since: dict[Any, Any]) -> bool:
        return False

    def changes(self, since: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, new in super().changes(since).items() if key in self.mentioned}


class ClassSnapshot(Snapshot):
    def read(self) -> dict[Any, Any]:
        return dict(vars(self.owner))

    @staticmethod
    def load(owner: Any, key: Any) -> Any:
        return vars(owner).get(key, MISSING)

    @staticmethod
    def store(owner: Any, key: Any, value: Any) -> None:
        if value is MISSING:
            type.__delattr__(owner, key)
        else:
            type.__setattr__(owner, key, value)


class HooksSnapshot(ClassSnapshot):
    """Only the slots of a class through which the attributes of its objects are watched."""

    def read(self) -> dict[Any, Any]:
        members = vars(self.owner)
        return {key: members[key] for key in ("__getattribute__", "__setattr__") if key in members}


class FieldSnapshot(Snapshot):
    """Attributes that live outside a `__dict__`: `__slots__`, a cell's contents, defaults."""

    def __init__(self, owner: Any, source: Source, fields: Iterable[str]) -> None:
        self.fields = tuple(fields)
        super().__init__(owner, source)

    def read(self) -> dict[Any, Any]:
        values = {field: read_field(self.owner, field) for field in self.fields}
        return {field: value for field, value in values.items() if value is not MISSING}

    @staticmethod
    def load(owner: Any, key: Any) -> Any:
        return read_field(owner, key)

    @staticmethod
    def store(owner: Any, key: Any, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(owner, key)
        else:
            object.__setattr__(owner, key, value)


def read_field(owner: Any, field: str) -> Any:
    try:
        return object.__getattribute__(owner, field)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return MISSING


class SequenceSnapshot(Snapshot):
    """A list, a deque or a set, by position."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    @staticmethod
    def store(owner: Any, key: Any, value: Any) -> None:
        owner[key] = value

    @staticmethod
    def extend(owner: Any, values: Iterable[Any]) -> None:
        owner.extend(values)

    @staticmethod
    def refill(owner: Any, values: Iterable[Any]) -> None:
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(values)

    def restore(self, contents: dict[Any, Any]) -> None:
        if self.changes(contents):
            self.refill(self.owner, contents.values())
