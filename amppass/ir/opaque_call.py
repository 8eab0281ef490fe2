"""The op that stops a graph to run Python code on real values, and goes on with the results.

What it runs is no part of the graph. It gets a handle among the graph's inputs, so a compiled graph
can be cached, and each call of the step brings the code and its state along.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass.errors import AmpError

# Is given the operands, and the answers of the branches in front of the call.
Handler = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
_handlers: weakref.WeakValueDictionary[int, Handler] = weakref.WeakValueDictionary()
_library = torch.library.Library("amppass", "FRAGMENT")


class Strayed(Exception):
    """An opaque call has found that the trace does not fit. The graph has written nothing yet."""

    def __init__(self, answers: list[int], failed: Any = None) -> None:
        """`answers` are the true ones, up to the first that differs. `failed` is the call's key in
        the journal, if it has raised.
        """
        self.answers, self.failed = answers, failed


class TensorForm(NamedTuple):
    """A tensor that an opaque call returns. A size that varies is None."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int | None, ...]
    requires_grad: bool = False


def handle_for(handler: Handler) -> Tensor:
    """The handler lives as long as this tensor does."""
    handle: Any = torch.tensor([id(handler)], device="cpu")
    handle.amppass_handler = _handlers[id(handler)] = handler
    return handle


def describe_results(forms: Sequence[TensorForm]) -> str:
    return json.dumps(
        [(str(f.dtype).removeprefix("torch."), str(f.device), f.sizes) for f in forms]
    )


_library.define(
    "opaque(Tensor handle, Tensor[] operands, Tensor[] branches, str name, str results)"
    " -> Tensor[]",
    # The code may draw random numbers, so the node keeps its place among the other draws.
    tags=(
        torch.Tag.nondeterministic_seeded,
        torch.Tag.dynamic_output_shape,
        torch.Tag.cudagraph_unsafe,
    ),
)
opaque = torch.ops.amppass.opaque.default
torch.fx.node.has_side_effect(opaque)


def _run(
    handle: Tensor, operands: list[Tensor], branches: list[Tensor], name: str, _: str
) -> list[Tensor]:
    handler = _handlers.get(int(handle))
    if handler is None:
        raise AmpError(f"This graph calls {name}, so it needs the last result of inputs_for().")
    return handler(operands, branches)


_library.impl("opaque", _run, "CompositeExplicitAutograd")


@torch.library.register_fake(opaque, lib=_library)
def _result_shapes(handle: Tensor, operands: Any, branches: Any, name: str, results: str) -> Any:
    def size(known: int | None) -> Any:
        return torch.library.get_ctx().new_dynamic_size() if known is None else known

    return [
        torch.empty([*map(size, sizes)], dtype=getattr(torch, dtype), device=device)
        for dtype, device, sizes in json.loads(results)
    ]
