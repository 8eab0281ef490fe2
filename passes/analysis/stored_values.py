"""Which values of a graph are stored, and which stored values each is computed from.

Op by op, every result but a view is stored. Inductor inlines elementwise work into its readers,
unless a library's kernel takes it, or it is dear and has several readers. This follows its rules.
Its own estimator works on the scheduler's nodes, which exist only in a compile that is not cached.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import REARRANGEMENTS, ops
from amppass.passes.analysis.gradient_flow import SHAPE_ONLY, value_inputs

# By each stored value, in the order of the graph: the stored values that it reads.
Kernels = dict[fx.Node, tuple[fx.Node, ...]]

# These take statistics of their operand, and then read it again.
_NORMS = ops(
    "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _native_batch_norm_legit _softmax _log_softmax "
    "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward "
    "_softmax_backward_data _log_softmax_backward_data _safe_softmax"
)
_INLINED = (REARRANGEMENTS | SHAPE_ONLY | _NORMS) | ops(
    "_to_copy contiguous zeros ones full arange scalar_tensor masked_fill tril triu native_dropout "
    "native_dropout_backward constant_pad_nd slice_backward select_backward slice_scatter "
    "select_scatter nll_loss_backward nll_loss2d_backward mse_loss_backward gelu_backward "
    "threshold_backward silu_backward avg_pool2d_backward _adaptive_avg_pool2d_backward "
    "repeat_interleave upsample_bilinear2d"
)
_INLINED |= {
    op.overloadpacket
    for op in (ir.cast, ir.scale, ir.unscale, ir.commit, ir.follow, ir.to_fp8, _torch.rounded)
}
_INLINED |= {op.overloadpacket for op in (ir.spread, ir.decode, ir.encode, ir.remainder, ir.dither)}
# Inductor stores their results, and inlines their operands.
_LOOPS = ops(
    "sum mean amax amin max min argmax argmin any all var var_mean std logsumexp cat stack copy_ "
    "linalg_vector_norm nll_loss_forward nll_loss2d_forward mse_loss index_put index_add scatter "
    "scatter_add embedding_dense_backward avg_pool2d _adaptive_avg_pool2d"
)
_LOOPS |= {
    op.overloadpacket
    for op in (ir.finite_check, ir.overflow_check, ir.update_check, ir.range_factor, ir.fp8_scale)
}
_LOOPS |= {_torch.materialized.overloadpacket, ir.group_scales.overloadpacket}
_LOOPS |= {ir.first_true.overloadpacket, ir.only_first.overloadpacket}
_DEAR_ON_A_CPU = ops("exp log log1p log2 log10 sigmoid tanh silu softplus _softmax _log_softmax")
# Inductor stores what reads more tensors than this: with several readers, or in any case.
MAX_SHARED_READS, MAX_READS = 4, 12


def is_elementwise(node: fx.Node) -> bool:
    op = ir.op_behind(node)
    return ir.packet(op) in _INLINED or ir.is_pointwise(op)


def is_fusable(node: fx.Node) -> bool:
    """Whether Inductor writes the loop for it, and calls no library."""
    return is_elementwise(node) or ir.packet(ir.op_behind(node)) in _LOOPS


def is_alias(node: fx.Node) -> bool:
    return ir.is_view(ir.op_behind(node))


def kernels_of(program: Program, fused: bool) -> Kernels:
    """`fused` says that the graph goes to Inductor. The inputs are among the stored values."""
    kernels: Kernels = {}
    behind: dict[fx.Node, dict[fx.Node, None]] = {}
    dear: set[fx.Node] = set()
    for node in program.graph.nodes:
        operands = value_inputs(node) if fused else node.all_input_nodes
        reads = {source: None for arg in operands for source in behind[arg]}
        if _is_dear(node) or any(arg in dear and arg not in kernels for arg in operands):
            dear.add(node)
        if isinstance(ir.val(node), symbols.SYMBOLIC):
            behind[node] = {}
        elif node.target is ir.collectives.wait_tensor.default:  # what is sent lives until here
            behind[node] = reads
            kernels[node] = *reads, *(sent for start in reads for sent in kernels[start])
        elif (
            is_alias(node)
            or (fused and _lays_out(node, kernels))
            or (_is_inlined(node, len(reads), node in dear) if fused else _is_in_place(node))
        ):
            behind[node] = reads
        else:
            behind[node], kernels[node] = {node: None}, tuple(reads)
    # A `.grad` is made with the update, and takes the place of the gradient that it comes from.
    left = [node for node in program.outputs if fused and node.target is ir.commit]
    for node in (*left, program.output):
        if node in kernels and node.users.keys() <= {program.output}:
            kernels[node] = kernels.pop(node)
    return kernels


def readers(node: fx.Node) -> list[fx.Node]:
    """Of a value and of its views."""
    return [each for user in node.users for each in (readers(user) if is_alias(user) else [user])]


def _lays_out(node: Any, kernels: Kernels) -> bool:
    """A copy of what a loop stores only chooses that loop's layout."""
    is_copy = ir.packet(node) in (aten.clone, aten.contiguous)
    return is_copy and node.args[0] in kernels and is_fusable(node.args[0])


def _is_in_place(node: fx.Node) -> bool:
    return node.target is ir.commit and all(map(ir.is_write, node.users))


def _is_dear(node: Any) -> bool:
    is_tanh_gelu = ir.packet(node) is aten.gelu and node.kwargs.get("approximate") == "tanh"
    return (ir.packet(node) in _DEAR_ON_A_CPU or is_tanh_gelu) and ir.val(node).is_cpu


def _is_inlined(node: Any, reads: int, is_dear: bool) -> bool:
    # A check shares the kernel that makes its value, and so needs nothing to be stored.
    op, users = ir.op_behind(node), [n for n in readers(node) if n.target is not ir.overflow_check]
    if not is_elementwise(node) or ir.notes(node).is_stored:
        return False
    if not ir.dtype_of(node):  # each of its results is judged by itself
        return True
    is_statistic = node.target is operator.getitem and node.args[1] and ir.packet(op) in _NORMS
    is_drawn = ir.is_random(node) and node.target is not ir.bernoulli
    if is_statistic or is_drawn or not all(map(is_fusable, users)):
        return False
    if ir.notes(node).phase == "update":  # what is stored there stays inside one kernel
        return True
    reads += 2 * (ir.packet(op) in _NORMS)
    is_shared = len(users) > 1 or any(ir.packet(user) in _NORMS for user in users)
    return reads <= MAX_READS and not (is_shared and (is_dear or reads > MAX_SHARED_READS))
