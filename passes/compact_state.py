"""Stores an optimizer's state in 8 bits, between the calls and within them.

1. The input of each tensor that has a code becomes its codes, and gets its scales beside it. A new
   value is encoded, whether it is written, assigned or created.
2. That rounds at random, so that small changes add up. So does a weight whose master has 8 bits.
   The seed is the step's own. It moves on with each update, and so not in a skipped call.

    copy_(m, propose(f(m), m))
        ->      new = f(decode(m, spread(s, m))); t = group_scales(new)
                copy_(m, propose(encode(new, spread(t, new), seed), m)); copy_(s, propose(t, s))
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.passes.analysis.state_codes import slots_of

# Of Park and Miller's generator.
_MULTIPLIER, _MODULUS = 48271, 2**31 - 1


def compact_state(program: Program, plan: ir.PrecisionPlan) -> None:
    rewrite = _Rewrite(program)
    for name, (old, new) in slots_of(program).items():
        if (dtype := plan.dtype_of_state(name)) and ir.is_compactable(ir.val(old or new)):
            rewrite.store(name, old, ir.val(old or new), dtype)
    for remainder in program.find(ir.remainder):
        if ir.dtype_of(remainder) == torch.int8:
            rewrite.dither(remainder)
    program.remove_dead_code()


class _Rewrite:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._writes = {write.args[0]: write for write in program.writes}
        outputs = enumerate(program.outputs)
        self._outputs = {ir.notes(node).state_name: (index, node) for index, node in outputs}

    @functools.cached_property
    def _seed(self) -> fx.Node:
        program, emit = self._program, self._program.emit
        state = program.state_input("rounding_seed", torch.int64)
        with program.epilogue():
            moved = emit(aten.remainder.Scalar, emit(aten.mul.Tensor, state, _MULTIPLIER), _MODULUS)
            program.write(state, emit(ir.propose, moved, state))
        with program.after(state):
            return emit(aten.div.Tensor, state, _MODULUS)

    def store(self, name: str, old: Any, like: torch.Tensor, dtype: torch.dtype) -> None:
        program, write, layout = self._program, self._writes.get(old), _layout_of(like)
        scales = old and self._take_codes(old, dtype, layout, write)

        def encoded(proposal: Any, is_output: bool) -> tuple[fx.Node, fx.Node]:
            new, seed, emit = proposal.args[0], self._seed, program.emit
            with program.before(proposal):
                largest = emit(ir.group_scales, new, **layout)
                codes = emit(ir.encode, new, emit(ir.spread, largest, new, **layout), seed, dtype)
                codes = program.laid_out_like(codes, like) if is_output else codes
                if proposal.target is ir.propose:
                    codes, largest = emit(ir.propose, codes, old), emit(ir.propose, largest, scales)
            for node in (codes, largest):
                ir.notes(node).state = ir.notes(node).optimizer_state = True
            return codes, largest

        if write:
            codes, new_scales = encoded(write.args[1], is_output=False)
            write.update_arg(1, codes)
            program.write(scales, new_scales)
        if name in self._outputs:
            index, proposal = self._outputs[name]
            codes, new_scales = encoded(proposal, is_output=True)
            program.set_output(index, codes)
            program.add_output(new_scales, ir.Output("scales", name, index))

    def _take_codes(self, state: fx.Node, dtype: torch.dtype, layout: Any, write: Any) -> fx.Node:
        """Returns the input for its scales."""
        program, wide, readers = self._program, ir.val(state), set(state.users) - {write}
        with program.fake_mode:
            state.meta["val"] = torch.empty_like(wide, dtype=dtype)
            like = wide.new_empty(ir.group_count(wide.numel()))
        if write:
            write.meta["val"] = ir.val(state)
        scales = program.input_beside("scales", ir.notes(state).source, like, torch.float32)
        ir.notes(scales).groups_of = wide.shape
        if readers:
            with program.before(min(readers)):
                scale = program.emit(ir.spread, scales, state, **layout)
                decoded = program.emit(ir.decode, state, scale)
            state.replace_all_uses_with(decoded, readers.__contains__)
        return scales

    def dither(self, remainder: Any) -> None:
        """The weight is the rounding of the same value."""
        new, half, _ = remainder.args
        roundings = {user for user in new.users if user.target is ir.cast and user.args[1] == half}
        roundings.add(remainder)
        seed = self._seed
        with self._program.before(min(roundings)):
            snapped = self._program.emit(ir.dither, new, seed, half)
        new.replace_all_uses_with(snapped, roundings.__contains__)


def _layout_of(value: torch.Tensor) -> dict[str, list[int]]:
    return {} if value.is_contiguous() else {"order": symbols.dim_order(value)}
