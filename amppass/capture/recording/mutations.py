"""The pure form of each op that writes to its arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.operands import written_names

# These update running statistics, though their schemas do not say so.
BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
BATCH_NORM_BACKWARDS = (aten.cudnn_batch_norm_backward, aten.miopen_batch_norm_backward)


def _signature(op: _torch.OpOverload) -> list[tuple[str, bool]]:
    arguments = (argument for argument in _torch.schema(op).arguments if not argument.is_out)
    return [(str(argument.type), argument.kwarg_only) for argument in arguments]


@functools.cache
def pure_form(op: _torch.OpOverload) -> _torch.OpOverload | None:
    """The op that takes the same arguments and returns what this one writes."""
    name = _torch.op_name(op)
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (stem, f"{stem}_functional") if op.namespace == "aten" else ():
        packet = getattr(aten, candidate, None)
        for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
            signature = _signature(overload)
            # A factory such as randn takes its dtype from keywords, and its out= form does not.
            extra = _torch.schema(overload).arguments[len(_signature(op)) :]
            fits = signature[: len(_signature(op))] == _signature(op)
            if fits and all(arg.kwarg_only for arg in extra) and not written_names(overload):
                return overload
    return None


def emit_pure(
    program: Program, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any]
) -> fx.Node:
    """A node whose last results are the new values of the arguments that `op` writes."""
    is_strided_mask = op is aten.bernoulli_.float and not ir.val(args[0]).is_contiguous()
    pure = ir.bernoulli if is_strided_mask else pure_form(op)
    if pure is None:
        return program.emit(_torch.auto_functionalized, op, **_torch.by_name(op, args, kwargs))
    outs = {argument.name for argument in _torch.schema(op).arguments if argument.is_out}
    kept = {name: value for name, value in kwargs.items() if name not in outs}
    takes = {argument.name for argument in _torch.schema(pure).arguments}
    if outs and {"dtype", "device"} <= takes:
        out = ir.val(kwargs[next(iter(outs))])
        kept |= {"dtype": out.dtype, "device": out.device}
    rest = _torch.schema(op).arguments[len(args) :]
    defaults = [a.default_value for a in rest if not a.kwarg_only]  # the pure form may lack them
    return program.emit(pure, *args, *defaults, **kept)


def emit_batch_norm(program: Program, op: Any, args: Any) -> tuple[list[fx.Node], list[fx.Node]]:
    """The results of a batch norm, and its new running mean and variance if it has any."""
    x, weight, bias, mean, _, training, momentum, eps = args
    if mean is None:
        pure = aten._native_batch_norm_legit.no_stats
        node = program.emit(pure, x, weight, bias, training, momentum, eps)
    elif training:
        node = program.emit(aten._native_batch_norm_legit_functional.default, *args)
    else:
        node = program.emit(
            aten._native_batch_norm_legit_no_training.default, *args[:5], momentum, eps
        )
    items = [program.item(node, index) for index in range(len(ir.val(node)))]
    results = items[:3]
    if op is aten.cudnn_batch_norm.default:
        device = ir.val(x).device
        results.append(
            program.emit(aten.empty.memory_format, [0], dtype=torch.uint8, device=device)
        )
    return results, items[3:]


def native_batch_norm_backward(args: Any) -> tuple[Any, tuple[Any, ...]]:
    """The op and arguments that stand for the backward of cuDNN's or MIOpen's batch norm."""
    x, grad, *rest = args[:7]
    return aten.native_batch_norm_backward.default, (grad, x, *rest, True, args[7], [True] * 3)
