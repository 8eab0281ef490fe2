"""The user's own tensors: their guards, and the autograd state that tracing changes on them."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor

from amppass import _torch
from amppass._torch import sharding, wrappers
from amppass.capture.base import cannot_follow, has_memory, refuse
from amppass.capture.guards import Source
from amppass.capture.recording.context import TraceContext
from amppass.capture.recording.subclasses import is_fake
from amppass.ir import ALIGNMENT, CompactTensor

# One trace serves both, since a launch gives each tensor the form that its graph needs.
PLAIN_TYPES = (Tensor, CompactTensor)


@dataclasses.dataclass
class GradSlot:
    """What the step has done to one `.grad`."""

    initial: Tensor | None
    read: bool = False
    assigned: bool = False
    # What earlier calls accumulated has been thrown away.
    cleared: bool = False


@dataclasses.dataclass
class Touched:
    """A tensor that the step has used, as it was before."""

    tensor: Tensor
    source: Source
    requires_grad: bool
    grad_fn: Any
    hooks: list[dict[int, Any]]
    version: int
    grad: GradSlot | None = None
    hooked_at: str = ""


def _hooks(tensor: Tensor) -> list[dict[int, Any]]:
    return [dict(getattr(tensor, table) or {}) for table in _torch.TENSOR_HOOK_TABLES]


class RealTensors:
    def __init__(self, context: TraceContext) -> None:
        self._context, self._reachable, self._guards = context, context.reachable, context.guards
        self.touched: dict[int, Touched] = {}
        # By the id of a plain tensor, the outermost wrapper that holds it.
        self.wholes: dict[int, Any] = {}
        # By id: each real tensor that has been given another size or dtype, and the fake with that.
        self.replaced: dict[int, tuple[Tensor, Tensor]] = {}

    def reach(self, tensor: Tensor, source: Source) -> None:
        """A tensor that the step never uses may be any tensor."""
        is_alike = self._guards.has_type(source, tensor)
        if type(tensor) in PLAIN_TYPES:
            is_alike = f"type({source}) in {self._guards.constant(PLAIN_TYPES)}"
        self._guards.require_value(source, tensor, is_alike)

    def touch(self, tensor: Tensor) -> Touched:
        """Note that the step uses a real tensor, if only to ask for its shape."""
        if id(tensor) not in self.touched:
            with self._context.paused():
                self.touched[id(tensor)] = self._first_touch(tensor)
        return self.touched[id(tensor)]

    def _first_touch(self, tensor: Tensor) -> Touched:
        source = self._reachable.source_of(tensor)
        if source is None:
            cannot_follow(
                "The step uses a tensor that it got from a place where amppass cannot look, such "
                "as a cache or an object written in C.",
                "Pass the tensor as an argument, or keep it in an attribute.",
            )
        if sharding.is_dtensor(tensor):
            self._guard_placement(tensor, source)
        else:
            _require_supported(tensor, source)
            self._guard_metadata(tensor, source)
        if wrappers.is_wrapper(tensor):
            self._touch_inner_tensors(tensor, source)
        for table in _torch.TENSOR_HOOK_TABLES if tensor.requires_grad else ():
            if hooks := getattr(tensor, table):
                self._reachable.visit(hooks, self._guards.attribute(source, table))
            else:
                self._guards.require(f"not {source}.{table}", f"{source.path} has a new hook")
        autograd = tensor.requires_grad, tensor.grad_fn, _hooks(tensor), _torch.version(tensor)
        return Touched(tensor, source, *autograd)

    def local(self, tensor: Any) -> Tensor:
        """A DTensor's part on this rank, or any other tensor itself."""
        if sharding.is_dtensor(tensor) and not is_fake(tensor):
            self.touch(tensor)
        return sharding.local_of(tensor)

    def _touch_inner_tensors(self, wrapper: Tensor, source: Source) -> None:
        """The wrapper's code reads their sizes where no mode sees it. The walk guards the rest."""
        try:
            inner_tensors = wrappers.inner_tensors(wrapper)
        except NotImplementedError:  # it has inherited the method
            _refuse_sealed(wrapper, source)
        for name, inner in inner_tensors.items():
            if is_fake(inner):  # a stand-in, or one that the step has assigned
                continue
            if id(inner) not in self._reachable.reached:
                held = self._guards.attribute(source, name)
                if sharding.is_dtensor(wrapper):  # its user knows of no other tensor
                    held = dataclasses.replace(source, variable=held.variable)
                self._context.history.concrete.add(held.path)  # too late for a stand-in
                self._reachable.visit(inner, held)
            self.touch(inner)
        self.wholes |= dict.fromkeys(map(id, wrappers.plain_tensors(wrapper)), wrapper)

    def _guard_placement(self, tensor: Any, source: Source) -> None:
        guards, program = self._guards, self._context.program
        spec, now = guards.constant(sharding.spec_of(tensor)), f"{source}.{sharding.SPEC}"
        same = f"({now} is {spec} or {now} == {spec})"
        same += f" and {source}.requires_grad is {tensor.requires_grad}"
        guards.require(same, f"{source.path} has another shape, placement or requires_grad")
        program.is_sharded = True
        program.groups |= {g.group_name: g.size() for g in tensor.device_mesh.get_all_groups()}

    def _guard_metadata(self, tensor: Tensor, source: Source) -> None:
        constant = self._guards.constant
        layout = f"stride() == {tensor.stride()}" if not tensor.is_sparse else "is_sparse"
        checks = [
            f"shape == {tuple(tensor.shape)}",
            f"dtype is {constant(tensor.dtype)}",
            "is_cpu" if tensor.is_cpu else f"device == {constant(tensor.device)}",
            f"requires_grad is {tensor.requires_grad}",
            layout,
            *([f"is_leaf is {tensor.is_leaf}"] if tensor.requires_grad else []),
        ]
        # A CUDA graph does not check this of the inputs that it uses where they lie.
        if tensor.is_cuda and isinstance(tensor, torch.nn.Parameter) and has_memory(tensor):
            checks.append(f"data_ptr() % {ALIGNMENT} == {tensor.data_ptr() % ALIGNMENT}")
        condition = " and ".join(f"{source}.{check}" for check in checks)
        self._guards.require_value(source, tensor, condition)

    def _grad_slot(self, tensor: Tensor) -> GradSlot:
        touched = self.touch(tensor)
        if touched.grad is None:
            with self._context.paused():
                touched.grad = GradSlot(tensor.grad)
        return touched.grad

    def note_grad_read(self, tensor: Tensor) -> None:
        slot = self._grad_slot(tensor)
        if not (slot.read or slot.assigned):
            slot.read = True
            source = self.touch(tensor).source
            with self._context.paused():
                self._reachable.visit(slot.initial, self._guards.attribute(source, "grad"))

    def note_grad_assigned(self, tensor: Tensor, grad: Tensor | None) -> None:
        slot = self._grad_slot(tensor)
        slot.cleared |= grad is None or not slot.read
        slot.assigned = True

    def check_hooks(self) -> None:
        for touched in self.touched.values():
            if _hooks(touched.tensor) != touched.hooks:
                refuse(
                    f"The step changes the hooks of {touched.source.path} for good.",
                    "Register the hook once, before training, or remove it before the step ends.",
                    touched.hooked_at or self._context.definition,
                )

    def restore(self) -> None:
        for touched in reversed(self.touched.values()):  # views share their count of writes
            tensor = touched.tensor
            # A recorded write counts too, and a 16-bit `.grad` would lose its master for it.
            _torch.set_version(tensor, touched.version)
            if tensor.grad_fn is not None and touched.grad_fn is None:
                tensor.detach_()  # an in-place op tied it to the trace's autograd graph
            if tensor.is_leaf and tensor.requires_grad != touched.requires_grad:
                tensor.requires_grad_(touched.requires_grad)
            if touched.grad:
                tensor.grad = touched.grad.initial
            for table, hooks in zip(_torch.TENSOR_HOOK_TABLES, touched.hooks, strict=True):
                if (live := getattr(tensor, table)) is not None:
                    live.clear()
                    live.update(hooks)


def _require_supported(tensor: Tensor, source: Source) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        refuse(
            f"{source.path} belongs to a lazy module that has not been initialized.",
            "Run one forward pass before the first compiled call.",
        )
    exotic = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    if exotic or tensor.layout not in (torch.strided, torch.sparse_coo):
        refuse(
            f"{source.path} is a nested, quantized, compressed or meta tensor, which amppass "
            "cannot compile.",
            "Use ordinary tensors in the step.",
        )
    is_open = wrappers.is_wrapper(tensor) or type(tensor) is CompactTensor
    if wrappers.has_own_dispatch(type(tensor)) and not is_open:
        _refuse_sealed(tensor, source)


def _refuse_sealed(tensor: Tensor, source: Source) -> NoReturn:
    kind = type(tensor).__name__
    refuse(
        f"{source.path} is a {kind}, a tensor subclass that does not say which tensors it holds.",
        f"Give {kind} the methods __tensor_flatten__ and __tensor_unflatten__, as torch.compile "
        "asks too, or use an ordinary tensor.",
    )
