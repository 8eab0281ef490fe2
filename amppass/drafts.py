"""Takes a graph through the stages, abridged as far as they allow it."""

from __future__ import annotations

import logging
from typing import NamedTuple

from amppass import abridging
from amppass.ir import Program
from amppass.pass_manager import PassManager, Stages
from amppass.verify import Form

logger = logging.getLogger(__name__)


class Draft(NamedTuple):
    """A graph between two stages. Nobody may change it."""

    # It may be abridged.
    program: Program
    # If so, it has come from this full graph, by these stages.
    start: Program | None = None
    history: tuple[Stages, ...] = ()
    may_abridge: bool = True

    def after(self, stages: Stages) -> Draft:
        try:
            program = _run(self.program, stages, self.may_abridge)
        except abridging.Irregular as reason:
            return self._with_every_layer(reason).after(stages)
        if not program.omissions:
            return Draft(program, may_abridge=self.may_abridge)
        return Draft(program, self.start or self.program, (*self.history, stages))

    def in_full(self) -> Program:
        try:
            return abridging.in_full(self.program)
        except abridging.Irregular as reason:
            return self._with_every_layer(reason).program

    def checked(self) -> Draft:
        """One whose graph, if it is abridged, can stand for the full one in an analysis."""
        try:
            abridging.require_regular(self.program)
        except abridging.Irregular as reason:
            return self._with_every_layer(reason)
        return self

    def unabridged(self) -> Draft:
        return Draft(self.in_full(), may_abridge=False)

    def _with_every_layer(self, reason: abridging.Irregular) -> Draft:
        logger.debug("amppass: the passes go through every layer, because %s", reason)
        draft = Draft(self.start or self.program, may_abridge=False)
        for stages in self.history:
            draft = draft.after(stages)
        return draft


def rewrite(given: Program, stages: Stages) -> Program:
    """A copy that has been through the stages."""
    return Draft(given).after(stages).in_full()


def _run(given: Program, stages: Stages, may_abridge: bool) -> Program:
    form = next((stage.form for stage in stages.values()), Form.OPTIMIZED)
    manager = PassManager(given.copy(), form)
    for name, stage in stages.items():
        if stage.abridges and may_abridge:
            manager.go_on_with(abridging.abridged)
        elif stage.needs_every_layer and stage.passes:
            manager.go_on_with(abridging.in_full)
        manager.run_named(name, stage)
    manager.verify()
    return manager.program
