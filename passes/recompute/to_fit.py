"""Has the backward pass compute as much of the forward again as a limit on memory demands.

1. `choice` picks the values that are no longer held. Its prediction is checked on a rewritten copy
   of the graph, and it chooses again if that needs more.
2. Inductor must store just the held values. So those that it might inline are `materialized`, and
   the backward pass gets copies of all elementwise work on them.

    a = mm(x, w); h = gelu(a); ...; mm(g, h)      ->      ...; mm(g, gelu(mm(x, w)))
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.passes.analysis.stored_values import is_alias, is_elementwise, is_fusable, readers
from amppass.passes.analysis.timeline import Footprint, peak_of
from amppass.passes.recompute.choice import Chooser, can_repeat, is_backward, lasting_values
from amppass.passes.recompute.copies import Recomputer
from amppass.symbols import SymbolValues

_ROUNDS = 3


class Fit(NamedTuple):
    """Asks for the fastest graph with this peak at most, or else for the one that peaks lowest."""

    peak: float
    sizes: SymbolValues
    # The places of the outputs that are new optimizer state.
    created: Sequence[int] = ()


def apply_masks_separately(program: Program) -> None:
    for dropout in program.find(aten.native_dropout.default):
        apply_mask_separately(program, dropout)
    program.remove_dead_code()


def apply_mask_separately(program: Program, dropout: Any) -> None:
    """Its result can then be computed again from its mask."""
    (x, share, trains), items = dropout.args, {item.args[1]: item for item in dropout.users}
    if len(items) == 2 and trains and isinstance(share, float) and share < 1:
        mask = next((n for n in items[1].users if n.target is _torch.materialized), items[1])
        for early in dict.fromkeys([mask, items[1]]):  # the result may be used in front of them
            dropout.append(early)
        with program.after(items[0]):
            kept = program.emit(aten.mul.Tensor, x, mask)
            program.replace_uses(items[0], aten.mul.Tensor, kept, 1 / (1 - share))


def recompute_to_fit(program: Program, fused: bool, fit: Fit) -> None:
    footprint, aim = Footprint(program, fused, fit.created), fit.peak
    chooser = Chooser(footprint, fit.sizes)
    for _ in range(_ROUNDS):
        if (choice := chooser.within(aim)).peak > aim:
            break
        trial = program.copy()
        twins = dict(zip(program.nodes, trial.nodes, strict=True))
        _drop(Footprint(trial, fused), [twins[node] for node in choice.dropped])
        excess = peak_of(Footprint(trial, fused, fit.created).timeline(fit.sizes)) - fit.peak
        if excess <= 0:
            break
        aim = choice.peak - excess
    else:
        choice = chooser.within(0)
    _drop(footprint, choice.dropped)


def recompute_hastily(program: Program, peak: float) -> int:
    """For a graph that runs op by op: the first choice that seems to fit, and its predicted peak.

    That is quicker to find, and slower to run.
    """
    footprint = Footprint(program, fused=False)
    choice = Chooser(footprint, {}).first_within(peak)
    _drop(footprint, choice.dropped)
    return choice.peak


def _drop(footprint: Footprint, dropped: Collection[fx.Node]) -> None:
    program, (lasting, fixed) = footprint.program, lasting_values(footprint)
    held = set(lasting).difference(dropped)
    recomputer = Recomputer(
        program, lambda node: node in held or node in fixed or not can_repeat(node), footprint.fused
    )
    for reader in recomputer.readers(lambda node: is_backward(node) and not is_alias(node)):
        for operand in reader.all_input_nodes:
            recomputer.serve(reader, operand)
        recomputer.keep_apart(reader)
    # A multi-tensor kernel would make a weight's copy at the start of the step.
    for node in (*recomputer.copies, *recomputer.copies.values()):
        ir.notes(node).recomputed = True
    program.remove_dead_code()
    for node in sorted(
        n for n in held & recomputer.read if footprint.fused and _might_be_inlined(n)
    ):
        with program.after(node):
            program.replace_uses(node, _torch.materialized, node)


def _might_be_inlined(node: fx.Node) -> bool:
    forward = (each for each in readers(node) if not is_backward(each))
    return is_elementwise(node) and all(map(is_fusable, forward))
