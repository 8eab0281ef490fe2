"""Hands the launches of a user's Triton kernels to Inductor.

1. A launch becomes torch's `triton_kernel_wrapper_functional`, and Inductor compiles the kernel
   with its own. That happens inside Inductor's tracing: the wrapper knows a kernel by an index that
   differs between processes, so Inductor's cache must see our key in its place.
2. Where Inductor would change what the kernel does, or fail on it, Triton launches the kernel
   itself, from an op that writes in place.
"""

from __future__ import annotations

import dis
import math
import sys
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.operands import is_plain_view
from amppass.ir.user_kernels import Launch, contiguous_copies, launch_named, library

_OPTIONS_OF_THE_WRAPPER = ("num_warps", "num_stages")
_COPIES = (aten.clone.default, aten._to_copy.default, aten.contiguous.default)
_FILLS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.full, aten.full_like, aten.new_full)


def lower_launches(program: Program) -> None:
    for node in program.find(ir.triton_launch):
        given: Any = node.args
        key, reads, writes, sizes, _, condition = given
        origins = list(map(_origin, (*reads, *writes)))
        fresh = origins[len(reads) :]
        # Inductor drops a copy, and then writes to memory that the kernel reads by another pointer.
        is_apart = all(_is_allocation(each) and origins.count(each) == 1 for each in fresh)
        is_wrapped = is_apart and not condition and _suits_wrapper(launch_named(key), sizes)
        with program.before(node):
            node.update_arg(2, [_without_contents(program, each) for each in writes])
        node.target = _through_wrapper if is_wrapped else _through_triton


def _origin(node: fx.Node) -> fx.Node:
    while is_plain_view(node) or node.target in _COPIES:
        node = node.all_input_nodes[0]
    return node


def _is_allocation(node: fx.Node) -> bool:
    return ir.is_unwritten(node) or ir.packet(node) in _FILLS


def _without_contents(program: Program, node: fx.Node) -> fx.Node:
    """Memory that nothing has written yet need not be converted or copied."""
    if not ir.is_unwritten(_origin(node)):
        return node
    return program.make(aten.empty.memory_format, node, list(ir.val(node).shape))


def _suits_wrapper(launch: Launch, sizes: list[Any]) -> bool:
    settings = [launch.constants, *launch.choices]
    options = {name for each in settings for name in each} - set(launch.kernel.arg_names)
    if launch.numbers or not options <= {*_OPTIONS_OF_THE_WRAPPER, *_default_options(launch)}:
        return False
    # The wrapper copies the memory of each pointer that is written, so none may share it.
    places = [each.memory for each in launch.pointers]
    if any(each.is_written and places.count(each.memory) > 1 for each in launch.pointers):
        return False
    if any(each.is_written and sizes[i] != 0 for i, each in enumerate(launch.pointers)):
        return False
    variable = (each.name for each in launch.kernel.params if not each.is_constexpr)
    has_floats = any(isinstance(each.get(name), float) for name in variable for each in settings)
    integers = sizes[len(places) : len(places) + len(launch.integers)]
    has_symbols = any(isinstance(each, fx.Node) for each in integers)
    if (has_floats or has_symbols) and not _torch.wrapper_takes_any_number():
        return False
    is_literal = all(_is_literal(x) for each in settings for x in each.values())
    return is_literal and _can_be_copied(launch.kernel, set())


def _default_options(launch: Launch) -> list[str]:
    """Each `triton.Config` names its number of blocks in a cluster."""
    is_default = all(each.get("num_ctas") == 1 for each in launch.choices)
    return ["num_ctas"] * (is_default and len(launch.choices) > 1)


def _is_literal(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str, sys.modules["triton.language"].dtype)


def _can_be_copied(function: Any, seen: set[str]) -> bool:
    """Inductor copies a kernel's source into a file of its own, with only some kinds of globals."""
    triton, scope = sys.modules["triton"], function.fn.__globals__

    def is_copied(name: str, value: Any) -> bool:
        if isinstance(value, triton.JITFunction):
            is_own = name == value.__name__ and not value.__module__.startswith("triton.")
            return is_own and (name in seen or _can_be_copied(value, seen | {name}))
        if isinstance(value, triton.language.constexpr):
            return _is_literal(value.value) and not isinstance(value.value, triton.language.dtype)
        return (name, value) in (("tl", triton.language), ("triton", triton))

    names = {each.argval for each in dis.Bytecode(function.fn) if each.opname == "LOAD_GLOBAL"}
    return all(is_copied(name, scope[name]) for name in names & scope.keys())


def _launch_wrapped(
    key: str, reads: list[Tensor], writes: list[Tensor], sizes: list[Any], *_: Any
) -> list[Tensor]:
    results = contiguous_copies(writes)
    memories = [*(each.contiguous() for each in reads), *results]
    launch_named(key).run(memories, sizes, (), torch.library.wrap_triton)
    return results


def _launch_by_triton(
    key: str,
    reads: list[Tensor],
    writes: list[Tensor],
    sizes: list[Any],
    numbers: list[Tensor],
    condition: Tensor | None,
) -> list[Tensor]:
    results, ops = contiguous_copies(writes), torch.ops.amppass_triton
    op = ops.in_place_from_host if numbers or condition is not None else ops.in_place
    op(key, [each.contiguous() for each in reads], results, sizes, numbers, condition)
    return results


def _launch_in_place(
    key: str,
    reads: list[Tensor],
    writes: list[Tensor],
    sizes: list[int],
    numbers: list[Tensor],
    condition: Tensor | None,
) -> None:
    if condition is None or condition:
        taken = set(map(_torch.storage_address, writes))
        safe = (x.clone() if _torch.storage_address(x) in taken else x for x in reads)
        launch_named(key).run([*safe, *writes], sizes, numbers)


_OPERANDS = (
    "(str key, Tensor[] reads, Tensor{}[] writes, SymInt[] sizes, Tensor[] numbers,"
    " Tensor? condition)"
)
# Inductor traces through these two.
for _name, _function in (
    ("through_wrapper", _launch_wrapped),
    ("through_triton", _launch_by_triton),
):
    library.define(f"{_name}{_OPERANDS.format('')} -> Tensor[]")
    library.impl(_name, _function, "CompositeImplicitAutograd")
_through_wrapper = torch.ops.amppass_triton.through_wrapper.default
_through_triton = torch.ops.amppass_triton.through_triton.default
# A CUDA graph would keep what the host has read in the call that it was recorded in.
for _name, _tags in (("in_place", ()), ("in_place_from_host", (torch.Tag.cudagraph_unsafe,))):
    library.define(
        f"{_name}{_OPERANDS.format('(a!)')} -> ()",
        tags=(torch.Tag.needs_contiguous_strides, *_tags),
    )
    library.impl(_name, _launch_in_place, "CompositeExplicitAutograd")
    torch.library.register_fake(f"amppass_triton::{_name}", lambda *_: None, lib=library)
