"""Questions about nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from amppass import _torch, symbols
from amppass.ir.flex import flex_attention, flex_attention_backward
from amppass.ir.notes import notes
from amppass.ir.opaque_call import opaque
from amppass.ir.ops import (
    aten,
    attention,
    attention_backward,
    average,
    bernoulli,
    cast,
    collectives,
    gradient,
    grouped_mm,
    scaled_mm,
)
from amppass.ir.packed_attention import packed_attention, packed_attention_backward
from amppass.ir.recurrent import rnn, rnn_backward
from amppass.ir.shards import gather, scatter_sum

# From a node to some of its neighbours.
Step = Callable[[fx.Node], Iterable[fx.Node]]
MATMULS = frozenset({aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv})
CONVOLUTIONS = frozenset({aten.convolution, aten.convolution_backward})
MASK_POSITIONS: dict[Any, int] = {attention: 3, attention_backward: 5}
# For a backward op: its forward op, and the place of an operand that comes from that.
_FORWARDS: dict[Any, Any] = {attention_backward: (attention, 1), rnn_backward: (rnn, 3)}
_HEAVY_WHOLES = (attention, attention_backward, rnn, rnn_backward, grouped_mm, scaled_mm)


def new_node(
    graph: fx.Graph, kind: str, op: Any, name: str | None, args: Any, kwargs: Any
) -> fx.Node:
    """Given the arguments, `create_node` would search them, which takes most of its time."""
    node = graph.create_node(kind, op, name=name)
    node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


def copy_node(node: fx.Node, graph: fx.Graph, args: Any, kwargs: Any) -> fx.Node:
    twin = new_node(graph, node.op, node.target, node.name, args, kwargs)
    twin.meta = node.meta.copy()
    return twin


def packet(node: fx.Node) -> Any:
    """The node's op without its overload: `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target)


def val(node: Any) -> Any:
    return node.meta["val"]


def dtype_of(node: Any) -> torch.dtype | None:
    """The dtype of a node that holds one tensor, and None for anything else."""
    return getattr(node.meta["val"], "dtype", None) if isinstance(node, fx.Node) else None


def is_heavy(node: fx.Node) -> bool:
    """Whether it is a matmul, a convolution, an attention or an RNN: one that 16 bits speed up."""
    op = packet(node)
    return op in MATMULS or op in CONVOLUTIONS or node.target in _HEAVY_WHOLES


def is_attention_kernel(node: fx.Node) -> bool:
    """One of the fused kernels, which replace `attention` and its backward in the end."""
    ours = flex_attention, flex_attention_backward, packed_attention, packed_attention_backward
    return node.target in ours or _torch.op_name(node.target).startswith("_scaled_dot_product")


def factors(heavy: fx.Node) -> list[fx.Node]:
    """The tensors that a heavy op takes, short of its mask or its offsets."""
    mask = 2 if heavy.target is grouped_mm else MASK_POSITIONS.get(heavy.target)
    given = (arg for position, arg in enumerate(heavy.args) if position != mask)
    return [arg for arg in given if isinstance(arg, fx.Node) and dtype_of(arg)]


def module_of(node: fx.Node) -> str:
    """The innermost module, under the name of the outermost, which tells two models apart."""
    names = list(node.meta.get("nn_module_stack") or ())
    if len(names) < 2 or names[-1].startswith(f"{names[0]}."):
        return names[-1] if names else ""
    return f"{names[0]}.{names[-1]}"


def line_of(node: fx.Node) -> str:
    """The innermost line of the program that the node comes from, on one line."""
    entry = node.meta.get("stack_trace", "").rpartition('  File "')
    place, _, source = (entry[1] + entry[2]).strip().partition("\n")
    return f"{place}: {source.strip()}" if source.strip() else place


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and node.target.is_view


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def dim_order_after(node: Any) -> list[int]:
    """For a `t`, `transpose` or `permute`: the dimension of its operand that each of its own is."""
    dims = list(range(val(node).ndim))
    if packet(node) is aten.permute:
        return [dims[dim] for dim in node.args[1]]
    first, second = node.args[1:] or (0, -1)
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def is_plain_copy(node: fx.Node) -> bool:
    """It changes nothing, as a cast to a 16-bit model's dtype does once that computes in fp32."""
    if node.target not in (aten.clone.default, aten._to_copy.default):
        return False
    new, old = val(node), val(node.args[0])
    is_alike = (new.dtype, new.device) == (old.dtype, old.device)
    return is_alike and symbols.known_equal(
        *((x.storage_offset(), *x.stride()) for x in (new, old))
    )


def op_behind(node: fx.Node) -> fx.Node:
    """The op of which the node picks one result, or the node itself."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory a view shares, or the node itself."""
    while is_view(node) or (node.target is operator.getitem and is_view(node.all_input_nodes[0])):
        node = node.all_input_nodes[0]
    return node


def widened_from(node: fx.Node) -> fx.Node | None:
    """The tensor that is stored in 16 bits, if the node is its fp32 form."""
    return node.all_input_nodes[-1] if notes(node).widens else None


def stored_in(proposal: fx.Node) -> fx.Node:
    """The input whose new value this is, or the zeros that stand for a cleared gradient."""
    old = proposal.all_input_nodes[-1]
    return widened_from(old) or old


def weight_behind(operand: fx.Node) -> str | None:
    """The name of the parameter that the node is a view of, gathered or widened."""
    base = base_of(operand)
    base = base.all_input_nodes[0] if base.target is gather else base
    base = widened_from(base) or base
    return notes(base).source if notes(base).role == "parameter" else None


def is_foreign(node: fx.Node) -> bool:
    """Whether it runs code that is neither ATen's nor ours: a custom op, or an opaque call."""
    is_known = getattr(node.target, "namespace", "aten") in ("aten", "amppass")
    return node.target is opaque or not (is_known or is_collective(node))


def is_random(node: fx.Node) -> bool:
    if node.target in (attention, bernoulli):
        return node.target is bernoulli or bool(node.args[4])
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_tagged and is_attention_kernel(node):  # it has that tag without dropout too
        return bool(_torch.by_name(node.target, node.args, node.kwargs).get("dropout_p"))
    return is_tagged


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == _torch.COLLECTIVES_NAMESPACE


def is_exchange(node: fx.Node) -> bool:
    """A collective, or a node that a pass will turn into one."""
    return node.target in (average, gather, scatter_sum) or is_collective(node)


def is_pinned(node: fx.Node) -> bool:
    """Whether a pass may not move it, since its effect has an order.

    That holds for a random draw, an opaque call and the start of an exchange with other ranks.
    """
    starts_exchange = is_exchange(node) and node.target is not collectives.wait_tensor.default
    return is_random(node) or node.target is opaque or starts_exchange


def group_of(node: fx.Node) -> list[str]:
    """The names of the process groups that a node exchanges with, if it starts an exchange."""
    names = [arg for arg in node.args if isinstance(arg, str) and arg]
    return names if node.target is scatter_sum else names[-1:]


def is_unwritten(node: fx.Node) -> bool:
    """Whether its value is memory that has only been allocated."""
    return packet(node) in (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


def is_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default


def acts(node: fx.Node) -> bool:
    """Whether it runs although nothing reads its result. An assert has none, as the output has."""
    return val(node) is None or is_write(node) or is_random(node) or is_exchange(node)


def forward_of(backward: fx.Node) -> fx.Node | None:
    """The attention or RNN that a backward node belongs to, unless a saved-tensor hook hides it."""
    if backward.target not in _FORWARDS:
        return None
    forward, position = _FORWARDS[backward.target]
    node: Any = backward.args[position]
    copies = (cast, aten.clone.default, aten._to_copy.default, aten.copy.default, operator.getitem)
    while node.target in copies:
        node = node.all_input_nodes[-1]
    return node if node.target is forward else None


def main_device(graph: fx.Graph) -> torch.device:
    """Where the loss scale and the flag live: with the gradients, or else on any accelerator."""
    nodes = [*graph.find_nodes(op="call_function", target=gradient), *graph.nodes]
    devices = (getattr(val(node), "device", None) for node in nodes)
    return next((d for d in devices if d and d.type != "cpu"), torch.device("cpu"))


def reachable(nodes: Iterable[fx.Node], step: Step) -> set[fx.Node]:
    """The nodes, and all that any number of steps lead to."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = [node for node in step(pending.pop()) if node not in found]
        found.update(fresh)
        pending += fresh
    return found


def ancestors(*nodes: fx.Node, stop: Callable[[fx.Node], bool] = lambda _: False) -> set[fx.Node]:
    """The nodes and all that they depend on, up to and including those that `stop` accepts."""
    return reachable(nodes, lambda node: () if stop(node) else node.all_input_nodes)


def descendants(
    graph: fx.Graph,
    nodes: Iterable[fx.Node],
    stop: Callable[[fx.Node], bool] = lambda _: False,
    reads: Step = operator.attrgetter("all_input_nodes"),
) -> set[fx.Node]:
    """The nodes and all that `reads` them in the end, short of those that `stop` accepts."""
    found = set(nodes)
    for node in graph.nodes:
        if not (found.isdisjoint(reads(node)) or stop(node)):
            found.add(node)
    return found


def descendants_before(nodes: Iterable[fx.Node], end: fx.Node) -> set[fx.Node]:
    """The nodes and all that depends on them, as far as that comes in front of `end`."""
    return reachable((n for n in nodes if n < end), lambda node: (n for n in node.users if n < end))
