"""Runs passes on a program, and verifies the program after each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from amppass.ir import Program
from amppass.user_passes import UserPass
from amppass.verify import Verifier

T = TypeVar("T")
Pass = Callable[[Program], Any]


class PassManager:
    def __init__(self, program: Program, is_lowering: bool = False) -> None:
        """The lowering starts from a program that has been verified, and has fewer rules."""
        self.program, self._verifier = program, Verifier(is_lowering)
        if is_lowering:
            self._verifier.trust(program)

    def run(self, *passes: Pass) -> None:
        for each in passes:
            self.apply(each)

    def apply(self, run: Callable[[Program], T]) -> T:
        """Run one pass, and return what it returns."""
        result = run(self.program)
        if isinstance(run, UserPass):
            self._verifier.check(self.program, f"your pass {run.name}", is_ours=False)
        else:
            function: Any = run.func if isinstance(run, functools.partial) else run
            self._verifier.check(self.program, f"the pass {function.__name__}")
        return result
