"""Stores the feature maps of a convolutional net in 16 bits, where `autocast` does so too.

Such a net spends its time moving them between kernels. This concerns only a value that is made
from the results of 16-bit convolutions alone, so an image that is added to the output stays exact.

1. If a convolution reads a 16-bit copy of it, so does whatever reads it later, such as the sum at
   the end of a residual block.
2. A gradient that is held across a convolution, as that of a shortcut is, is held in 16 bits.
3. Max pooling runs in 16 bits if its result is narrowed anyway, and so does its derivative.

    y = conv(cast(x, f16)); y + x      ->      h = cast(x, f16); y = conv(h); y + cast(h, f32)
"""

from __future__ import annotations

import bisect
import operator
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.lowering.rewrites.conversions import stored_narrow

_POOL = aten.max_pool2d_with_indices.default
_POOL_BACKWARD = aten.max_pool2d_with_indices_backward.default
# These make a feature map from their first operand, besides those that work element by element.
_KEEP_MAPS = {_POOL, _POOL_BACKWARD, aten.native_batch_norm_backward.default, operator.getitem}
_KEEP_MAPS |= {aten._native_batch_norm_legit_functional.default, ir.cast}
_KEEP_MAPS |= {aten._native_batch_norm_legit_no_training.default}


def store_feature_maps_narrow(program: Program) -> None:
    convolutions = [
        node
        for node in program.nodes
        if ir.packet(node) in ir.CONVOLUTIONS and ir.dtype_of(node.args[0]) in ir.HALF_DTYPES
    ]
    if not convolutions:
        return
    dtype, maps = ir.dtype_of(convolutions[0].args[0]), _feature_maps(program, convolutions)
    for pool in program.find(_POOL):
        if pool in maps and (pool.args[0] in maps) and ir.dtype_of(pool.args[0]) == torch.float32:
            _pool_narrow(program, pool, dtype)
    for value, is_gradient in maps.items():
        if ir.dtype_of(value) != torch.float32 or value.target is ir.cast:
            continue
        readers = [user for user in value.users if _may_read_narrow(user)]
        following = convolutions[bisect.bisect(convolutions, value) :]
        late = [user for user in readers if following and user > following[0]]
        if late and (copy := _narrow_copy(value)):
            _read_from(program, value, copy, [user for user in late if user > copy])
        elif late and is_gradient and len(readers) == len(value.users) > 1:
            with program.after(value):
                copy = stored_narrow(program, value, dtype)
            _read_from(program, value, copy, readers)
    program.remove_dead_code()


def _feature_maps(program: Program, convolutions: list[fx.Node]) -> dict[fx.Node, bool]:
    """The values that are made from these convolutions alone, and whether each is a gradient."""
    maps = {node: ir.packet(node) is aten.convolution_backward for node in convolutions}
    for node in program.nodes:
        is_elementwise = ir.is_pointwise(node)
        if ir.notes(node).keep_fp32 or not (is_elementwise or node.target in _KEEP_MAPS):
            continue
        if node.target is operator.getitem and node.args[1]:
            continue
        operands = node.all_input_nodes[: None if is_elementwise else 1]
        large = [x for x in operands if not is_elementwise or _has_shape_of(x, node)]
        # A gradient is rounded by the convolutions that it reaches, wherever it has started.
        if any(maps.get(x) for x in large):
            maps[node] = True
        elif large and all(x in maps for x in large):
            maps[node] = False
    return maps


def _has_shape_of(node: fx.Node, other: fx.Node) -> bool:
    shapes = [tuple(getattr(ir.val(each), "shape", ())) for each in (node, other)]
    return len(shapes[0]) == len(shapes[1]) and symbols.known_equal(*shapes)


def _may_read_narrow(user: fx.Node) -> bool:
    is_exact = user.op == "output" or user.target in (ir.overflow_check, ir.unscale)
    return not (is_exact or ir.notes(user).keep_fp32 or ir.is_heavy(user) or ir.is_view(user))


def _narrow_copy(value: fx.Node) -> fx.Node | None:
    casts = (user for user in value.users if user.target is ir.cast)
    return next((cast for cast in casts if cast.args[1] in ir.HALF_DTYPES), None)


def _read_from(program: Program, value: fx.Node, copy: fx.Node, readers: list[fx.Node]) -> None:
    for reader in readers:
        with program.before(reader):  # a cast for each, since Inductor stores what is shared
            reader.replace_input_with(value, program.emit(ir.cast, copy, torch.float32))


def _pool_narrow(program: Program, pool: Any, dtype: Any) -> None:
    items, given = {item.args[1]: item for item in pool.users}, pool.args[0]
    if 0 not in items or not _narrow_copy(items[0]):
        return
    if not all(
        _may_read_narrow(user) or user.target is ir.overflow_check for user in items[0].users
    ):
        return
    for check in [user for user in items[0].users if user.target is ir.overflow_check]:
        check.update_arg(0, given)  # that is where it is narrowed now
    with program.before(pool):
        narrow = stored_narrow(program, given, dtype)
    backwards = [user for user in given.users if user.target is _POOL_BACKWARD]
    signs = [user for user in given.users if user.target is aten.threshold_backward.default]
    _read_from(program, given, narrow, [user for user in signs if not user.args[2]])
    for node in (pool, *backwards):
        node.replace_input_with(given, narrow)
        if node is not pool:
            with program.before(node):
                node.update_arg(0, stored_narrow(program, node.args[0], dtype))
        for result, wide in program.retype(node):
            with program.after(result):
                stored = program.replace_uses(result, _torch.materialized, result)
                program.replace_uses(stored, ir.cast, stored, wide)
