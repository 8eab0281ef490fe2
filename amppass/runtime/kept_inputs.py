"""What is kept of a call's inputs, so that a part of it can be run again if it went wrong.

A GPU's findings arrive some calls later. A tensor that the user has let go of meanwhile, such as a
large batch or state that the step has replaced, must not stay allocated for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amppass import ir
from amppass.capture import Trace
from amppass.capture.base import WeakHome, memory_of

# So much of a batch is kept in any case. That covers its tokens and its labels.
SMALL_BYTES = 2**20


class InputsGone(RuntimeError):
    """The call cannot be run again."""


class KeptInputs:
    def __init__(self, count: int, values: dict[int, Any]) -> None:
        self._count, self._values = count, values

    def fetched(self) -> list[Any]:
        """In the order of the guards, with None for what is gone or was never kept."""
        values = map(self._values.get, range(self._count))
        return [each().tensor() if type(each) is WeakHome else each for each in values]


class Keeper:
    """Keeps, for the calls of one trace, the inputs that its gradients and its checks depend on."""

    def __init__(self, trace: Trace) -> None:
        program = trace.program
        ends = [*program.find(ir.gradient), *filter(None, [program.loss])]
        ends += [n for n in program.nodes if ir.is_random(n) or ir.limits_of(n)]
        needed, written = ir.ancestors(*ends), {write.args[0] for write in program.writes}
        # The user holds these anyway. Each of the others comes with whether it is an argument.
        self._lasting: list[int] = []
        self._fleeting: list[tuple[int, bool]] = []
        for position, (node, place) in enumerate(zip(program.inputs, trace.inputs, strict=True)):
            role = ir.notes(node).role
            is_number = position in trace.numbers or not ir.dtype_of(node)
            is_state = node in written and role not in ("argument", "grad")
            if is_number or ((role == "parameter" or is_state) and node in needed):
                self._lasting.append(place)
            elif node in needed:
                self._fleeting.append((place, role == "argument"))

    def keep(self, fetched: Sequence[Any]) -> KeptInputs:
        values, room = {place: fetched[place] for place in self._lasting}, SMALL_BYTES
        for place, is_argument in self._fleeting:
            tensor = values[place] = fetched[place]
            size = tensor.untyped_storage().nbytes()
            if tensor.is_cpu:  # its findings are read at once, so only a skipped call is kept
                is_held = is_argument or size <= SMALL_BYTES
            elif is_held := is_argument and size <= room:
                room -= size
            if size and not is_held:
                values[place] = WeakHome(memory_of(tensor))
        return KeptInputs(len(fetched), values)
