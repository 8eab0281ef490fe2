"""A name and a role for each of the user's tensors. Saved state goes by these names."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from amppass import _torch, ir, symbols
from amppass._torch.sharding import is_dtensor, local_of, spec_of
from amppass._torch.wrappers import inner_tensors, is_compound
from amppass.capture.base import Home, free_name, has_memory, memory_of
from amppass.capture.base.optimizer_methods import has_half_weights
from amppass.capture.guards import Source
from amppass.capture.recording import RealTensors, TraceContext, Values
from amppass.capture.state.walker import Walker
from amppass.ir.notes import Role

_TABLES: dict[Role, str] = {"parameter": _torch.PARAMETERS, "buffer": _torch.BUFFERS}


@dataclasses.dataclass
class Lasting:
    """What outlasts a call, by its place among the values that the guards fetch.

    One trace serves any tensors of the same kind, so only a call can say which they are.
    """

    # By name: the place of a module with a slot in it, or that of the tensor itself with None.
    tensors: dict[str, tuple[int, tuple[str, str] | None]]
    optimizer_places: list[int]
    # By name, how each DTensor is laid out over the ranks.
    specs: dict[str, Any]

    def homes(self, fetched: Sequence[Any], only: Container[str] | None = None) -> dict[str, Home]:
        return {
            name: Home(fetched[index], slot) if slot else memory_of(fetched[index])
            for name, (index, slot) in self.tensors.items()
            if (only is None or name in only) and (slot or has_memory(fetched[index]))
        }

    def optimizers(self, fetched: Sequence[Any]) -> list[torch.optim.Optimizer]:
        return [fetched[index] for index in self.optimizer_places]


class TensorNames:
    """The names of the tensors that the step has reached when this is made."""

    def __init__(self, context: TraceContext, walker: Walker) -> None:
        self._context, self._reachable, self._walker = context, context.reachable, walker
        # By id: each tensor's name and role.
        self.labels: dict[int, tuple[str, Role]] = {}
        self.named: dict[str, Tensor] = {}
        # By name: where a tensor was found, or its module with its slot there.
        self.found: dict[str, tuple[Source, tuple[str, str] | None]] = {}
        # A parameter keeps the first name that it was given, however a later trace reaches it.
        names = context.history.names.items()
        self._earlier = {id(home.tensor()): name for home, name in names if home.is_slot}
        # A parameter's path in its model beats its place in an optimizer.
        for module, source in self._reachable.modules:
            for role, table in _TABLES.items():
                for key, tensor in self._held(module, table):
                    slot = Home(module, (table, key))
                    self.add(tensor, f"{source.path}.{key}", role, source, slot)

    def _held(self, module: nn.Module, table: str) -> Iterator[tuple[str, Tensor]]:
        snapshot = self._walker.snapshots.get(id(vars(module).get(table)))
        items = (snapshot.original if snapshot else vars(module).get(table, {})).items()
        return ((key, tensor) for key, tensor in items if isinstance(tensor, Tensor))

    def add(
        self,
        tensor: Tensor,
        path: str,
        role: Role,
        source: Source | None = None,
        slot: Home | None = None,
    ) -> None:
        if id(tensor) in self.labels:
            return
        name, names = path.removeprefix("step."), self._context.history.names
        if role == "parameter" and has_memory(tensor):
            memory = memory_of(tensor)
            earlier = (slot and names.get(slot)) or self._earlier.get(id(tensor))
            name = earlier or names.get(memory) or name
            names.set(slot or memory, name)
        name = free_name(name, self.named)
        self.labels[id(tensor)], self.named[name] = (name, role), tensor
        self.labels[id(local_of(tensor))] = name, role
        if source and role in ("parameter", "buffer", "state"):
            self.found[name] = source, slot.place if slot else None

    def _add_inner_tensors(self, wrapper: Tensor) -> None:
        """They take its role. An attribute that the step has assigned counts as it was before."""
        name, role = self.labels[id(wrapper)]
        snapshot = self._walker.snapshots.get(id(vars(wrapper := local_of(wrapper))))
        for key, inner in inner_tensors(wrapper).items():
            inner = snapshot.original.get(key, inner) if snapshot else inner
            if source := self._reachable.source_of(inner):
                self.add(inner, f"{name}.{key}", role, source)
                if is_compound(inner):
                    self._add_inner_tensors(inner)

    def parameters(self) -> dict[str, Tensor]:
        for value, source, _ in self._reachable.reached.values():
            if issubclass(type(value), Tensor) and _may_be_parameter(value):
                self.add(value, source.path, "parameter")
        return {
            name: self.named[name] for name, role in self.labels.values() if role == "parameter"
        }

    def label_inputs(self, values: Values, tensors: RealTensors) -> Lasting:
        label, labels = self.add, self.labels
        written = {id(b.real) for b in values.inputs if b.is_written} | values.rebound.keys()
        for touched in tensors.touched.values():
            tensor, path = touched.tensor, touched.source.path
            is_trained = not touched.source.is_argument or id(tensor) in written
            if isinstance(tensor, nn.Parameter) or (touched.requires_grad and is_trained):
                label(tensor, path, "parameter", touched.source)
            if id(tensor) in labels and touched.grad and touched.grad.initial is not None:
                label(touched.grad.initial, f"{labels[id(tensor)][0]}.grad", "grad")
        assigned = {n.args[0]: n for n in self._context.program.outputs if _is_new_state(n)}
        for optimizer, _ in self._reachable.optimizers:
            for owner, state in optimizer.state.items():
                snapshot = self._walker.snapshots.get(id(state))
                held = snapshot.original if snapshot and id(owner) in labels else {}
                for key, value in held.items():
                    if isinstance(value, Tensor):
                        label(value, f"{labels[id(owner)][0]}.{key}", "optimizer")
                        name, role = labels[id(value)]
                        buffer = values.buffer_of(value) if _is_plain_state(value) else None
                        if buffer and buffer.real is local_of(value) and role == "optimizer":
                            ir.notes(buffer.start).state_name = name
                is_named = id(owner) in labels and isinstance(state, dict)
                for key, value in state.items() if is_named else ():
                    buffer = values.buffer_of(value) if _is_plain_state(value) else None
                    if buffer and (output := assigned.get(buffer.node)):
                        ir.notes(output).state_name = f"{labels[id(owner)][0]}.{key}"
        for touched in tensors.touched.values():
            if id(touched.tensor) in labels and is_compound(touched.tensor):
                self._add_inner_tensors(touched.tensor)
        plain = {at for each, at in self._reachable.optimizers if not has_half_weights(each)}
        for buffer in values.inputs:
            assert buffer.input and buffer.source
            *inner, root = buffer.source.lineage()
            is_argument = root.is_argument and not (inner and inner[-1].name)  # or an item of one
            default: Role = "argument" if is_argument else "state"
            label(buffer.real, buffer.source.path, default, buffer.source)
            name, role = labels[id(buffer.real)]
            trains = (
                role == "grad" or buffer.real.requires_grad or id(buffer.real) in values.rebound
            )
            is_carried = any(user.target is ir.propose for user in buffer.input.users)
            notes = ir.notes(buffer.input)
            notes.source, notes.role, notes.trains = name, role, trains or is_carried
            is_nested = role == "state" and buffer.source.is_inside(plain)
            notes.of_optimizer = role == "optimizer" or is_nested
            if (whole := tensors.wholes.get(id(buffer.real))) is not None:
                notes.placements = str(whole.placements) if is_dtensor(whole) else ""
                notes.trains |= whole.requires_grad
            self._context.program.rename(buffer.input, _identifier(name))
        export = self._context.guards.export
        return Lasting(
            {name: (export(source), slot) for name, (source, slot) in self.found.items()},
            [export(source) for _, source in self._reachable.optimizers],
            {name: spec_of(tensor) for name, tensor in self.named.items() if is_dtensor(tensor)},
        )

    def label_gradients(
        self, leaves: dict[fx.Node, Tensor], values: Values, in_ddp: set[int]
    ) -> None:
        feeding = ir.ancestors(*(node.all_input_nodes[0] for node in leaves))
        attacked = {id(x) for n, x in leaves.items() if n in feeding and self._perturbs(x, values)}
        for node, leaf in leaves.items():
            name, role = self.labels.get(id(leaf), ("", ""))
            source = values.whole_input(leaf)
            if id(leaf) in attacked:
                if source and role == "parameter":
                    ir.notes(source).role = "state"
            elif role == "parameter":
                ir.notes(node).parameter, ir.notes(node).in_ddp = name, id(leaf) in in_ddp
            elif source and not ir.notes(node).accumulates and _is_weight_for(source, node):
                ir.notes(source).role, ir.notes(source).trains = "parameter", True
                ir.notes(node).parameter = ir.notes(source).source

    def _perturbs(self, leaf: Tensor, values: Values) -> bool:
        """Whether a tensor whose gradient steers a later backward pass perturbs the batch."""
        groups = (group for each, _ in self._reachable.optimizers for group in each.param_groups)
        if isinstance(leaf, nn.Parameter) or any(leaf is p for g in groups for p in g["params"]):
            return False
        # A model of plain tensors has no other parameters.
        return any(isinstance(buffer.real, nn.Parameter) for buffer in values.inputs)


def _is_new_state(output: fx.Node) -> bool:
    return ir.notes(output).optimizer_state and bool(output.args)


def _is_plain_state(value: Any) -> bool:
    """Whether it could be made compact. A counter cannot, nor a tensor of a library's class."""
    is_plain = type(local := local_of(value)) in (Tensor, ir.CompactTensor, _torch.FakeTensor)
    return is_plain and local.ndim > 0 and not (local.requires_grad or local.is_sparse)


def _is_weight_for(source: fx.Node, gradient: fx.Node) -> bool:
    """For an input that `torch.func.grad` has differentiated, or that was detached for it."""
    is_stored = any(user.target is ir.propose for user in source.users)
    is_whole = symbols.known_equal(tuple(ir.val(source).shape), tuple(ir.val(gradient).shape))
    return is_whole and (is_stored or ir.notes(source).role == "parameter")


def _may_be_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _identifier(label: str) -> str:
    """`model_0_weight` for `self.model.0.weight`."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", label.removeprefix("self."))) or "tensor"
