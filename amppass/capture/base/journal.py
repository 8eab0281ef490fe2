"""What the opaque calls of one call of the step have done so far.

That call may be traced, audited and launched several times. Each opaque call is made by whichever
gets to it first, and the others find its outcome here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A function with the line that calls it, and how often that line has called it before.
Key = tuple[str, int]


class Entry(NamedTuple):
    outcome: Any
    # Puts the random generators back to where they stood before the call.
    rewind: Callable[[], None]
    # Apart from its draws, it has changed nothing.
    is_repeatable: bool


class Journal:
    def __init__(self) -> None:
        self.entries: dict[Key, Entry] = {}
        # By the node that makes a call: all that the guards of its trace have fetched.
        self.fetched: dict[Any, Sequence[Any]] = {}
        # The answers of the branches that lead to the last call which has been made. They stand.
        self.settled: list[int] = []
        # How many answers are known in all, and so are not checked again.
        self.trusted = 0
        # Counts how often the questions have changed, which makes all earlier answers void.
        self.round = 0

    def void_answers(self) -> None:
        self.keep_answers(0)

    def keep_answers(self, count: int) -> None:
        """The questions have changed behind the first few."""
        self.settled, self.round = self.settled[:count], self.round + 1

    def settle(self, answers: list[int]) -> None:
        self.settled = max(self.settled, answers, key=len)
        self.trusted = max(self.trusted, len(answers))

    def since(self, first: Key) -> list[Key]:
        keys = list(self.entries)
        return keys[keys.index(first) :]

    def forget(self, keys: list[Key]) -> None:
        for key in reversed(keys):
            self.entries.pop(key).rewind()

    def rewind(self) -> None:
        """The call of the step does not count, so its draws are taken back."""
        self.forget(list(self.entries))
