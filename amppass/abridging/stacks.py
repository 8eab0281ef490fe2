"""Finds the stacks of equal layers in a graph, and keeps what it takes to put them back."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator

from amppass import ir, progress
from amppass.abridging.listing import Listing
from amppass.abridging.middles import Irregular, Middles, without_omitted
from amppass.abridging.resizing import resized
from amppass.abridging.runs import Runs
from amppass.ir import Program

# The passes treat the first and the last layer differently, and that shows in their neighbours.
KEPT_LAYERS = 4
# It does not pay to leave out fewer nodes, or a smaller share of them.
MIN_OMITTED, MIN_SHARE = 1000, 0.1
# So many matmuls are tried as the same matmul of the next layer.
MAX_CANDIDATES = 64
_CHANGED_BY_TRAINING = ("parameter", "master", "optimizer", "grad", "sum", "scales")


def abridged(program: Program) -> Program:
    """The program itself, if it has nothing to leave out. Either way it stays as it is."""
    while shorter := _without_one_stack(program):
        program = shorter
    return program


def in_full(program: Program) -> Program:
    """The program itself, if it is not abridged. Either way it stays as it is."""
    while program.omissions:
        *others, last = program.omissions
        program = resized(_middles(program, len(others)), last.series)
        program.omissions = tuple(others)
    return program


def require_regular(program: Program) -> None:
    """Raises if the layers of an abridged program have come to differ. It writes nothing."""
    for stack in range(len(program.omissions)):
        _middles(program, stack)


def _middles(program: Program, stack: int) -> Middles:
    progress.tick()
    count, series = program.omissions[stack]
    runs = Runs(Listing(program), [without_omitted(each, count) for each in series])
    runs.follow_readers()
    return Middles(runs, count, stack)


def _without_one_stack(program: Program) -> Program | None:
    least = max(MIN_OMITTED, MIN_SHARE * (len(program.graph.nodes) - len(program.inputs)))
    for runs in _stacks(program):
        count = min(len(run.places) // run.period for run in runs.found) - KEPT_LAYERS
        pays = count * sum(run.period for run in runs.found) >= least
        # The runs are found again from the inputs that each layer has to itself.
        has_own_inputs = not runs.listing.inputs.keys().isdisjoint(runs.among)
        if pays and has_own_inputs and not _hands_on_a_known_value(runs):
            with contextlib.suppress(Irregular):
                middles = Middles(runs, -count, len(program.omissions))
                shorter = resized(middles, [without_omitted(each, count) for each in runs.series])
                shorter.omissions += (ir.Omission(count, runs.series),)
                return shorter
    return None


def _stacks(program: Program) -> Iterator[Runs]:
    """It starts from a few matmuls of the forward pass, and tries the shortest period first."""
    forward = (node for node in program.graph.nodes if ir.notes(node).phase == "forward")
    heavy = [node for node in forward if ir.is_heavy(node) and not ir.notes(node).layer]
    most = max(collections.Counter(map(program.kind_of_call, heavy)).values(), default=0)
    if len(program.graph.nodes) < MIN_OMITTED or most <= KEPT_LAYERS:
        return
    listing, wanted = Listing(program), set(heavy)
    lines = listing.lines
    places = [i for i, line in enumerate(lines) if line.node in wanted and not line.is_entry]
    seen: set[int] = set()
    starts = (places[len(places) * eighths // 8] for eighths in (4, 2, 6, 1, 7))
    for start in itertools.filterfalse(seen.__contains__, starts):
        alike = (i for i in places if i > start and lines[i].form == lines[start].form)
        for place in itertools.islice(alike, MAX_CANDIDATES):
            progress.tick()
            runs = Runs(listing, None)
            if run := runs.add(start, place, KEPT_LAYERS + 1):
                seen.update(run.places)
                runs.follow_readers()
                yield runs
                break


def _hands_on_a_known_value(runs: Runs) -> bool:
    """Whether a value that depends on no weight, such as a mask, goes from layer to layer.

    A pass may work such a value out, and would miss what the omitted layers do to it.
    """
    inputs, lines = runs.listing.inputs, runs.listing.lines
    trained = (n for n in inputs.values() if ir.notes(n).role in _CHANGED_BY_TRAINING)
    learned = ir.descendants(runs.listing.program.graph, trained)
    # By the place of any other line, the first line of its run that it is made from.
    firsts: dict[int, int] = {}
    for run in runs.found:
        for place in (each for each in run.places if lines[each].node not in learned):
            inside = (each for each in lines[place].operands if each in run.places)
            firsts[place] = min((firsts[each] for each in inside), default=place)
            if place - firsts[place] >= 2 * run.period:
                return True
    return False
