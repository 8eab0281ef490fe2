"""Finds out which rows of a batch are live, before the step runs.

A small graph computes the labels and the masks, op by op. The sets of rows follow from those.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir, symbols
from amppass.ir import Program
from amppass.passes.rows.known import Known, forget_shape_operand
from amppass.passes.rows.sets import Differs, Indexed, Reach, RowSet, Seen, Sight, Spread

# A key whose mask is this far below another's has a weight of exactly zero. BERT adds -10,000.
HIDDEN_BELOW = -5000.0


class Probe:
    def __init__(self, program: Program, known: Known, sets: Sequence[RowSet]) -> None:
        self.leaves = sorted({leaf for rows in sets for leaf in _leaves(rows)})
        self.device, part = program.device, program.copy()
        twins = dict(zip(program.nodes, part.nodes, strict=True))
        for node in filter(known.__contains__, twins):
            if not all(each in known for each in node.all_input_nodes):
                forget_shape_operand(part, twins[node])
        part.reduce_to([twins[leaf] for leaf in self.leaves])
        part.omissions = ()  # what is known before the step does not go from layer to layer
        for node in part.inputs:
            if ir.Input(ir.notes(node).role or "number", "").is_owned:
                part.graph.erase_node(node)
        self._run, self._places = part.by_ops(), symbols.places_of(map(ir.val, part.inputs))

    def __call__(self, inputs: list[Any]) -> Batch:
        """It takes the user's inputs alone."""
        sizes = {symbol: place.read(inputs) for symbol, place in self._places.items()}
        values = (each.to(self.device) for each in self._run(inputs))
        return Batch(dict(zip(self.leaves, values, strict=True)), sizes, self.device)


def _leaves(rows: RowSet) -> Iterator[fx.Node]:
    for atom in (atom for term in rows for atom in term):
        if isinstance(atom, (Spread, Reach)):
            yield from _leaves(atom.base)
        if isinstance(atom, (Differs, Indexed)):
            yield from [atom.node] if isinstance(atom, Differs) else atom.indices
        elif isinstance(atom, (Seen, Reach)):
            sights = [atom.sight] if isinstance(atom, Seen) else atom.sights
            yield from (each.mask for each in sights if each.mask)


class Batch:
    """The sets of rows in one call."""

    def __init__(
        self, values: dict[fx.Node, Tensor], sizes: symbols.SymbolValues, device: torch.device
    ) -> None:
        self._values, self.sizes, self._device = values, sizes, device
        self._atoms: dict[Any, Tensor] = {}
        self._visible: dict[Sight, Tensor] = {}

    def size(self, formula: Any) -> int:
        return int(formula.xreplace(self.sizes))

    def rows(self, rows: RowSet, total: Any) -> Tensor:
        """Whether each row is in the set."""
        every = torch.ones(self.size(total), dtype=torch.bool, device=self._device)
        terms = (functools.reduce(operator.and_, map(self._atom, term), every) for term in rows)
        return functools.reduce(operator.or_, terms)

    def _atom(self, atom: Any) -> Tensor:
        if atom not in self._atoms:
            self._atoms[atom] = self._evaluate(atom).flatten()
        return self._atoms[atom]

    def _evaluate(self, atom: Any) -> Tensor:
        if isinstance(atom, Differs):
            return self._values[atom.node] != atom.number
        if isinstance(atom, Seen):
            return self.visible(atom.sight).any(1)
        if isinstance(atom, Reach):
            return self._reach(atom)
        shape = list(map(self.size, atom.sizes if isinstance(atom, Indexed) else atom.slice.block))
        found = torch.zeros(shape, dtype=torch.bool, device=self._device)
        if isinstance(atom, Indexed):
            return found.index_put_(
                [self._values[each] for each in atom.indices], found.new_ones(())
            )
        base = self.rows(atom.base, atom.slice.count)
        found[:, slice(*map(self.size, atom.slice.bounds))] = base.view(shape[0], -1, shape[2])
        return found

    def _reach(self, atom: Reach) -> Tensor:
        batch, length, _ = next(iter(atom.sights)).grid
        visible = functools.reduce(operator.or_, map(self.visible, atom.sights))
        found = self.rows(atom.base, batch * length).view(len(visible), -1)
        while not torch.equal(found, wider := found | _any(visible & found[:, :, None], 1)):
            found = wider
        return found

    def visible(self, sight: Sight) -> Tensor:
        """For each sequence, query and key: whether any head of the query sees the key."""
        if sight not in self._visible:
            shape = list(map(self.size, sight.grid))
            found = torch.ones(shape[1:], dtype=torch.bool, device=self._device)
            found = found.tril() if sight.causal else found
            if sight.mask:
                found = found & _any(self._by_head(sight), 1)
            self._visible[sight] = found.expand(shape)
        return self._visible[sight]

    def only_hides(self, sight: Sight) -> Tensor:
        """For each sequence and query: whether its mask is the same for all heads, with no bias."""
        shape = list(map(self.size, sight.grid))[:2]
        plain = torch.ones(shape, dtype=torch.bool, device=self._device)
        if sight.mask is None:
            return plain
        mask, is_seen = self._mask(sight), self._by_head(sight)
        if mask.is_floating_point():
            plain = plain & ~_any(is_seen & (mask != 0), (1, 3))
        return plain & ~_any(is_seen != is_seen[:, :1], (1, 3)) if is_seen.shape[1] > 1 else plain

    def _mask(self, sight: Sight) -> Tensor:
        assert sight.mask
        mask = self._values[sight.mask]
        mask = torch.where(mask, sight.fill[0], sight.fill[1]) if sight.fill else mask
        mask = mask[(None,) * (4 - mask.ndim)]
        return mask if mask.stride(1) else mask[:, :1]

    def _by_head(self, sight: Sight) -> Tensor:
        if not (mask := self._mask(sight)).is_floating_point():
            return mask
        # A NaN spoils its row, so it must be seen.
        is_hidden = (mask == -torch.inf) | (mask - mask.amax(-1, keepdim=True) < HIDDEN_BELOW)
        return ~is_hidden


def _any(flags: Tensor, dims: Any) -> Tensor:
    """On a CPU, `any` is many times slower than the largest byte."""
    return flags.view(torch.uint8).amax(dims).view(torch.bool)
