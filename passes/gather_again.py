"""Lets gathered weights die after the forward pass, as `reshard_after_forward` asks.

The backward pass gathers them again, unless it has no use for them, as for an embedding.

    w = gather(s); y = mm(x, w); ...; mm(g, t(w))      ->      ...; mm(g, t(gather(s)))
"""

from __future__ import annotations

from torch import fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.shard_traffic import forms_of, late_readers


def gather_again(program: Program) -> None:
    for gather in program.find(ir.gather):
        forms, copies = forms_of(gather), dict[fx.Node, fx.Node]()
        for reader in late_readers(gather):
            with program.before(reader, like=gather):
                for arg in filter(forms.__contains__, reader.all_input_nodes):
                    reader.replace_input_with(arg, _copy(program, arg, forms, copies))
    program.remove_dead_code()


def _copy(
    program: Program, node: fx.Node, forms: set[fx.Node], copies: dict[fx.Node, fx.Node]
) -> fx.Node:
    if node in forms and node not in copies:
        args = fx.map_arg(node.args, lambda arg: _copy(program, arg, forms, copies))
        copy = copies[node] = program.add(node.target, args, node.kwargs, ir.val(node))
        said, of = ir.notes(copy), ir.notes(node)
        said.phase, said.bucket, said.place = "backward", of.bucket, of.place
    return copies.get(node, node)
