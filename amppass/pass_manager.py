"""Runs passes on a program, and verifies the program after each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from amppass import ir, progress
from amppass.ir import Program
from amppass.layouts import following_layouts
from amppass.user_passes import UserPass
from amppass.verify import Form, Verifier

T = TypeVar("T")
Pass = Callable[[Program], Any]


class Stage(NamedTuple):
    passes: Sequence[Pass]
    # The form that the graph has after each of them.
    form: Form
    # They look at the step as a whole, and have nothing to do in a body.
    skips_bodies: bool = False


Stages = dict[str, Stage]


class PassManager:
    """In the optimized form, our passes may change layouts."""

    def __init__(self, program: Program, form: Form = Form.MIXED) -> None:
        """A program in a later form has been verified before."""
        self.program, self._form, self._verifier = program, form, Verifier()
        if form is not Form.MIXED:
            self._verifier.trust(program)

    def run_stage(self, stage: Stage) -> None:
        """In the optimized form, each pass also runs on each body, unless the stage skips them."""
        self._form = stage.form
        for each in stage.passes:
            if stage.form is Form.OPTIMIZED and not stage.skips_bodies:
                self._run_on_bodies(each)
            self.apply(each)

    def run(self, *passes: Pass) -> None:
        for each in passes:
            self.apply(each)

    def apply(self, run: Callable[[Program], T]) -> T:
        """Run one pass, and return what it returns."""
        progress.tick()
        result: Any
        if isinstance(run, UserPass):
            result, name = run(self.program), f"your pass {run.name}"
        else:
            function: Any = run.func if isinstance(run, functools.partial) else run
            is_optimized, name = self._form is Form.OPTIMIZED, f"the pass {function.__name__}"
            result = self._optimize(run) if is_optimized else run(self.program)
        self._verifier.check(self.program, name, self._form, not isinstance(run, UserPass))
        return result

    def _run_on_bodies(self, run: Pass) -> None:
        for node in self.program.find(ir.call):
            inner = PassManager(ir.val(node.args[0]).program.copy(), self._form)
            inner.run_stage(Stage([run], self._form))
            ir.replace_program(self.program, node, inner.program)

    def _optimize(self, run: Callable[[Program], T]) -> T:
        with following_layouts(self.program):
            result = run(self.program)
        for write in self.program.writes:  # a pass may add a node in front of any user
            self.program.output.prepend(write)
        return result


def rewrite(given: Program, stages: Stages) -> Program:
    """A copy that has been through the stages."""
    form = next((stage.form for stage in stages.values()), Form.OPTIMIZED)
    manager = PassManager(given.copy(), form)
    for name, stage in stages.items():
        before = set(manager.program.graph.nodes)
        manager.run_stage(stage)
        if not before.issuperset(manager.program.graph.nodes):
            manager.program.changed_by += (name,)
    return manager.program


def up_to(stages: Stages, end: str) -> Stages:
    """The stages in front of the one named."""
    return dict(itertools.takewhile(lambda stage: stage[0] != end, stages.items()))


def between(stages: Stages, first: str, end: str) -> Stages:
    return dict(itertools.dropwhile(lambda stage: stage[0] != first, up_to(stages, end).items()))
