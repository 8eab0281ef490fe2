"""Takes a graph through the stages, abridged as far as they allow it."""

from __future__ import annotations

import logging

from amppass import abridging
from amppass.ir import Program
from amppass.pass_manager import PassManager, Stages
from amppass.verify import Form

logger = logging.getLogger(__name__)


class Draft:
    """A graph between two stages. It may be abridged, and nobody may change it."""

    def __init__(self, program: Program, may_abridge: bool = True) -> None:
        self.program, self._may_abridge = program, may_abridge
        # While it is abridged: the draft that it has come from, and the stages in between.
        self._origin: tuple[Draft, Stages] | None = None

    def after(self, stages: Stages) -> Draft:
        try:
            result = Draft(_run(self.program, stages, self._may_abridge), self._may_abridge)
        except abridging.Irregular as reason:
            return self._after_in_full(stages, reason)
        result._origin = (self, stages) if result.program.omissions else None
        return result

    def in_full(self) -> Program:
        try:
            return abridging.in_full(self.program)
        except abridging.Irregular as reason:
            return self._make_again(reason).program

    def checked(self) -> Draft:
        """Its graph, if that is still abridged, can then stand for the full one."""
        try:
            abridging.require_regular(self.program)
        except abridging.Irregular as reason:
            self._make_again(reason)
        return self

    def unabridged(self) -> Draft:
        return Draft(self.in_full(), may_abridge=False)

    def _after_in_full(self, stages: Stages, reason: abridging.Irregular) -> Draft:
        logger.debug("amppass: the passes go through every layer, because %s", reason)
        return self.unabridged().after(stages)

    def _make_again(self, reason: abridging.Irregular) -> Draft:
        assert self._origin
        (earlier, stages), self._origin, self._may_abridge = self._origin, None, False
        self.program = earlier._after_in_full(stages, reason).program
        return self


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
