"""Sets of rows, described by what decides them. A call's batch says which rows they hold.

A set is a union of intersections of atoms. It has no shape: its rows are numbered as a `Placement`
counts them. Equal descriptions share one list of rows, so that values stay packed between ops.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

from torch import fx

from amppass.passes.analysis.placements import Placement
from amppass.passes.analysis.row_slices import Slice

RowSet = frozenset[frozenset[Any]]
ALL: RowSet = frozenset({frozenset()})


class Rows(NamedTuple):
    placement: Placement
    set: RowSet


WHOLE = Rows((), ALL)


class Sight(NamedTuple):
    """What decides which keys the queries of an attention see."""

    mask: fx.Node | None
    causal: bool
    # The sizes of the batch, the queries and the keys.
    grid: tuple[Any, Any, Any]
    # If the mask selects between scores and a number: what it adds where it is true, and where not.
    fill: tuple[float, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Differs:
    """The rows in which a tensor, with one element for each row, is not this number."""

    node: fx.Node
    number: int


@dataclasses.dataclass(frozen=True)
class Indexed:
    """The rows that these indices pick from a tensor whose first dimensions have these sizes."""

    indices: tuple[fx.Node, ...]
    sizes: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Spread:
    """The rows that a slice turns into those of `base`."""

    base: RowSet
    slice: Slice


@dataclasses.dataclass(frozen=True)
class Seen:
    """The keys that any query sees."""

    sight: Sight


@dataclasses.dataclass(frozen=True)
class Reach:
    """The rows of `base`, those that they see, those that these see, and so on."""

    base: RowSet
    sights: frozenset[Sight]


def only(atom: Any) -> RowSet:
    return frozenset({frozenset({atom})})


def atom_of(rows: RowSet) -> Any:
    """None unless the set is a single atom."""
    atoms = [atom for term in rows for atom in term]
    return atoms[0] if len(atoms) == 1 else None


def is_fixed(rows: RowSet) -> bool:
    """Whether the sizes alone decide it, and it has a known count."""
    return rows == ALL or (isinstance(atom := atom_of(rows), Spread) and is_fixed(atom.base))


def union(a: RowSet, b: RowSet) -> RowSet:
    if is_within(b, a):
        return a
    if is_within(a, b):
        return b
    atoms = atom_of(a), atom_of(b)
    if all(isinstance(each, Spread) for each in atoms) and atoms[0].slice == atoms[1].slice:
        return only(Spread(union(atoms[0].base, atoms[1].base), atoms[0].slice))
    kept = frozenset(term for term in a if not _term_is_within(term, b))
    return kept | {term for term in b if not _term_is_within(term, kept)}


def intersection(a: RowSet, b: RowSet) -> RowSet:
    if is_within(a, b):
        return a
    if is_within(b, a):
        return b
    return frozenset(x | y for x, y in itertools.product(a, b))


def keys_for(queries: RowSet, sight: Sight) -> RowSet:
    """All that these queries depend on, by way of any number of such layers."""
    is_square = sight.grid[1] == sight.grid[2]
    if queries != ALL and is_square and (sight.mask or sight.causal):
        return _reach(queries, sight)
    return only(Seen(sight)) if sight.mask else ALL


def _reach(rows: RowSet, sight: Sight) -> RowSet:
    """One layer after another widens the same atom, so a deep model needs few lists."""
    if isinstance(atom := atom_of(rows), Reach) and sight.grid == next(iter(atom.sights)).grid:
        return only(Reach(atom.base, atom.sights | {sight}))
    return only(Reach(rows, frozenset({sight})))


def is_within(a: RowSet, b: RowSet) -> bool:
    """Whether that holds for every batch."""
    return a == b or all(_term_is_within(term, b) for term in a)


def _term_is_within(term: frozenset[Any], rows: RowSet) -> bool:
    return any(all(map(functools.partial(_implies, term), other)) for other in rows)


def _implies(term: frozenset[Any], atom: Any) -> bool:
    if atom in term:
        return True
    alike = [each for each in term if type(each) is type(atom)]
    if isinstance(atom, Spread):
        return any(x.slice == atom.slice and is_within(x.base, atom.base) for x in alike)
    if isinstance(atom, Reach):
        is_start = _term_is_within(term, atom.base)
        return is_start or any(
            x.sights <= atom.sights and is_within(x.base, only(atom)) for x in alike
        )
    return False
