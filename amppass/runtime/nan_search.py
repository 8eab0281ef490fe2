"""Puts into words what was first to be not finite in a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import SkipCause
from amppass.runtime import probes
from amppass.runtime.kept_inputs import InputsGone
from amppass.runtime.launch import Launcher
from amppass.runtime.state import State


def describe(cause: SkipCause, launcher: Launcher, fetched: Sequence[Any], state: State) -> str:
    """For the loss or a gradient, this runs the call again in fp32, and waits for the device."""
    if cause.kind == "input":
        return f"the input {cause.name} was not finite ({cause.where})"
    if cause.kind == "overflow":
        return f"a forward node{_inside(cause.name)} overflowed float16 ({cause.where})"
    is_loss = cause.kind == "loss"
    subject = f"the gradient of {cause.name}" if cause.name else "a gradient"
    plainly = f"{'the loss' if is_loss else subject} was first to be not finite"
    try:
        with torch.autograd.set_detect_anomaly(False):
            probe = probes.forward_probe if is_loss else probes.backward_probe
            nodes, sizes = launcher.replay(probe, fetched, state)
    except InputsGone:
        return f"{plainly}, and its batch is gone, so the call was not rerun ({cause.where})"
    except (RuntimeError, IndexError) as error:  # such as a lack of memory
        return f"{plainly}, and the call could not be rerun: {type(error).__name__} ({cause.where})"
    captured, found = launcher.trace.program, dict(zip(nodes, sizes, strict=True))
    if is_loss:
        if node := probes.first_spoiled(found):
            return _first(node, captured)
        return f"a forward node made the loss not finite, but not when rerun ({cause.where})"
    if origin := probes.spoiled_derivative(found):
        derivative, root = origin
        text = f"{_first(derivative, captured)}, and spoiled {subject}"
        if ir.notes(root).forward_op != ir.notes(derivative).forward_op:
            text += (
                f". It read a value that {_name(root, captured)} had made so ({ir.line_of(root)})"
            )
        return text
    if not (largest := probes.largest_product(found)):
        return f"{plainly}, but not when rerun in float32 ({cause.where})"
    return (
        f"{plainly}, but not when rerun in float32, where {_name(largest[0], captured)} has the "
        f"largest gradient, {largest[1]:.3g} ({_lines(largest[0], captured)})"
    )


def raise_on_anomaly(
    launcher: Launcher, fetched: Sequence[Any], state: State, trusted: int
) -> None:
    """Raise where `detect_anomaly` would in the fp32 step. Nothing has been launched yet."""
    try:
        with torch.autograd.set_detect_anomaly(False):
            (nodes, guesses), answers = launcher.replay(probes.anomaly_probe, fetched, state, True)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return  # the launch fails too, and knows whether a wrong guess is to blame
    node = next((n for n, size in zip(nodes, answers, strict=False) if math.isnan(size)), None)
    if node is None:
        return
    for (index, asked, assumed), seen in zip(guesses, answers[len(nodes) :], strict=True):
        if index >= trusted and asked < node and seen != assumed:
            return  # the step goes another way
    anomaly = ir.notes(node).anomaly
    assert anomaly
    derivative, output = anomaly
    forward = _forward_of(node, launcher.trace.program) or node
    own = "" if ir.line_of(forward) == ir.line_of(node) else node.meta["stack_trace"]
    raise AmpError(
        f"Function '{derivative}' returned nan values in its {output}th output. The forward call "
        f"that caused it{_inside(ir.module_of(forward))}:\n{forward.meta['stack_trace']}"
        + (f"The backward code that made them:\n{own}" if own else "")
        + "This call has changed nothing."
    )


def _inside(module: str) -> str:
    return f" in {module}" if module else ""


def _first(node: fx.Node, captured: ir.Program) -> str:
    verb = "was not finite" if node.op == "placeholder" else "was first to be not finite"
    return f"{_name(node, captured)} {verb} ({_lines(node, captured)})"


def _name(node: fx.Node, captured: ir.Program) -> str:
    if node.op == "placeholder":
        return f"the input {ir.notes(node).source or node.name}"
    place, derivative = _inside(ir.module_of(node)), ir.notes(node).derivative
    if not derivative:
        return f"the forward node {node.name}{place}"
    forward = _forward_of(node, captured)
    if derivative.endswith("Backward"):  # of an autograd.Function, which has many ops
        op = derivative.removesuffix("Backward")
    else:
        op = _torch.op_name(forward.target).lstrip("_") if forward else ""
    return f"the derivative {derivative}{f' of {op}' if op else ''}{place}"


def _lines(node: fx.Node, captured: ir.Program) -> str:
    """Code that runs in the backward pass, such as a hook, has a line besides the forward's."""
    forward = _forward_of(node, captured) or node
    return "; in the backward pass, ".join(dict.fromkeys(map(ir.line_of, (forward, node))))


def _forward_of(node: fx.Node, captured: ir.Program) -> fx.Node | None:
    if not ir.notes(node).derivative:
        return None
    calls = (each for each in captured.graph.nodes if each.op == "call_function")
    same = [each for each in calls if ir.notes(each).forward_op == ir.notes(node).forward_op]
    return next((each for each in same if not ir.notes(each).derivative), None)
