"""Makes a model that is stored in 16 bits train as it would in fp32.

1. If a parameter or a written tensor is stored in 16 bits, the whole step computes in fp32, its
   casts to a parameter's dtype included. The cast pass then narrows what is worth it. Any other
   cast of the user's still rounds, and so does one that is cast straight up again.
2. A trained, written or accumulated tensor gets an fp32 master as a further input. It is read
   through `follow`, which takes the stored value wherever that has been changed from outside. A
   large weight's master holds only what the weight lacks, in one of the forms of `ir.masters`.
3. A write goes to the master, and rounded to the stored tensor.
4. Results get back the dtype that the step gave them. New optimizer state stays in fp32, and any
   other new state is reported in both forms, but for a gradient that has served its update.
5. Left alone: the operands of ops that depend on their bits, or that are not ATen's. So is what an
   optimizer makes or keeps in 16 bits, since it has seen its weights and gradients in fp32.

    copy_(p, f(p))      ->      new = f(follow(m, p)); copy_(m, new); copy_(p, cast(new, f16))
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten


def _is_half(node: Any) -> bool:
    return ir.dtype_of(node) in ir.HALF_DTYPES


def add_masters(program: Program, is_compact: bool = False) -> None:
    written, own = {write.args[0] for write in program.writes}, _optimizers_own(program)
    stored = [node for node in program.inputs if _is_half(node) and node not in own]
    trained = [
        n for n in stored if n in written or (ir.notes(n).trains and ir.notes(n).role != "argument")
    ]
    if not trained and not any(ir.notes(node).role == "parameter" for node in stored):
        return
    narrow = {n: ir.dtype_of(n) for n in program.nodes if _is_half(n) and n not in own}
    of_model = {ir.dtype_of(node) for node in stored if ir.notes(node).role == "parameter"}
    roundings = {node for node in narrow if _is_meant_to_round(node, of_model)}
    forms = {node: _form_of_master(node, is_compact) for node in trained}
    masters = {node: _widen_input(program, node, forms.get(node)) for node in stored}
    for node in program.nodes:
        if node in roundings:
            _cast_up(program, node)
        elif node in own:
            _narrow_operands(program, node, narrow)
        elif node.op == "call_function" and not ir.is_write(node) and not ir.notes(node).widens:
            narrow |= _widen_operands(program, node, own)
            _widen_call(program, node, narrow)
        elif node.op == "get_attr" and _is_half(node):
            _cast_up(program, node)
    ending = _Ending(program, narrow, {node: m for node, m in masters.items() if m})
    ending.narrow_outputs()
    ending.narrow_writes()
    for node in program.find(aten._to_copy.default):
        if ir.notes(node).view == "converts" and program.output not in node.users:
            program.bypass(node)
    program.remove_dead_code()


def _has_half(node: fx.Node) -> bool:
    results = _torch.pytree.tree_leaves(ir.val(node))
    return any(getattr(result, "dtype", None) in ir.HALF_DTYPES for result in results)


def _optimizers_own(program: Program) -> set[fx.Node]:
    """The 16-bit values that start in an optimizer, and the ops on them."""
    own = {node for node in program.inputs if ir.notes(node).of_optimizer and _is_half(node)}
    for node in (node for node in program.nodes if node.op == "call_function"):
        notes, halves = ir.notes(node), [n in own for n in node.all_input_nodes if _has_half(n)]
        is_inside = notes.view == "wide" or (notes.in_optimizer and not notes.view)
        if node.target is ir.propose and node.args[1].op == "placeholder":  # type: ignore[union-attr]
            is_own = node.args[1] in own
        elif halves:
            is_own = all(halves) or (is_inside and any(halves))
        else:
            is_own = is_inside and _has_half(node)
        if is_own:
            own.add(node)
    return own


def _is_meant_to_round(node: fx.Node, of_model: set[Any]) -> bool:
    """Code for a 16-bit model casts to its dtype only so that two operands agree."""
    if node.target is not aten._to_copy.default or _is_half(node.args[0]):
        return False
    if ir.notes(node).view:
        return False
    if ir.notes(node).phase == "backward" and ir.dtype_of(node) in of_model:
        return False  # autograd's cast of a gradient
    is_undone = all(
        n.target is aten._to_copy.default and not (_is_half(n) or ir.notes(n).view)
        for n in node.users
    )
    return is_undone or ir.dtype_of(node) not in of_model


def _cast_up(program: Program, node: fx.Node) -> None:
    with program.after(node):
        ir.notes(program.replace_uses(node, ir.cast, node, torch.float32)).widens = True


def _form_of_master(node: fx.Node, is_compact: bool) -> torch.dtype:
    size = ir.val(node).numel()
    if ir.notes(node).role != "parameter" or type(size) is not int or size <= ir.SMALL:
        return torch.float32
    if is_compact:
        return torch.int8
    return torch.int16 if ir.dtype_of(node) == torch.bfloat16 else torch.float32


def _widen_input(program: Program, node: fx.Node, form: torch.dtype | None) -> fx.Node | None:
    if not form:
        _cast_up(program, node)
        return None
    master = program.input_beside("master", ir.notes(node).source, ir.val(node), form)
    with program.after(node):
        ir.notes(program.replace_uses(node, ir.follow, master, node)).widens = True
    return master


def _stored_dtype(node: fx.Node, narrow: dict[fx.Node, Any]) -> torch.dtype | None:
    return narrow.get(ir.widened_from(node) or node)


def _narrow_operands(program: Program, node: fx.Node, narrow: dict[fx.Node, Any]) -> None:
    def as_before(arg: fx.Node) -> fx.Node:
        dtype = _stored_dtype(arg, narrow)
        return program.emit(ir.cast, arg, dtype) if dtype else arg

    with program.before(node):
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), as_before)


def _widen_operands(program: Program, node: fx.Node, own: set[fx.Node]) -> dict[fx.Node, Any]:
    """Returns the casts, each with the dtype that it came from."""
    casts = {}
    for operand in (each for each in node.all_input_nodes if each in own and _is_half(each)):
        with program.before(node):
            wide = program.emit(ir.cast, operand, torch.float32)
        casts[wide] = ir.dtype_of(operand)
        node.replace_input_with(operand, wide)
    return casts


def _widen_call(program: Program, node: fx.Node, narrow: dict[fx.Node, Any]) -> None:
    is_ours = getattr(node.target, "namespace", "") in ("aten", "amppass") or ir.is_collective(node)
    if node.target is operator.getitem or not isinstance(ir.val(node), (torch.Tensor, tuple, list)):
        return
    if not is_ours or node.target in (aten.view.dtype, ir.opaque):
        _narrow_operands(program, node, narrow)
        for result in filter(
            _is_half, [node, *(u for u in node.users if u.target is operator.getitem)]
        ):
            _cast_up(program, result)
        return

    def wide(arg: Any) -> Any:
        return torch.float32 if isinstance(arg, torch.dtype) and arg in ir.HALF_DTYPES else arg

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), wide)
    if ir.packet(node) in (aten._softmax, aten._log_softmax):
        node.update_arg(2, False)  # half_to_float
    if _has_half(node):
        program.retype(node)


class _Ending:
    """Gives outputs and writes the dtypes that the user's tensors have."""

    def __init__(
        self, program: Program, narrow: dict[fx.Node, Any], masters: dict[fx.Node, fx.Node]
    ) -> None:
        self._program, self._narrow, self._masters = program, narrow, masters

    def _rounded(self, node: Any, dtype: Any) -> fx.Node:
        if node.target is ir.propose:
            rounded = self._program.emit(ir.propose, *(self._rounded(a, dtype) for a in node.args))
        elif stored := ir.widened_from(node):
            return stored
        elif node.target is aten.full.default and not ir.val(node).ndim:  # a cleared gradient
            return self._program.scalar(node.args[1], dtype, ir.val(node).device)
        else:
            rounded = self._program.emit(ir.cast, node, dtype)
        return _noted_like(node, rounded)

    def _for_master(self, proposal: Any, stored: fx.Node, master: fx.Node) -> fx.Node:
        if (form := ir.dtype_of(master)) == torch.float32:
            return proposal
        emit, new = self._program.emit, proposal.args[0]
        with self._program.epilogue(like=proposal):
            rest = _noted_like(new, emit(ir.remainder, new, ir.dtype_of(stored), form))
            return _noted_like(proposal, emit(ir.propose, rest, master))

    def narrow_outputs(self) -> None:
        program = self._program
        weights = (w for w in program.writes if ir.weight_behind(w.all_input_nodes[0]))
        in_update = ir.ancestors(*weights)
        for index, node in enumerate(program.outputs):
            dtype = _stored_dtype(node, self._narrow)
            if dtype and not ir.notes(node).optimizer_state:
                with program.epilogue(like=node):
                    program.set_output(index, self._rounded(node, dtype))
                is_spent = ir.notes(node).is_stale and _before_casts(node.args[0]) in in_update
                if ir.notes(node).state and not is_spent:
                    old = ir.widened_from(node.all_input_nodes[-1])
                    name = ir.notes(old).source if old and ir.notes(old).role != "grad" else ""
                    program.add_output(node, ir.Output("master", name, index))

    def narrow_writes(self) -> None:
        program = self._program
        for write in program.writes:
            target, value = write.all_input_nodes
            if stored := ir.widened_from(target):
                with program.epilogue(like=value):
                    write.args = stored, self._rounded(value, ir.dtype_of(stored))
                if master := self._masters.get(stored):
                    program.write(master, self._for_master(value, stored, master))


def _before_casts(node: Any) -> fx.Node:
    while node.target in (aten._to_copy.default, aten.clone.default, aten.copy.default):
        node = node.all_input_nodes[-1]
    return node


def _noted_like(wide: fx.Node, narrow: fx.Node) -> fx.Node:
    """What capture says of a new value holds for its rounding."""
    said, notes = ir.notes(wide), ir.notes(narrow)
    notes.state, notes.partial = said.state, said.partial
    notes.in_update, notes.has_update = said.in_update, said.has_update
    return narrow
