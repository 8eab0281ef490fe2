"""Runs passes on a program, and verifies what they leave."""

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
# A larger graph is verified once for all the passes that are run together. It consists of the same
# layers as a smaller one, and a check costs as much as most passes do.
MAX_NODES_TO_VERIFY_EACH = 1500


class Stage(NamedTuple):
    passes: Sequence[Pass]
    # The form that the graph has after each of them.
    form: Form
    # They look at the step as a whole, and have nothing to do in a body.
    skips_bodies: bool = False
    # The graph is abridged in front of it, and stays so until a stage needs every layer.
    abridges: bool = False
    needs_every_layer: bool = True


Stages = dict[str, Stage]


class PassManager:
    """In the optimized form, our passes may change layouts."""

    def __init__(self, program: Program, form: Form = Form.MIXED) -> None:
        """A program in a later form has been verified before."""
        self.program, self._form, self._verifier = program, form, Verifier()
        self._is_large = len(program.graph.nodes) > MAX_NODES_TO_VERIFY_EACH
        # The passes that have run since the last check.
        self._unchecked: list[str] = []
        if form is not Form.MIXED or self._is_large:
            self._verifier.trust(program)

    def run_named(self, name: str, stage: Stage) -> None:
        """Notes in the program if it has added nodes. The caller verifies after the last stage."""
        before = set(self.program.graph.nodes) if stage.passes else None
        self._run_stage(stage)
        if before is not None and not before.issuperset(self.program.graph.nodes):
            self.program.changed_by += (name,)

    def go_on_with(self, twin_of: Callable[[Program], Program]) -> None:
        """The twin is the program itself, or one that makes the same calls more or less often."""
        if (twin := twin_of(self.program)) is not self.program:
            self.verify()
            self.program, self._is_large = twin, True
            self._verifier.trust(twin)

    def run_stage(self, stage: Stage) -> None:
        self._run_stage(stage)
        self.verify()

    def run(self, *passes: Pass) -> None:
        self.run_stage(Stage(passes, self._form, skips_bodies=True))

    def apply(self, run: Callable[[Program], T]) -> T:
        """Run one pass, and return what it returns."""
        result = self._apply(run)
        self.verify()
        return result

    def _run_stage(self, stage: Stage) -> None:
        """In the optimized form, each pass also runs on each body, unless the stage skips them."""
        if stage.form is not self._form:
            self.verify()
        self._form = stage.form
        for each in stage.passes:
            if stage.form is Form.OPTIMIZED and not stage.skips_bodies:
                self._run_on_bodies(each)
            self._apply(each)

    def _apply(self, run: Callable[[Program], T]) -> T:
        progress.tick()
        result: Any
        if isinstance(run, UserPass):
            self.verify()
            result = run(self.program)
            self._verifier.check(self.program, f"your pass {run.name}", self._form, is_ours=False)
            return result
        function: Any = run.func if isinstance(run, functools.partial) else run
        result = self._optimize(run) if self._form is Form.OPTIMIZED else run(self.program)
        self._unchecked.append(function.__name__)
        if not self._is_large:
            self.verify()
        return result

    def verify(self) -> None:
        if names := self._unchecked:
            self._unchecked = []
            blamed = f"the pass{'es' * (len(names) > 1)} {', '.join(names)}"
            self._verifier.check(self.program, blamed, self._form)

    def _run_on_bodies(self, run: Pass) -> None:
        for node in self.program.find(ir.call):
            inner = PassManager(ir.val(node.args[0]).program.copy(), self._form)
            inner.run_stage(Stage([run], self._form))
            ir.replace_program(self.program, node, inner.program)

    def _optimize(self, run: Callable[[Program], T]) -> T:
        with following_layouts(self.program):
            result = run(self.program)
        output, writes = self.program.output, self.program.writes
        # A pass may add a node in front of any user.
        if not all(write.next is output or ir.is_write(write.next) for write in writes):
            for write in writes:
                output.prepend(write)
        return result


def up_to(stages: Stages, end: str) -> Stages:
    """The stages in front of the one named."""
    return dict(itertools.takewhile(lambda stage: stage[0] != end, stages.items()))


def between(stages: Stages, first: str, end: str) -> Stages:
    return dict(itertools.dropwhile(lambda stage: stage[0] != first, up_to(stages, end).items()))
