"""Has the walk enter the slots that the step may read without spelling their names."""

from __future__ import annotations

import re
import types
from collections.abc import Iterable
from typing import Any, Protocol

from amppass.capture.base import History
from amppass.capture.guards import Source
from amppass.capture.state.fixed_slots import PLAIN
from amppass.capture.state.snapshots import Snapshot

# `getattr` is not among these, since it is watched at each call.
_LOOKUPS_BY_TEXT = {"attrgetter", "methodcaller", "__getattribute__", "getattr_static", "globals"}
# With these the user's code can read a slot whose name it builds, or never spells.
_BLIND_READS = {
    *_LOOKUPS_BY_TEXT,
    *("__dict__", "__globals__", "f_globals", "__getstate__", "__reduce_ex__", "getmembers"),
    "pickle",
}
_PIECE_OF_NAME = re.compile(r"[A-Za-z_]\w*")
# Among the concrete slots: the step shows a namespace.
_SHOWN = "repr(namespace)"


class Walker(Protocol):
    def enter(self, snapshot: Snapshot, name: str) -> None: ...

    def mention_attributes(self, names: Iterable[str]) -> None: ...

    def mention_on(self, instance: Any, name: str | None) -> None: ...


class BlindReads:
    def __init__(self, history: History, walker: Walker) -> None:
        self._history, self._walker = history, walker
        # The words of the strings that have been reached, until they turn out to count as names.
        self._words: set[str] | None = set()
        # The snapshots of the user's own objects, until a blind read opens their plain values.
        self._own: list[Snapshot] | None = []
        # From then on their other slots wait for a string from which the step could build the name.
        self._unnamed: list[tuple[Snapshot, str]] = []
        self._pieces: set[str] = set()
        # How the `repr` of each namespace starts, and the first one with each set of attributes.
        self._namespaces: set[str] = set()
        self._first_alike: dict[frozenset[str], Any] = {}

    def mention(self, names: set[str], constants: Iterable[Any]) -> None:
        """The user's code with these names and constants is about to run."""
        self._note_pieces(constants)
        if _LOOKUPS_BY_TEXT & names:
            self.take_texts_for_names()
        if _BLIND_READS & names:
            own, self._own = self._own, None
            for snapshot in own or ():
                self.note_own(snapshot)

    def note_own(self, snapshot: Snapshot) -> None:
        """After a blind read, anything that the user's objects hold may be read.

        To follow all of it would guard whole data sets, so only plain values need no likely name.
        """
        if self._own is not None:
            self._own.append(snapshot)
            return
        for name, value in snapshot.original.items():
            if type(name) is not str or name.startswith("__"):
                continue
            if type(value) in PLAIN or _is_built_from(name, self._pieces):
                self._walker.enter(snapshot, name)
            else:
                self._unnamed.append((snapshot, name))

    def _note_pieces(self, texts: Iterable[Any]) -> None:
        words = (text for text in texts if isinstance(text, str) and " " not in text)
        fresh = {piece for word in words for piece in _PIECE_OF_NAME.findall(word)} - self._pieces
        self._pieces |= fresh
        for snapshot, name in list(self._unnamed) if fresh else ():
            if _is_built_from(name, fresh):
                self._walker.enter(snapshot, name)

    def note_text(self, text: str) -> None:
        self._note_pieces([text])
        if self._words is None:
            self._walker.mention_attributes(text.split("."))
        else:
            self._words.update(text.split("."))

    def add_namespace(self, namespace: Any, source: Source) -> None:
        """Its `repr` and its `==` read every attribute in C. Two alike may be there to compare."""
        kind, keys = type(namespace), frozenset(vars(namespace))
        self._namespaces.add("namespace" if kind is types.SimpleNamespace else kind.__name__)
        first = self._first_alike.setdefault(keys, namespace) if source.name else namespace
        if first is not namespace or _SHOWN in self._history.concrete:
            self._walker.mention_on(first, None)
            self._walker.mention_on(namespace, None)

    def note_result(self, text: str) -> None:
        """A namespace's `repr` is written in C, so only its text shows that all slots were read."""
        if (
            any(f"{name}(" in text for name in self._namespaces)
            and _SHOWN not in self._history.concrete
        ):
            self._history.restart_without(_SHOWN)

    def take_texts_for_names(self) -> None:
        """The step can look an attribute up by a string, so any string may name one."""
        words, self._words = self._words, None
        self._walker.mention_attributes(words or ())


def _is_built_from(name: str, pieces: set[str]) -> bool:
    return any(name[:cut] in pieces or name[cut:] in pieces for cut in range(1, len(name)))
