"""How sharded parameters travel: in which dtype, how often, and in which buckets."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program

# The nodes of one collective.
Bucket = list[fx.Node]


def narrowed_dtype(gather: fx.Node) -> torch.dtype | None:
    """The 16-bit dtype in which all readers take the weight, if they do."""
    readers = (user for user in gather.users if user.target is not ir.overflow_check)
    dtypes = {ir.dtype_of(user) if user.target is ir.cast else None for user in readers}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(ir.HALF_DTYPES) else None


def late_readers(gather: fx.Node) -> list[fx.Node]:
    """The nodes that need the weight after it has died."""
    if not (ir.notes(gather).reshards and ir.notes(gather).phase == "forward"):
        return []
    forms = forms_of(gather)
    readers = {user for form in forms for user in form.users} - forms
    return sorted(reader for reader in readers if ir.notes(reader).phase == "backward")


def forms_of(gather: fx.Node) -> set[fx.Node]:
    """The weight, with its views and its casts."""
    return ir.reachable([gather], lambda form: filter(_is_form, form.users))


def _is_form(node: fx.Node) -> bool:
    return bool(ir.dtype_of(node)) and (ir.is_view(node) or node.target is ir.cast)


def scatter_buckets(program: Program) -> list[Bucket]:
    """In the order in which they are sent."""
    buckets = itertools.chain(*buckets_by_unit(program, ir.scatter_sum))
    return sorted(buckets, key=lambda members: max(map(ready_after, members)))


def ready_after(scatter: fx.Node) -> fx.Node:
    gradient = scatter.all_input_nodes[0]
    return scatter if gradient.op == "placeholder" else gradient


def buckets_by_unit(program: Program, op: Any) -> list[list[Bucket]]:
    """A unit is what one `fully_shard` call sends in one forward or backward pass."""
    units = collections.defaultdict(list)
    for node in sorted(program.find(op)):
        units[ir.notes(node).bucket, ir.notes(node).phase].append(node)
    average = sum(map(_whole_size, program.find(op))) / max(len(units), 1)
    return [_split(unit, average) for unit in units.values()]


def _split(unit: list[fx.Node], largest_packed: float) -> list[Bucket]:
    kinds = collections.defaultdict(list)
    for node in sorted(unit, key=lambda node: ir.notes(node).place):
        is_alone = _whole_size(node) > largest_packed
        kinds[node if is_alone else (ir.dtype_of(node), node.args[1], node.args[5:])].append(node)
    return list(kinds.values())


def _whole_size(node: fx.Node) -> int:
    return ir.val(node if node.target is ir.gather else node.args[0]).numel()
