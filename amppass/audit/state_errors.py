"""Measures how much the rounding of compact state changes each weight's update.

The optimizer's own ops make the update twice: from the state as it is, and from fp32 state that
would be rounded to it. Both get a gradient of the size that the state remembers, with random signs,
so no backward pass has to run and no gradient is held.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir, progress, symbols
from amppass.ir import PrecisionPlan, Program, Repair, aten
from amppass.ir.compact import share_of
from amppass.ir.compact_tensor import some_groups
from amppass.passes.analysis.state_codes import is_elementwise, slots_of

# The relative error of an update, from one rounding. It is about 0.005 where the state suits.
HARMFUL = 0.2
# Of an update that treats each element by itself, so many groups are measured.
SAMPLE = 2048
_CAUSE = "8 bits spoil the update of its weight"
_CONVERSIONS = (ir.propose, aten.copy.default, aten._to_copy.default, aten.clone.default)


def coded_inputs(captured: Program, plan: PrecisionPlan) -> dict[fx.Node, torch.dtype]:
    """The state that the graph updates and that has a code, whatever its size on this rank."""
    found = ((slot, plan.dtype_of_state(name)) for name, slot in slots_of(captured).items())
    return {old: dtype for (old, new), dtype in found if old and new and dtype}


def repairs_for(captured: Program, plan: PrecisionPlan, inputs: Sequence[Any]) -> Iterator[Repair]:
    """One for each weight that is measured, whether or not it is needed."""
    given = dict(zip(captured.inputs, inputs, strict=True))
    coded = {n: x for n, x in coded_inputs(captured, plan).items() if ir.is_compactable(ir.val(n))}
    states = [node for node in captured.inputs if ir.notes(node).role == "optimizer"]
    grads = [node for node in captured.inputs if ir.notes(node).role == "grad"]
    gradients = ir.descendants(captured.graph, [*captured.find(ir.gradient), *grads])
    gradients -= ir.descendants(captured.graph, states)
    for write in captured.writes:
        weight, new = write.all_input_nodes
        while new.target in _CONVERSIONS and new.all_input_nodes:  # to the value in fp32
            new = new.all_input_nodes[-1 if new.target is aten.copy.default else 0]
        if ir.notes(weight).role != "parameter":
            continue
        progress.tick()
        update = _Update(weight, new, gradients)
        own = {node: coded[node] for node in update.nodes if node in coded}
        if own and update.can_be_measured:
            names = tuple(ir.notes(node).state_name for node in own)
            yield Repair(
                "widen_state", names, _CAUSE, ir.line_of(new), update.error(given, own), 0.0
            )


class _Update:
    """The ops from the gradient and the state of one weight to its new value."""

    def __init__(self, weight: fx.Node, new: fx.Node, gradients: set[fx.Node]) -> None:
        self._weight, self._gradients = weight, gradients
        self.nodes = sorted(ir.ancestors(new, stop=gradients.__contains__))
        self._calls = [n for n in self.nodes if n.op != "placeholder" and n not in gradients]

    @property
    def can_be_measured(self) -> bool:
        """It needs no other weight, no batch and no other rank, and has no effect."""
        shape, taken = ir.val(self._weight).shape, self._gradients.intersection(self.nodes)
        state = (node for node in self.nodes if ir.notes(node).state_name)
        large = [x for x in map(ir.val, state) if ir.is_compactable(x)]
        if any(getattr(x, "shape", None) not in (shape, ()) for x in (*map(ir.val, taken), *large)):
            return False
        inputs = (node for node in self.nodes if node.op == "placeholder")
        others = (n for n in inputs if ir.notes(n).role in ("parameter", "argument"))
        is_pure = not any(n.op == "get_attr" or ir.acts(n) or ir.is_foreign(n) for n in self._calls)
        return is_pure and set(others) <= {self._weight}

    def error(self, given: Mapping[fx.Node, Any], coded: dict[fx.Node, torch.dtype]) -> float:
        """NaN if there is no update."""
        pick, generator = self._picker(), torch.Generator().manual_seed(0)
        inputs = {n: pick(given[n]) for n in self.nodes if n.op == "placeholder"}
        state = {node: inputs[node] for node in coded}
        first = min(coded, key=lambda node: coded[node].is_signed)

        def uniform() -> Tensor:
            drawn = torch.rand(state[first].shape, generator=generator, device="cpu")
            return drawn.to(state[first].device) - 0.5

        size = state[first].abs() if coded[first].is_signed else state[first].sqrt()
        gradient = size * uniform().sign()
        for node in self._gradients.intersection(self.nodes):
            like = ir.val(node)
            inputs[node] = (gradient if like.ndim else gradient.new_ones(())).to(like.dtype)
        # Where all of the state is zero, no gradient has come yet.
        is_used = torch.stack([each != 0 for each in state.values()]).any(0)
        other = {n: _shifted(x, coded[n], uniform()) * is_used for n, x in state.items()}
        rounded, exact = self._run(inputs), self._run(inputs | other)
        moved = exact - pick(given[self._weight])
        return (torch.linalg.vector_norm(rounded - exact) / torch.linalg.vector_norm(moved)).item()

    def _picker(self) -> Callable[[Any], Any]:
        like = ir.val(self._weight)
        calls = (node for node in self._calls if getattr(ir.val(node), "shape", None) != ())
        values = (x for x in map(ir.val, self.nodes) if getattr(x, "ndim", 0))
        is_sampled = all(map(is_elementwise, calls)) and not any(map(ir.is_view, self._calls))
        is_sampled &= all(symbols.known_equal(x.shape, like.shape) for x in values)
        groups = like.numel() // ir.GROUP
        rows = torch.linspace(0, groups - 1, min(groups, SAMPLE), dtype=torch.float64, device="cpu")

        def pick(value: Any) -> Any:
            if is_sampled and isinstance(value, Tensor) and value.ndim:
                return some_groups(value, rows.long().to(value.device), symbols.dim_order(like))
            return value.decoded() if isinstance(value, ir.CompactTensor) else value

        return pick

    def _run(self, inputs: dict[fx.Node, Any]) -> Tensor:
        values = dict(inputs)
        last_readers = {arg: node for node in self._calls for arg in node.all_input_nodes}
        for node in self._calls:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            for arg in (each for each in node.all_input_nodes if last_readers[each] is node):
                del values[arg]
        return values[self.nodes[-1]]


def _shifted(x: Tensor, dtype: torch.dtype, steps: Tensor) -> Tensor:
    """The values that lie so far from the codes of `x`."""
    layout = {"order": symbols.dim_order(x)}
    scale = ir.spread(ir.group_scales(x, **layout), x, **layout)
    return share_of(ir.encode(x, scale, None, dtype) + steps, dtype) * scale
