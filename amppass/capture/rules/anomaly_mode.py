"""`torch.autograd.detect_anomaly`, inside the step or around it.

The engine would read a value after each derivative. Instead, the values that it would check are
marked, and the runtime checks them in fp32 before each launch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.capture.parts import Parts, Rule
from amppass.capture.replay import constant


def _mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


class Anomalies(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._before = _mode()
        # The mode is off while the engine runs, but holds for a backward pass inside that one.
        self._is_checking = False
        self.has_marked = False

    def around(self, engine: Callable[..., Any]) -> Callable[..., Any]:
        def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not all(_mode()) and not self._is_checking:
                return engine(roots, *args, **kwargs)
            with contextlib.ExitStack() as undo:
                undo.callback(setattr, self, "_is_checking", self._is_checking)
                self._is_checking = True
                undo.enter_context(torch.autograd.set_detect_anomaly(False))
                with self._context.paused():
                    for node in (n for n in autograd_nodes(roots) if not hasattr(n, "variable")):
                        hook = functools.partial(self._mark, node.name())
                        undo.callback(node.register_hook(hook).remove)
                return engine(roots, *args, **kwargs)

        return run

    def _mark(self, derivative: str, results: Any, _: Any) -> None:
        with self._context.internal():
            for index, result in enumerate(results):
                if result is None or result.is_sparse or _torch.is_transformed(result):
                    continue
                notes = ir.notes(self._values.read(_torch.wrappers.plain_tensors(result)[0]))
                notes.anomaly = notes.anomaly or (derivative, index)
                self.has_marked = True

    def finish(self) -> None:
        if _mode() != self._before:
            self._effects.add(torch.set_anomaly_enabled, *map(constant, _mode()))

    def restore(self) -> None:
        torch.set_anomaly_enabled(*self._before)


def autograd_nodes(roots: Any) -> Iterator[Any]:
    """Yield each node of the autograd graph that a backward pass from these roots can reach."""
    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
