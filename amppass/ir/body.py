"""The node that calls another graph.

    losses, dh, dw = call(self.chunked_loss, h, labels, w)

Its first operand is a `get_attr` node that holds a `Body`. The body's driver says how the graph is
run on the other operands: once for each chunk of their rows, for example. The two functions
of a `flex_attention` are bodies too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from amppass import _torch
from amppass.ir.nodes import val
from amppass.ir.program import Program
from amppass.ir.structure import structure_of


@dataclasses.dataclass(frozen=True)
class Driver:
    """This one runs the body on the operands as they are. Equal drivers have an equal `repr`."""

    def __str__(self) -> str:
        return "This runs on the inputs that its caller gives it."

    def run(self, body: _torch.Boxed, operands: Sequence[Tensor]) -> list[Tensor]:
        return list(body(list(operands)))

    def empty_results(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        """Tensors like those that `run` gives, if the body's `outputs` are like these."""
        return [operands[0].new_empty(each.shape, dtype=each.dtype) for each in outputs]

    def dtype_for(self, given: Any) -> Any:
        """That in which the body gets an operand of this dtype."""
        return given

    def sources(self, operands: Sequence[Any]) -> Sequence[Any]:
        """For each input of the body, an operand that it is taken from."""
        return operands


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """It is never changed, so copies of a graph share it."""

    program: Program
    driver: Driver
    # About how long the whole call takes.
    seconds: float = 0.0
    # The places of the operands that it writes, which only the backend's stages allow.
    written: frozenset[int] = frozenset()

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.driver.run(self._by_ops, operands)

    def __deepcopy__(self, _: Any) -> Body:
        return self

    @functools.cached_property
    def key(self) -> str:
        """Equal for bodies that do the same, in any process."""
        return structure_of(self.program, self.driver)

    @functools.cached_property
    def _by_ops(self) -> _torch.Boxed:
        return self.program.copy().by_ops()


def call(body: Any, *operands: Tensor) -> list[Tensor] | None:
    """Like any op that is there for its effect alone, it gives None if it has no results."""
    if isinstance(body, Body) and isinstance(operands[0], _torch.FakeTensor):
        return body.driver.empty_results(list(map(val, body.program.outputs)), operands) or None
    return body(*operands) or None


def add_call(program: Program, name: str, body: Body, operands: Sequence[fx.Node]) -> fx.Node:
    return program.emit(call, program.add_constant(body, name), *operands)


def body_of(node: fx.Node) -> Body | None:
    return val(node.args[0]) if node.target is call else None


def replace_program(caller: Program, node: fx.Node, program: Program) -> None:
    """Has a call run another graph, which takes and gives the same."""
    holder = node.all_input_nodes[0]
    body = dataclasses.replace(val(holder), program=program)
    holder.meta["val"] = caller.constants[str(holder.target)] = body
