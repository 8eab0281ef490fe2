"""What the runtime asks of a backend."""

from __future__ import annotations

from typing import Protocol

from amppass import _torch
from amppass.ir import Program
from amppass.pass_manager import Stages


class Backend(Protocol):
    fuses: bool

    def compile(self, program: Program, stages: Stages, is_trimmed: bool = False) -> _torch.Boxed:
        """Runs the stages from "kernels" on, and uses the graph up.

        `is_trimmed` says that a budget has changed the graph.
        """
