"""What the earlier traces of a step have shown about its slots."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NoReturn

from amppass.capture.base.layer_plan import LayerPlan
from amppass.capture.base.tensor_refs import ByHome
from amppass.errors import CaptureError


class Restart(BaseException):
    """The trace made a bet that was lost. Trace again, with the real values of these slots.

    Torch's C++ code swallows the errors of some probes, and then the bet has not been lost.
    """


@dataclasses.dataclass
class History:
    _last: dict[tuple[str, int], Any] = dataclasses.field(default_factory=dict)
    _changing: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    # Slots and source lines where a stand-in did not do, so that they get the real value.
    concrete: set[str] = dataclasses.field(default_factory=set)

    has_symbols: bool = False
    # The trace is made only to see whether the step pads a string that holds a value of the graph.
    has_short_tokens: bool = False
    # After an error in the present capture: each set of stand-ins that it was tried without.
    tried: list[set[str]] = dataclasses.field(default_factory=list)
    # By the instruction at which the step catches an error: the stand-ins that have not caused it.
    blameless: dict[Any, set[tuple[int, str]]] = dataclasses.field(default_factory=dict)
    # The instruction of the caught error that `tried` is about, if it is about one.
    on_trial: Any = None
    # By source line: the ints that it has put into a name which the step hands out.
    shown_names: dict[str, set[int]] = dataclasses.field(default_factory=dict)
    # Two slots can share a path, as globals of two modules do.
    _seen: Counter[str] = dataclasses.field(default_factory=Counter)

    # The first name that each parameter was given.
    names: ByHome[str] = dataclasses.field(default_factory=ByHome)

    # The modules under `fully_shard` that the step has reached.
    sharded_modules: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)

    # The functions and the slots whose uses are opaque calls, and whether those have effects.
    opaque: dict[str, bool] = dataclasses.field(default_factory=dict)
    # The modules of libraries whose objects cannot be rebuilt, so that a call into them is opaque.
    opaque_modules: set[str] = dataclasses.field(default_factory=set)
    # The functions that have been tried as opaque calls, and cannot be.
    transparent: set[str] = dataclasses.field(default_factory=set)
    # By module or class, and name there: an opaque function that the walk does not reach.
    homes: dict[tuple[Any, str], str] = dataclasses.field(default_factory=dict)
    # By opaque call: the forms that its results have had.
    forms: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    # The torch functions that run on their real kernels, each by its name and its line.
    real_kernels: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    # The calls whose results the graph needs, and the sizes that it works out, each by its line.
    in_graph: set[str] = dataclasses.field(default_factory=set)
    # By path: the optimizers that run after the graph, with the reason. Then those that cannot,
    # each with what the step does afterwards, and where.
    outside: dict[str, str] = dataclasses.field(default_factory=dict)
    inside: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    # By source line: the answers that have led to a wrong guess about a branch there.
    wrong_guesses: dict[str, set[Any]] = dataclasses.field(default_factory=dict)
    # How the layers that the step may skip share a trace, and the lines whose layers cannot.
    layer_plan: LayerPlan | None = None
    unmergeable: set[str] = dataclasses.field(default_factory=set)
    # By path: the containers whose items the step is given in turn.
    data_sets: set[str] = dataclasses.field(default_factory=set)
    is_frozen: bool = False
    _pinned: dict[tuple[str, int], set[Any]] = dataclasses.field(default_factory=dict)

    def frozen(self) -> History:
        """A copy that sees no further change, so that it leads to the last trace again."""
        twin = copy.copy(self)
        for name in vars(self).keys() - {"forms", "names"}:
            setattr(twin, name, copy.copy(getattr(self, name)))
        twin.is_frozen, twin._last, twin._pinned, twin.wrong_guesses = True, {}, {}, {}
        return twin

    def begin_trace(self) -> None:
        self._seen.clear()

    def restart_without(self, *slots: str) -> NoReturn:
        """Trace again, and give these slots their real values instead of stand-ins."""
        raise Restart(*slots)

    def structure(self) -> Any:
        """Traces that agree in this ask the same questions of the data, so they share answers."""
        merged = set(self.layer_plan.runs_on if self.layer_plan else ())
        return (
            set(self.opaque),
            set(self.real_kernels),
            set(self.in_graph),
            merged,
            set(self.outside),
        )

    def move_into_graph(self, *places: str) -> NoReturn:
        self._require_thawed()
        self.in_graph.update(places)
        raise Restart

    def use_real_kernel(self, place: tuple[str, str]) -> NoReturn:
        self._require_thawed()
        self.real_kernels.add(place)
        raise Restart

    def leave_outside(self, optimizer: str, reason: str) -> NoReturn:
        self._require_thawed()
        self.outside[optimizer] = reason
        raise Restart

    def keep_inside(self, optimizers: Iterable[str], problem: str, line: str) -> NoReturn:
        self._require_thawed()
        for optimizer in optimizers:
            del self.outside[optimizer]
            self.inside[optimizer] = problem, line
        raise Restart

    def _require_thawed(self) -> None:
        if self.is_frozen:
            raise CaptureError("The step would get another structure.")

    def make_opaque(self, name: str, has_effect: bool) -> NoReturn:
        self._require_thawed()
        self.opaque[name] = has_effect
        raise Restart

    def avoid_modules(self, modules: set[str]) -> None:
        """Returns if that has been tried."""
        if not modules <= self.opaque_modules:
            self._require_thawed()
            self.opaque_modules |= modules
            raise Restart

    def make_transparent(self, name: str) -> NoReturn:
        del self.opaque[name]
        self.transparent.add(name)
        raise Restart

    def note_picked(self, slot: str, container: str, item: str) -> None:
        """The slot's value lies in this item too. Returns unless that shows a data set."""
        if self.changes(f"{slot} in {container}", item) and container not in self.data_sets:
            self.data_sets.add(container)
            raise Restart

    def count_values(self, line: str, value: Any) -> int:
        """Note that a line holds the trace to a value, and say how many it has had."""
        self._seen[line] += 1
        values = self._pinned.setdefault((line, self._seen[line]), set())
        values.add(value)
        return len(values)

    @property
    def changing_sizes(self) -> list[str]:
        """A resumed run takes these for symbolic at once, and so gets the same kernels."""
        return sorted(f"{path}#{count}" for path, count in self._changing if ".shape[" in path)

    def expect_changes(self, sizes: list[str]) -> None:
        slots = (size.rpartition("#") for size in sizes)
        self._changing.update((path, int(count)) for path, _, count in slots if count.isdecimal())

    def changes(self, path: str, fingerprint: Any) -> bool:
        """Note what a slot holds, and say whether it has ever held anything else."""
        self._seen[path] += 1
        slot = path, self._seen[path]
        if not self.is_frozen and self._last.setdefault(slot, fingerprint) != fingerprint:
            self._changing.add(slot)
        return slot in self._changing


def free_name(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}@{n}" for n in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
