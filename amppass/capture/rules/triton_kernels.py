"""Records `kernel[grid](...)` as the op `ir.triton_launch`.

Triton's own IR of the kernel shows which pointers it stores through. The memory behind each of
those gets a new value, as after any other op that works in place.
"""

from __future__ import annotations

import abc
import functools
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.capture.base import Rules, refuse
from amppass.capture.guards import Source
from amppass.capture.parts import Parts, Rule
from amppass.capture.rules.triton_decorators import AS_A_CUSTOM_OP, Call, unwrap
from amppass.capture.rules.triton_memory import Memory
from amppass.capture.state import DictSnapshot
from amppass.capture.symbolic import Number
from amppass.ir.user_kernels import Launch, Pointer

_HOST = torch.device("cpu")
_BASES = {("triton.runtime.jit", "KernelInterface"), ("triton.runtime.jit", "ConstexprFunction")}
# By the key of a launch that writes nothing: the parameters that its kernel stores through.
_stores: dict[str, set[str]] = {}


class _OfTriton(abc.ABC):  # noqa: B024
    """Triton's kernels and helper functions. They go by name, since the step may import Triton."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return any((base.__module__, base.__name__) in _BASES for base in kind.__mro__)


class TritonKernels(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        # For each kind of launch that this trace has made, its key in `_stores`.
        self._keys: dict[tuple[int, str], str] = {}

    def register(self, rules: Rules) -> None:
        rules.sealed[_OfTriton] = self._reach
        rules.patches[_torch.WrappedKernel, "__call__"] = lambda _, wrapped, /, *args, **kwargs: (
            self._launch(wrapped.kernel, *args, grid=wrapped.grid, **kwargs)
        )
        rules.patches[_torch.WrappedKernel, "run"] = lambda _, wrapped, /, *args, **kwargs: (
            self._launch(wrapped.kernel, *args, **kwargs)
        )

    def _reach(self, found: Any, source: Source) -> None:
        if hasattr(found, "run"):
            name, traced = "run", functools.partial(self._launch, found)
        elif found is sys.modules["triton"].next_power_of_2:
            name, traced = "fn", functools.partial(_next_power_of_2, found.fn)
        else:
            return
        stand_in = self._context.while_tracing(getattr(found, name), traced)
        snapshot = DictSnapshot(vars(found), self._walker.pinned(vars(found), source.path))
        self._walker.override(self._walker.add(snapshot), name, stand_in)

    def _follow(self, function: Any) -> Any:
        with self._context.paused():
            source = self._walker.pinned(function, getattr(function, "__name__", "a heuristic"))
            return self._context.reachable.visit(function, source)

    def _launch(
        self, kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any
    ) -> None:
        if warmup:
            refuse("The step compiles a Triton kernel with warmup().", "Do that before training.")
        call = unwrap(kernel, grid, args, kwargs, self._follow)
        tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
        for name, tensor in tensors.items():
            if _torch.sharding.is_dtensor(tensor) or tensor.layout != torch.strided:
                refuse(
                    f"The Triton kernel {call.kernel.__name__} gets {name} as a tensor that has no "
                    "plain memory.",
                    "Pass a dense tensor, or the local part of a DTensor.",
                )
        others = self._sorted_arguments(call, tensors)

        def launch(*seen: Tensor) -> None:
            """An optimizer of 16-bit weights works on their fp32 forms, here as in a torch call."""
            if any(
                x is not y and x.stride() != y.stride() for x, y in zip(seen, given, strict=True)
            ):
                refuse(
                    f"The Triton kernel {call.kernel.__name__} gets a 16-bit tensor with gaps from "
                    "an optimizer.",
                    "Make that tensor contiguous.",
                )
            self._record(call, dict(zip(tensors, seen, strict=True)), *others)

        given = tuple(tensors.values())
        torch.overrides.handle_torch_function(launch, (), *given)

    def _sorted_arguments(
        self, call: Call, tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Number], dict[str, Any]]:
        """Into sizes, numbers that the graph computes, and constants."""
        sizes, computed, constants = {}, {}, {}
        variable = {each.name for each in call.kernel.params if not each.is_constexpr}
        for name, value in call.arguments.items():
            if name in tensors:
                continue
            value = self._numbers.of_size(value) if type(value) is torch.SymFloat else value
            is_changing = name in variable and type(value) is Number
            if is_changing and not (value.expr.source and isinstance(value, numbers.Integral)):
                computed[name] = value
            elif name in variable and _is_size(value):
                sizes[name] = self._as_size(value)
            else:
                constants[name] = self._fixed(value)
        return sizes, computed, constants

    def _as_size(self, value: Any) -> Any:
        if type(value) is Number:
            return self._numbers.as_size(value)
        return value if type(value) is torch.SymInt else operator.index(value)

    def _fixed(self, value: Any) -> Any:
        """Triton compiles a kernel for each value of such an argument."""
        if type(value) in (tuple, list, torch.Size):
            return tuple(map(self._fixed, value))
        return bool(value) if type(value) is torch.SymBool else self._numbers.fix(value)

    def _record(
        self,
        call: Call,
        tensors: dict[str, Tensor],
        sizes: dict[str, Any],
        computed: dict[str, Number],
        constants: dict[str, Any],
    ) -> None:
        context, values, program = self._context, self._values, self._context.program
        grids = [self._as_size(size) for grid in call.grids for size in grid]
        choices = tuple({name: self._fixed(x) for name, x in each.items()} for each in call.choices)
        kinds = tuple(
            (name, int if isinstance(x, numbers.Integral) else float)
            for name, x in computed.items()
        )

        def launch(pointers: list[Pointer]) -> Launch:
            rest = tuple(sizes), kinds, constants, choices, call.tuned_for
            return Launch(call.kernel, tuple(pointers), *rest)

        with context.internal(ir.triton_launch, list(tensors.values())):
            stores = self._stores(
                launch([Pointer(n, 0, x.dtype, False) for n, x in tensors.items()])
            )
            buffers = {name: values.alias(tensor).buffer for name, tensor in tensors.items()}
            written = dict.fromkeys(each for name, each in buffers.items() if name in stores)
            read = dict.fromkeys(each for each in buffers.values() if each not in written)
            if not written:
                refuse(
                    f"The Triton kernel {call.kernel.__name__} writes to none of its tensors, so "
                    "the graph would leave it out.",
                    "Pass it the tensors that it writes, or launch it outside the step.",
                )
            memories = {each: Memory(program, values, each) for each in (*read, *written)}
            pointers = [
                Pointer(name, list(memories).index(buffers[name]), x.dtype, name in stores)
                for name, x in tensors.items()
            ]
            offsets = [memories[buffers[name]].offset_of(x) for name, x in tensors.items()]
            after_gradient = self._recorder.follows_gradient(list(tensors.values()))
            node = program.emit(
                ir.triton_launch,
                launch(pointers).register(),
                *([memories[each].read() for each in group] for group in (read, written)),
                [*offsets, *sizes.values(), *grids],
                [self._on_host(x, next(iter(tensors.values())).device) for x in computed.values()],
                None,
            )
            for index, buffer in enumerate(written):
                memories[buffer].write(program.item(node, index))
                self._recorder.note_result(buffer, after_gradient)
            if context.provenance.view() == "wide":  # it finds the forms to write back by this
                torch.autograd.graph.increment_version([tensors[name] for name in stores])

    def _on_host(self, number: Number, device: torch.device) -> fx.Node:
        """What is read straight from a tensor keeps its dtype, and a large seed its last bits."""
        expr = number.expr
        node = expr.node or self._numbers.node(expr, _HOST if expr.source else device)
        return self._context.program.convert(node, device=_HOST)

    def _stores(self, launch: Launch) -> set[str]:
        """Triton reads the kernel's globals, and must not find stand-ins there."""
        if (kind := (id(launch.kernel), repr(launch))) not in self._keys:
            with self._parts.real_state.restored():
                key = self._keys[kind] = launch.register()
                if key not in _stores:
                    _stores[key] = _find_stores(launch) & {each.name for each in launch.pointers}
                self._parts.real_state.note_lasting_changes()  # Triton keeps a kernel's hash
        return _stores[self._keys[kind]]


def _find_stores(launch: Launch) -> set[str]:
    kernel, stores = launch.kernel, set[str]()
    type_of = sys.modules["triton.runtime.jit"].mangle_type
    examples: dict[str, Any] = {x.name: torch.empty(0, dtype=x.dtype) for x in launch.pointers}
    examples |= dict.fromkeys(launch.integers, 2) | {name: kind(2) for name, kind in launch.numbers}
    cases = ({**examples, **launch.constants, **choice} for choice in launch.choices)
    distinct = {repr([case[name] for name in kernel.arg_names]): case for case in cases}
    for case in distinct.values():
        types, constants = {}, {}
        for parameter in kernel.params:
            name, value = parameter.name, case[parameter.name]
            if parameter.is_constexpr or value is None:
                constants[name] = getattr(value, "value", value) if _is_constexpr(value) else value
            elif isinstance(value, (Tensor, int, float)):
                types[name] = parameter.annotation_type or type_of(value)
            else:
                refuse(
                    f"The Triton kernel {kernel.__name__} gets {name} as a "
                    f"{type(value).__name__}, and amppass can follow only tensors and numbers.",
                    "Pass those one by one, or mark a constant as tl.constexpr. Or wrap the launch "
                    "in torch.library.custom_op.",
                )
        try:
            stores |= _torch.stored_through(kernel, types, constants)
        except Exception as error:
            refuse(f"Triton cannot compile the kernel {kernel.__name__}: {error}", AS_A_CUSTOM_OP)
    return stores


def _is_constexpr(value: Any) -> bool:
    return isinstance(value, sys.modules["triton.language"].constexpr)


def _is_size(value: Any) -> bool:
    if type(value) in (Number, torch.SymInt):
        return True
    return isinstance(value, numbers.Integral) and type(value) is not bool and int(value) < 2**63


def _next_power_of_2(original: Callable[[Any], Any], n: Any) -> Any:
    """One trace serves all sizes that give the same power. Triton's own shifts would hide that."""
    if type(n) not in symbols.SYMBOLIC:
        return original(n)
    if n < 1:
        return original(int(n))
    power = 1
    while n > power:
        power *= 2
    return power
