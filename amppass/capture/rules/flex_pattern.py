"""Records the blocks and the two functions of a `flex_attention` for its block-sparse kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from amppass import _torch, ir, symbols
from amppass.capture.recording import TraceContext, Values
from amppass.capture.symbolic import Numbers
from amppass.ir import aten
from amppass.ir.flex import flex_pattern

# The tensors of a `BlockMask`, in the order of its constructor.
BLOCKS = [
    f"{kind}{side}_{part}"
    for side in ("kv", "q")
    for kind in ("", "full_")
    for part in ("num_blocks", "indices")
]
# The kernel needs heads this wide, and blocks that its own tiles divide, unless options set those.
LEAST_WIDTH, TILE = 16, 128


def has_kernel(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, options: Any) -> bool:
    if not q.is_cuda or q.dtype == torch.float64 or min(q.shape[-1], v.shape[-1]) < LEAST_WIDTH:
        return False
    if block_mask is None:
        return True
    counts, sizes = (block_mask.kv_num_blocks, block_mask.q_num_blocks), block_mask.BLOCK_SIZE
    return all(
        count is not None and count.shape[-1] * size >= x.shape[2] and (options or not size % TILE)
        for count, size, x in zip(counts, sizes, (q, k), strict=True)
    )


class Patterns:
    def __init__(self, context: TraceContext, values: Values, numbers: Numbers) -> None:
        self._context, self._values, self._numbers = context, values, numbers
        # By the key of its body, so that the graph shows one function for all layers.
        self._holders: dict[str, fx.Node] = {}

    def record(
        self, query: Tensor, score_mod: Any, mask_mod: Any, block_mask: Any, options: Any
    ) -> tuple[Any, ...] | None:
        """The last operands of `ir.attention`, or None if a kernel cannot run the two functions.

        They are recorded for one score, and what depends on it or its place is copied out.
        """
        score = torch.zeros((), device=query.device)
        place = [torch.zeros((), dtype=torch.int32, device=query.device) for _ in range(4)]
        with ForOneScore():
            modified = score_mod(score, *place) if score_mod else score
            is_visible = mask_mod(*place) if mask_mod else place[0].new_ones((), dtype=torch.bool)
        if modified.requires_grad:
            return None
        blocks = [getattr(block_mask, name) for name in BLOCKS] if block_mask else []
        block_size = list(map(self._numbers.fix, block_mask.BLOCK_SIZE if block_mask else ()))
        options = options and {name: self._numbers.fix(each) for name, each in options.items()}
        program, read = self._context.program, self._values.read
        with self._context.internal(ir.attention, [query]):
            given, results = list(map(read, (score, *place))), [read(modified), read(is_visible)]
            varying = ir.descendants_before(given, program.output)
            bodies = [sorted(_ancestors_among(each, varying) - {*given}) for each in results]
            body = [*bodies[0], *bodies[1]]
            used = dict.fromkeys(x for node in body for x in node.all_input_nodes)
            tables = [node for node in used if node not in varying]
            is_whole = all(map(ir.dtype_of, tables)) and varying.issuperset(results)
            if not is_whole or not all(map(_is_for_one_score, body)):
                return None
            functions = (
                self._holder("score_mod", [*given, *tables], bodies[0], results[0]),
                self._holder("mask_mod", [*given[1:], *tables], bodies[1], results[1]),
            )
            return (
                program.emit(flex_pattern, *functions, block_size, options),
                [None if each is None else read(each) for each in blocks],
                [program.convert(each, device=query.device) for each in tables],
            )

    def _holder(
        self, name: str, given: list[fx.Node], nodes: list[fx.Node], result: fx.Node
    ) -> fx.Node:
        """The node that holds these nodes as a body, whose sizes are its own."""
        inner, twins, device = ir.Program(), {}, ir.val(given[0]).device
        sizes = symbols.Symbols(inner.shape_env)
        for node in given:
            shape = [
                n if type(n) is int else sizes.new(max(2, symbols.typical(n)))
                for n in ir.val(node).shape
            ]
            twins[node] = inner.add_empty_input("x", shape, ir.dtype_of(node), device)
        inner.repeat(nodes, twins)
        inner.add_output(twins[result])
        body = ir.Body(inner, ir.Driver())
        if body.key not in self._holders or _torch.is_erased(self._holders[body.key]):
            self._holders[body.key] = self._context.program.add_constant(body, name)
        return self._holders[body.key]


def _ancestors_among(node: fx.Node, nodes: set[fx.Node]) -> set[fx.Node]:
    return ir.ancestors(node, stop=lambda each: each not in nodes) & nodes


def _is_for_one_score(node: fx.Node) -> bool:
    """Whether it looks something up or computes on single numbers, as a kernel can."""
    if ir.packet(node) in (aten.index, aten.select):
        return True
    values = map(ir.val, (node, *node.all_input_nodes))
    is_aten = getattr(node.target, "namespace", None) == "aten" and not ir.is_random(node)
    return is_aten and not any(getattr(value, "ndim", 0) for value in values)


class ForOneScore(TorchFunctionMode):
    """Runs a `score_mod` or a `mask_mod`, whose 0-d tensors each stand for many values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case [Tensor() as table, index] if func is Tensor.__getitem__:
                # Torch would read the value of a 0-d index.
                index = index if type(index) is tuple else (index,)
                if all(isinstance(each, (Tensor, int)) for each in index):
                    index = [torch.as_tensor(each, device=table.device) for each in index]
                    return aten.index(table, index)
            case [Tensor(ndim=0) as x, torch.SymInt() as size]:
                # Inductor's kernel fails on an operand that is a formula of sizes.
                args = x, torch.as_tensor(size, device=x.device)
        return func(*args, **(kwargs or {}))
