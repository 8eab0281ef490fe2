"""Each of torch's attention kernels, and its derivative.

Making one of these emits the forward, and `backward` emits the gradients of q, k and v. Operands
are prepared as `scaled_dot_product_attention` prepares them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from amppass import _torch, symbols
from amppass.ir.flex import flex_attention, flex_attention_backward
from amppass.ir.nodes import cast, dtype_of, val
from amppass.ir.ops import HALF_DTYPES, aten
from amppass.ir.program import Program

# The fused CUDA kernels read this many elements at a time.
VECTOR = 8
# The bool masks that have been turned into numbers, since all layers tend to share one.
Masks = dict[Any, fx.Node]


class Operands(NamedTuple):
    q: fx.Node
    k: fx.Node
    v: fx.Node
    mask: fx.Node | None
    dropout: float
    causal: bool
    scale: float | None


def backend_for(
    program: Program, args: Any, allowed: list[SDPBackend], repeats_heads: bool = False
) -> SDPBackend:
    """The kernel that torch would pick for the arguments of an `attention`."""
    *operands, mask, dropout, causal, scale, gqa = fx.map_arg(args, val)
    if repeats_heads:
        with program.faking():
            heads = operands[0].shape[1]
            operands[1:] = [x.new_empty(x.shape[0], heads, *x.shape[2:]) for x in operands[1:]]
    q, k, v = (program.fake_like(x).requires_grad_() for x in operands)  # some kernels only infer
    with sdpa_kernel(allowed), program.faking(), torch.enable_grad():
        return _torch.attention_backend_for(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=gqa
        )


class Attention:
    out: fx.Node

    def __init__(self, program: Program, given: Operands, masks: Masks | None = None) -> None:
        self._program, self._emit, self._given = program, program.emit, given
        self._masks = {} if masks is None else masks
        self._forward(*given)

    def _forward(self, *operands: Any) -> None:
        raise NotImplementedError

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        """Under a checkpoint, `qkv` have been computed again, so the forward's need not be held."""
        raise NotImplementedError

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """The results of a kernel. One that is no tensor, such as a length, is known already."""
        node = self._emit(op.default, *args, **kwargs)
        return [
            self._program.item(node, index) if isinstance(value, Tensor) else value
            for index, value in enumerate(val(node))
        ]

    def _added(self, mask: Any) -> fx.Node | None:
        """Only minus infinity will do: any finite number leaves a row that is masked out whole to
        attend to everything, where torch gives zeros.
        """
        if dtype_of(mask) != torch.bool:
            return mask
        like = val(self._given.q)
        if (key := (mask, like.dtype)) not in self._masks:
            numbers = (self._program.scalar(n, like.dtype, like.device) for n in (0.0, -math.inf))
            self._masks[key] = self._emit(aten.where.self, mask, *numbers)
        return self._masks[key]

    def _scale(self) -> float:
        scale, width = self._given.scale, val(self._given.q).shape[-1]
        return 1 / math.sqrt(int(width)) if scale is None else scale

    def _padded(self, node: fx.Node) -> fx.Node:
        extra = -val(node).shape[-1] % VECTOR
        is_whole = symbols.known_equal(extra, 0)
        return node if is_whole else self._emit(aten.constant_pad_nd.default, node, [0, extra])

    def _cut(self, node: fx.Node, like: fx.Node, dim: int = -1) -> fx.Node:
        size = val(like).shape[dim]
        is_whole = symbols.known_equal(val(node).shape[dim], size)
        return node if is_whole else self._emit(aten.slice.Tensor, node, dim, 0, size)

    def _for_each_head(self, node: fx.Node) -> fx.Node:
        """Keys or values, repeated for the heads of the queries that share them."""
        batch, heads, *rest = val(node).shape
        wanted = val(self._given.q).shape[1]
        if wanted <= heads:
            return node
        grouped = self._emit(aten.unsqueeze.default, node, 2)
        spread = self._emit(aten.expand.default, grouped, [batch, heads, wanted // heads, *rest])
        return self._emit(aten.reshape.default, spread, [batch, wanted, *rest])

    def _summed_to_operands(self, gradients: list[fx.Node]) -> list[fx.Node]:
        """The derivative of `_for_each_head`, and of broadcasting."""
        summed = []
        for grad, operand in zip(gradients, self._given, strict=False):
            shape, made = val(operand).shape, val(grad).shape
            if not symbols.known_equal(tuple(shape), tuple(made)):
                groups = [shape[0], made[0] // shape[0], shape[1], made[1] // shape[1], *shape[2:]]
                grouped = self._emit(aten.reshape.default, grad, groups)
                grad = self._emit(aten.sum.dim_IntList, grouped, [1, 3])
            summed.append(grad)
        return summed


class Flash(Attention):
    def _forward(self, *operands: Any) -> None:
        *qkv, _, dropout, causal, _ = operands
        padded = map(self._padded, qkv)
        op = aten._scaled_dot_product_flash_attention
        self._results = self._call(op, *padded, dropout, causal, scale=self._scale())
        self.out = self._cut(self._results[0], qkv[2])

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        out, logsumexp, *lengths, seed, offset, _ = self._results
        gradients = self._call(
            aten._scaled_dot_product_flash_attention_backward,
            *(*map(self._padded, (grad, *qkv)), out, logsumexp, *lengths),
            *(self._given.dropout, self._given.causal, seed, offset),
            scale=self._scale(),
        )
        return list(map(self._cut, gradients, qkv))


class Cudnn(Attention):
    """Its lengths are rounded up to whole tiles, which it would compute anyway, in two cases.

    - They change. cuDNN builds a kernel for each new length, which takes as long as many steps.
    - With a mask and half a tile of keys left over, its backward scores the other half as zero.
      That makes NaN of a row whose true scores are very low (pytorch#196678).
    """

    TILE = 128

    @staticmethod
    def can_hide_keys(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> bool:
        """Whether keys can be added that no query sees."""
        return mask is not None or (causal and symbols.known_equal(q.shape[2], k.shape[2]))

    def _forward(self, *operands: Any) -> None:
        q, k, v, mask, dropout, causal, scale = operands
        queries, keys = (val(x).shape[2] for x in (q, k))
        changes = type(queries) is not int or type(keys) is not int
        self._rounds = self.can_hide_keys(val(q), val(k), mask and val(mask), causal) and (
            changes or (mask is not None and keys % self.TILE == self.TILE // 2)
        )
        self._bias = None if mask is None else self._bias_from(mask, keys)
        op, qkv = aten._scaled_dot_product_cudnn_attention, map(self._lengthened, (q, k, v))
        self._results = self._call(op, *qkv, self._bias, True, dropout, causal, scale=scale)
        self.out = self._shortened(self._results[0], q)

    def _bias_from(self, mask: Any, keys: Any) -> fx.Node:
        if (key := (mask, dtype_of(self._given.q), str(keys), self._rounds)) not in self._masks:
            # The kernel would read a mask of another dtype as if it had that of the queries.
            bias = self._program.convert(self._added(mask) or mask, dtype=key[1])
            if self._rounds:
                *outer, rows, _ = val(bias).shape
                bias = self._emit(aten.expand.default, bias, [*outer, rows, keys])
                bias = self._whole_tiles(bias, -1, -math.inf)
                bias = bias if symbols.known_equal(rows, 1) else self._whole_tiles(bias, -2, 0.0)
            self._masks[key] = bias
        return self._masks[key]

    def _whole_tiles(self, node: fx.Node, dim: int, filler: float) -> fx.Node:
        length = val(node).shape[dim]
        extra = (length + self.TILE - 1) // self.TILE * self.TILE - length
        padding = [0, 0] * (-dim - 1) + [0, extra]
        return self._emit(aten.constant_pad_nd.default, node, padding, filler)

    def _lengthened(self, node: fx.Node) -> fx.Node:
        """The heads of a token stay together in memory, where a model has them."""
        if not self._rounds:
            return node
        by_token = self._whole_tiles(self._emit(aten.transpose.int, node, 1, 2), -3, 0.0)
        return self._emit(aten.transpose.int, self._emit(aten.contiguous.default, by_token), 1, 2)

    def _shortened(self, node: fx.Node, like: fx.Node) -> fx.Node:
        """A slice would have gaps at some lengths and none at others, and be compiled for each."""
        if not self._rounds:
            return node
        emit, given = self._emit, val(like)
        tokens = emit(aten.arange.default, given.shape[2], device=given.device)
        by_token = emit(aten.index_select.default, emit(aten.transpose.int, node, 1, 2), 1, tokens)
        return emit(aten.transpose.int, by_token, 1, 2)

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        *_, dropout, causal, scale = self._given
        out, logsumexp, *lengths, seed, offset, _ = self._results
        gradients = self._call(
            aten._scaled_dot_product_cudnn_attention_backward,
            *(*map(self._lengthened, (grad, *qkv)), out, logsumexp, seed, offset, self._bias),
            *(*lengths, dropout, causal),
            scale=scale,
        )
        return list(map(self._shortened, gradients, qkv))


class Efficient(Attention):
    def _forward(self, *operands: Any) -> None:
        q, k, v, mask, dropout, causal, scale = operands
        qkv, self._full_bias = (q, *map(self._for_each_head, (k, v))), self._bias(mask)
        op = aten._scaled_dot_product_efficient_attention
        self._results = self._call(op, *qkv, self._full_bias, True, dropout, causal, scale=scale)
        self.out = self._results[0]

    def _bias(self, mask: Any) -> fx.Node | None:
        """It has every dimension of the scores, and each of its rows starts a vector."""
        if (bias := self._added(mask)) is None:
            return None
        rows = self._emit(aten.contiguous.default, self._padded(bias))
        scores = [*val(self._given.q).shape[:3], val(self._given.k).shape[2]]
        return self._emit(aten.expand.default, self._cut(rows, bias), scores)

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        *_, dropout, causal, scale = self._given
        gradients = self._call(
            aten._scaled_dot_product_efficient_attention_backward,
            *(grad, *map(self._for_each_head, qkv), self._full_bias, *self._results),
            *(dropout, [True, True, True, False], causal),
            scale=scale,
        )
        return self._summed_to_operands(gradients[:3])


class CpuFlash(Attention):
    def _forward(self, *operands: Any) -> None:
        *qkv, mask, dropout, causal, scale = operands
        self._options = {"attn_mask": self._added(mask), "scale": scale}
        op = aten._scaled_dot_product_flash_attention_for_cpu
        self._results = self._call(op, *qkv, dropout, causal, **self._options)
        self.out = self._results[0]

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        *_, dropout, causal, _ = self._given
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return self._call(op, grad, *qkv, *self._results, dropout, causal, **self._options)


class Flex(Attention):
    """`pattern` has the operands that an `attention` takes for `flex_attention` alone."""

    def __init__(self, program: Program, given: Operands, pattern: Any) -> None:
        self._settings = given.scale, *pattern
        super().__init__(program, given)

    def _forward(self, *operands: Any) -> None:
        self._results = self._call(flex_attention.overloadpacket, *operands[:3], *self._settings)
        self.out = self._results[0]

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        op = flex_attention_backward.overloadpacket
        return self._call(op, grad, *qkv, *self._settings, *self._results)


class ByMatmuls(Attention):
    """The scores are in fp32: in bf16, one of 100 would be off by 0.25, and its weight by 28%."""

    def _forward(self, *operands: Any) -> None:
        emit, (q, k, v, mask, dropout, causal, _) = self._emit, operands
        q, k, v = self._qkv = [self._packed(x) for x in (q, *map(self._for_each_head, (k, v)))]
        scores = self._matmul(self._wide(q), self._t(self._wide(k)))
        scores = emit(aten.mul.Tensor, scores, self._scale())
        if mask is not None:
            scores = emit(aten.add.Tensor, scores, self._added(mask))
        if causal:
            like = val(scores)
            ones = emit(aten.ones.default, like.shape[-2:], dtype=torch.bool, device=like.device)
            future = emit(aten.triu.default, ones, 1)
            scores = emit(aten.masked_fill.Scalar, scores, future, -math.inf)
        if mask is None:
            weights = emit(aten._softmax.default, scores, -1, False)
        else:  # a row that is masked out gives zeros, as in the fused kernels
            weights = emit(aten._safe_softmax.default, scores, -1)
        self._weights = self._dropped = self._narrow(weights)
        if dropout:
            dropped, self._kept = self._call(aten.native_dropout, weights, dropout, True)
            self._dropped = self._narrow(dropped)
        self.out = self._matmul(self._dropped, v)

    def backward(self, grad: Any, *qkv: Any) -> list[fx.Node]:
        emit, (q, k, v), grad = self._emit, self._qkv, self._packed(grad)
        of_weights, weights = self._wide(self._matmul(grad, self._t(v))), self._wide(self._weights)
        if dropout := self._given.dropout:
            gain = 1 / (1 - dropout) if dropout < 1 else 0.0
            of_weights = emit(aten.native_dropout_backward.default, of_weights, self._kept, gain)
        softmax = aten._softmax_backward_data.default
        of_scores = emit(softmax, of_weights, weights, -1, dtype_of(weights))
        of_scores = self._narrow(emit(aten.mul.Tensor, of_scores, self._scale()))
        factors = (of_scores, k), (self._t(of_scores), q), (self._t(self._dropped), grad)
        return self._summed_to_operands([self._matmul(*pair) for pair in factors])

    def _packed(self, node: fx.Node) -> fx.Node:
        return self._emit(aten.contiguous.default, node)

    def _matmul(self, a: fx.Node, b: fx.Node) -> fx.Node:
        """As a `bmm`, which the later stages know."""
        emit, shapes = self._emit, [val(x).shape for x in (a, b)]
        batch = torch.broadcast_shapes(*(shape[:2] for shape in shapes))
        flat = [
            emit(aten.flatten.using_ints, emit(aten.expand.default, x, [*batch, *shape[2:]]), 0, 1)
            for x, shape in zip((a, b), shapes, strict=True)
        ]
        product = emit(aten.bmm.default, *flat)
        return emit(aten.reshape.default, product, [*batch, shapes[0][2], shapes[1][3]])

    def _t(self, node: fx.Node) -> fx.Node:
        return self._emit(aten.transpose.int, node, -2, -1)

    def _wide(self, node: fx.Node) -> fx.Node:
        is_half = dtype_of(node) in HALF_DTYPES
        return self._emit(cast, node, torch.float32) if is_half else node

    def _narrow(self, node: fx.Node) -> fx.Node:
        dtype = dtype_of(self._given.q)
        return node if dtype_of(node) == dtype else self._emit(cast, node, dtype)
