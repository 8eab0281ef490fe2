"""Answers the branches that skip layers, and chooses each layer's result by its flag."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.capture.base import Journal, LayerPlan, OpKey, Rules, innermost_line
from amppass.capture.layer_drop.survey import (
    Branch,
    Keys,
    Parameter,
    Survey,
    is_by_optimizer,
    rest_of,
)
from amppass.capture.layer_drop.undoing import Undoing
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import tensors_in
from amppass.ir import aten
from amppass.options import Options


class _Choice(torch.autograd.Function):
    """`where`, which saves nothing: a checkpoint around the layer runs again without it."""

    @staticmethod
    def forward(context: Any, flag: Tensor, result: Tensor, other: Tensor) -> Tensor:
        context.flag = flag
        return torch.where(flag, result, other)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor]:
        flag, [grad] = context.flag, grads
        return None, torch.where(flag, grad, 0.0), torch.where(flag, 0.0, grad)


class OptionalLayers(Rule):
    def __init__(self, parts: Parts, options: Options, journal: Journal) -> None:
        super().__init__(parts)
        self._program, self._journal = parts.context.program, journal
        self._plan = parts.context.history.layer_plan or LayerPlan({})
        self._keys, self._undoing = Keys(parts), Undoing(parts, options)
        self._branches: list[Branch] = []
        # By the number of a branch, from 1: the 0-d node that says that its layer runs.
        self._flags: dict[int, fx.Node] = {}
        # The tensors that may take the place of a result, and the results that have got theirs.
        self._others: dict[OpKey, Tensor | None] = dict.fromkeys(self._plan.stand_ins.values())
        self._merged: set[OpKey] = set()
        self._own: set[fx.Node] = set()
        self._is_sound = True

    def register(self, rules: Rules) -> None:
        rules.decide = self._decide
        if self._plan.runs_on:
            rules.after_call = self._after_call

    def _decide(
        self, condition: Callable[[], fx.Node], usual: Callable[[], bool], drawn: bool
    ) -> bool:
        line, assumed = innermost_line(), len(self._program.assumptions)
        # A checkpoint asks again in the backward pass.
        is_again = _torch.current_autograd_node() is not None
        if (runs_on := self._plan.runs_on.get(line)) is None:
            answer = usual()
        else:
            with self._context.internal():
                self._is_sound &= not is_again
                flag = self._program.emit(aten.reshape.default, condition(), [])
                flag = flag if runs_on else self._program.emit(aten.logical_not.default, flag)
                self._keys.catch_up(len(self._flags))
                self._flags[len(self._flags) + 1] = flag
            answer = runs_on != bool(self._plan.skips and self._plan.skips(len(self._flags)))
        self._branches.append(
            Branch(line, answer, drawn, is_again, assumed, self._program.output.prev)
        )
        return answer

    def _after_call(self, function: Any, operands: list[Tensor], result: Any) -> Any:
        """Returns what the step gets in place of the result."""
        if _torch.current_autograd_node() or not (tensors_in([result]) or operands):
            return result
        with self._context.paused():
            self._keys.catch_up(len(self._flags))
            if function in (Tensor.backward, torch.autograd.backward):
                self._undoing.note_backward([x for x in operands if x.grad_fn])
            for tensor in operands:
                known = self._others.get(key := self._key_of(tensor), tensor)  # type: ignore[arg-type]
                if key in self._others and (known is None or tensor.requires_grad):
                    self._others[key] = tensor
            parts = tensors_in([result]) if type(result) is not list else []
            keys = {id(x): self._key_of(x) for x in parts}
            found = {at: key for at, key in keys.items() if key and key in self._plan.stand_ins}
        if not found or not self._merged.isdisjoint(found.values()):
            return result
        return _torch.pytree.tree_map(
            lambda x: self._merge(x, found[id(x)]) if id(x) in found else x, result
        )

    def _key_of(self, tensor: Any) -> OpKey | None:
        alias = getattr(tensor, "amppass_alias", None)
        return self._keys.of.get(alias.node if alias else self._values.whole_input(tensor))  # type: ignore[arg-type]

    def _merge(self, result: Tensor, key: OpKey) -> Tensor:
        other_key = self._plan.stand_ins[key]
        other, last = self._others[other_key], self._program.output.prev
        with self._context.internal():
            # The layer may have overwritten it, or may run in a function with its own derivative.
            if other is None or self._key_of(other) != other_key or not _is_alike(result, other):
                return result
            if other.requires_grad and not torch.is_grad_enabled():
                return result
            flag = self._program.convert(self._flags[key.branch], device=result.device)
            given = self._values.tensor(flag)
        merged: Any = _Choice.apply(given, result, other)
        while (last := last.next) is not self._program.output:
            self._own.add(last)
        self._merged.add(key)
        self._keys.of[merged.amppass_alias.node] = key
        self._keys.pass_over_the_latest()
        return merged

    def undo_the_skipped(self) -> None:
        """Before the step's writes and assignments are read off."""
        if self._plan.runs_on:
            self._keys.catch_up(len(self._flags))
            self._keys.pass_over_the_latest()
        if self._flags and not self._plan.skips:
            before = set(self._program.graph.nodes)
            inside = (each for each in self._keys.of.items() if each[1] in self._plan.inside)
            layer_of = {node: key.branch for node, key in inside if node not in self._own}
            self._is_sound &= self._undoing.in_graph(layer_of, self._flags)
            self._own |= set(self._program.graph.nodes) - before

    def finish(self, has_failed: bool) -> Survey:
        survey = Survey(self._branches, self._is_sound)
        if not self._plan.runs_on:
            self._measure_branches(survey)
        elif self._plan.skips:
            survey.calls, survey.rest = (
                self._keys.calls(self._own),
                rest_of(self._parts, self._keys),
            )
            survey.is_sound &= not has_failed
            for buffer in self._values.inputs:
                if buffer.source and buffer.real.requires_grad:
                    survey.parameters[buffer.source.path] = Parameter(
                        self._keys.readers(buffer),
                        any(map(is_by_optimizer, buffer.writes)),
                        self._undoing.starts_empty(buffer.real),
                    )
        elif self._flags:  # an evaluation has none
            survey.is_sound &= self._follows_the_plan(has_failed)
            self._undoing.in_effects()
        return survey

    def _measure_branches(self, survey: Survey) -> None:
        """A trace along another path must not make a call that is made only once."""
        for branch, following in itertools.pairwise(self._branches):
            node = branch.start
            while node is not following.start and (node := node.next).op != "output":
                branch.work += ir.is_heavy(node)
        calls = [node for node in self._program.find(ir.opaque) if ir.notes(node).may_choose]
        for branch in self._branches:
            branch.is_fixed |= bool(calls) and calls[-1] > branch.start
        entries = self._journal.entries.items()
        survey.is_sound &= all(each.is_repeatable or not key[1] for key, each in entries)

    def _follows_the_plan(self, has_failed: bool) -> bool:
        """It may come from an earlier trace, with other sizes or other settings."""
        plan, calls = self._plan, self._keys.calls(self._own)
        hidden = set(plan.inside - self._merged)
        for key, call in calls.items():
            read = {each.branch for each in call.operands if each and each in hidden}
            if read and call.is_view and key not in plan.inside:
                hidden.add(key)
            elif read and (read != {key.branch} or key not in plan.inside):
                return False
        values = {key for key, call in calls.items() if not call.is_view}
        return has_failed or (values == plan.values and self._merged == plan.stand_ins.keys())


def _is_alike(a: Tensor, b: Tensor) -> bool:
    is_same_kind = (a.dtype, a.device) == (b.dtype, b.device)
    return is_same_kind and symbols.known_equal(tuple(a.shape), tuple(b.shape))
