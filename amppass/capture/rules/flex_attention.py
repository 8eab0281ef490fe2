"""Records `flex_attention` as an attention that the passes cast and Inductor compiles.

On CUDA it keeps its blocks and its two functions, for torch's block-sparse kernel. Where there is
no such kernel the mask is made whole. Without a `score_mod` the rest is then ordinary attention,
and with one it is two matmuls around the modified scores.
"""

from __future__ import annotations

import functools
import json
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from amppass import ir
from amppass.capture.base import Rules
from amppass.capture.recording import TraceContext, Values
from amppass.capture.rules.attention import Attention
from amppass.capture.state import Walker
from amppass.capture.symbolic import Numbers
from amppass.ir import aten
from amppass.ir.flex import Pattern, source_of

_MODULE = "torch.nn.attention.flex_attention"
_BLOCKS = [
    f"{kind}{side}_{part}"
    for side in ("kv", "q")
    for kind in ("", "full_")
    for part in ("num_blocks", "indices")
]
# The kernel needs heads this wide, and blocks that its own tiles divide, unless options set those.
LEAST_WIDTH, TILE = 16, 128


class FlexAttention:
    def __init__(
        self,
        context: TraceContext,
        walker: Walker,
        values: Values,
        numbers: Numbers,
        attention: Attention,
    ) -> None:
        self._context, self._walker, self._values = context, walker, values
        self._numbers, self._attention = numbers, attention

    def register(self, rules: Rules) -> None:
        substitute = functools.partial(self._context.while_tracing, traced=self._attend)
        rules.substitutes[f"{_MODULE}.flex_attention"] = substitute
        if module := sys.modules.get(_MODULE):
            rules.patches[module, "flex_attention"] = lambda _, *a, **k: self._attend(*a, **k)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        qkv = query, key, value
        for name in ("mask_mod", "BLOCK_SIZE", *_BLOCKS) if block_mask else ():
            self._walker.reach_attribute(block_mask, name)
        mask_mod = block_mask and _mask_mod_of(block_mask)
        out = None
        if _has_kernel(*qkv, block_mask, kernel_options) and (
            pattern := self._pattern(query, score_mod, mask_mod, block_mask, kernel_options)
        ):
            out = self._attention.attend(
                *qkv, None, 0.0, False, self._numbers.fix(scale), enable_gqa, *pattern
            )
        wants_statistics = return_lse or return_aux is not None
        if out is not None and not wants_statistics:
            return out
        # Beside the kernel, this is dead code unless the step uses the statistics.
        places = [torch.arange(n, device=query.device) for n in (*query.shape[:3], key.shape[2])]
        mask = mask_mod and _whole_mask(mask_mod, places)
        if score_mod is None and not wants_statistics:
            return F.scaled_dot_product_attention(*qkv, mask, scale=scale, enable_gqa=enable_gqa)
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in qkv[1:])
        scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        if score_mod is not None:
            scores = _for_each_score(score_mod, places, scores)
        scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
        is_empty = scores.isneginf().all(-1)
        finite = scores.masked_fill(is_empty[..., None], 0)
        if out is None:
            out = (finite.softmax(-1) @ value).masked_fill(is_empty[..., None], 0)
        lse = finite.logsumexp(-1).masked_fill(is_empty, -math.inf)
        if return_aux is None:
            return (out, lse) if return_lse else out
        self._walker.reach_attribute(return_aux, None)
        return out, sys.modules[_MODULE].AuxOutput(
            lse if return_aux.lse else None,
            scores.detach().amax(-1) if return_aux.max_scores else None,
        )

    def _pattern(
        self, query: Tensor, score_mod: Any, mask_mod: Any, block_mask: Any, options: Any
    ) -> tuple[Any, ...] | None:
        """The last operands of `ir.attention`, or None if a kernel cannot run the two functions.

        They are recorded for one score, and what depends on it or its place is copied out.
        """
        score = torch.zeros((), device=query.device)
        place = [torch.zeros((), dtype=torch.int32, device=query.device) for _ in range(4)]
        with _Gathering():
            modified = score_mod(score, *place) if score_mod else score
            is_visible = mask_mod(*place) if mask_mod else place[0].new_ones((), dtype=torch.bool)
        if modified.requires_grad:
            return None
        blocks = [getattr(block_mask, name) for name in _BLOCKS] if block_mask else []
        block_size = list(map(self._numbers.fix, block_mask.BLOCK_SIZE if block_mask else ()))
        options = options and {name: self._numbers.fix(each) for name, each in options.items()}
        program, read = self._context.program, self._values.read
        with self._context.internal(ir.attention, [query]):
            given, results = list(map(read, (score, *place))), [read(modified), read(is_visible)]
            varying = ir.descendants_before(given, program.output)
            bodies = [sorted(_ancestors_among(each, varying) - {*given}) for each in results]
            body = [*bodies[0], *bodies[1]]
            used = dict.fromkeys(x for node in body for x in node.all_input_nodes)
            captured = [node for node in used if node not in varying]
            tables = [node for node in captured if ir.dtype_of(node)]
            sizes = [node for node in captured if isinstance(ir.val(node), torch.SymInt)]
            is_whole = len(tables) + len(sizes) == len(captured) and varying.issuperset(results)
            if not is_whole or not all(map(_is_for_one_score, body)):
                return None
            sources = (
                source_of(result, [*arguments, *tables, *sizes], nodes)
                for result, arguments, nodes in zip(results, (given, given[1:]), bodies, strict=True)
            )
            return (
                json.dumps(Pattern(next(sources), next(sources), block_size, options)),
                [None if each is None else read(each) for each in blocks],
                [program.convert(each, device=query.device) for each in tables],
                sizes,
            )


def _ancestors_among(node: fx.Node, nodes: set[fx.Node]) -> set[fx.Node]:
    return ir.ancestors(node, stop=lambda each: each not in nodes) & nodes


def _is_for_one_score(node: fx.Node) -> bool:
    """Whether it looks something up or computes on single numbers, as a kernel can."""
    if ir.packet(node) in (aten.index, aten.select):
        return True
    values = map(ir.val, (node, *node.all_input_nodes))
    is_aten = getattr(node.target, "namespace", None) == "aten" and not ir.is_random(node)
    return is_aten and not any(getattr(value, "ndim", 0) for value in values)


def _has_kernel(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, options: Any) -> bool:
    if not q.is_cuda or q.dtype == torch.float64 or min(q.shape[-1], v.shape[-1]) < LEAST_WIDTH:
        return False
    if block_mask is None:
        return True
    counts, sizes = (block_mask.kv_num_blocks, block_mask.q_num_blocks), block_mask.BLOCK_SIZE
    return all(
        count is not None and count.shape[-1] * size >= x.shape[2] and (options or not size % TILE)
        for count, size, x in zip(counts, sizes, (q, k), strict=True)
    )


def _mask_mod_of(block_mask: Any) -> Any:
    """A mask that was made from blocks has no function of its own."""
    if block_mask.mask_mod is not sys.modules[_MODULE].noop_mask:
        return block_mask.mask_mod
    table, (rows, columns) = block_mask.to_dense().bool(), block_mask.BLOCK_SIZE
    return lambda b, h, q, k: table[b % table.shape[0], h % table.shape[1], q // rows, k // columns]


def _whole_mask(mask_mod: Any, places: list[Tensor]) -> Tensor:
    mask = _for_each_score(mask_mod, places)
    return mask[tuple(slice(None if step else 1) for step in mask.stride())]


def _for_each_score(function: Any, places: list[Tensor], *scores: Tensor) -> Tensor:
    """`function` takes a score, if there are any, and its batch, head, query and key."""
    for axis in reversed(range(len(places))):
        in_dims = (*[0] * len(scores), *(0 if i == axis else None for i in range(len(places))))
        function = torch.vmap(function, in_dims)
    with _Gathering():
        return function(*scores, *places)


class _Gathering(TorchFunctionMode):
    """Torch reads the value of a 0-d index, which has many under `vmap`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if type(args[1]) is tuple else (args[1],)
            if all(isinstance(each, (Tensor, int)) for each in index):
                return aten.index(table, [torch.as_tensor(i, device=table.device) for i in index])
        return func(*args, **(kwargs or {}))
