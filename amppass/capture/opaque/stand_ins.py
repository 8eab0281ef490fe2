"""What the step finds in place of a function or an object whose uses are opaque calls."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import (
    PROGRAM,
    Caller,
    Owner,
    Rules,
    file_owner,
    is_discarded,
    module_owner,
    owner,
    stack,
)
from amppass.capture.guards import Source
from amppass.capture.opaque import generators
from amppass.capture.opaque.c_functions import CFunctions
from amppass.capture.opaque.calls import OpaqueCalls
from amppass.capture.opaque.escalation import Escalation, name_of
from amppass.capture.opaque.kernels import RealKernels
from amppass.capture.opaque.objects import Opaque, holds_opaque
from amppass.capture.opaque.sites import Kind
from amppass.capture.recording import TraceContext
from amppass.capture.state import OPEN_CONTAINERS, is_array
from amppass.capture.symbolic import Number

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)
_WRITES = (operator.setitem, *(f for name, f in vars(operator).items() if name.startswith("__i")))


class StandIns:
    def __init__(
        self,
        context: TraceContext,
        calls: OpaqueCalls,
        escalation: Escalation,
        kernels: RealKernels,
        c_functions: CFunctions,
    ) -> None:
        self._context, self._history, self._c_functions = context, context.history, c_functions
        self._calls, self._escalation, self._kernels = calls, escalation, kernels
        self.is_tracing = context.is_tracing
        self.has_objects = False
        calls.stand_in_for = self._opaque

    def register(self, rules: Rules) -> None:
        rules.opaque = self
        rules.functions[Tensor.numpy] = self._to_numpy
        for slot, name in self._history.homes.items():
            if name in self._history.opaque:
                rules.patches[slot] = functools.partial(self._call, name, None)
        if streams := [name for name in self._history.opaque if name.startswith("sys.")]:
            rules.substitutes["sys"] = functools.partial(self._with_streams, streams)

    def _opaque(self, value: Any, source: Source) -> Opaque:
        self.has_objects = True
        return Opaque(value, source, self)

    def stand_in(self, value: Any, source: Source, usual: Callable[[], Any]) -> Any:
        """What the step finds in a slot. `usual` gives that for a value which is not opaque."""
        kind = type(value)
        if _draws(value):
            self._context.guards.require(f"callable({source})", f"{source.path} was replaced")
            return self._context.while_tracing(
                value, lambda *args, **kwargs: self._draw(source, args, kwargs)
            )
        is_marked = source.path in self._history.opaque
        if (
            is_marked
            or _has_hidden_state(kind)
            or generators.is_generator(value)
            or _is_exotic(value)
        ):
            self._context.guards.require_type(source, value)
            return self._opaque(value, source)
        seen = usual()
        if kind not in _FUNCTIONS or name_of(value) not in self._history.opaque:
            return seen
        return self._context.while_tracing(
            seen, functools.partial(self._call, name_of(value), seen, value)
        )

    def _with_streams(self, streams: list[str], module: types.ModuleType) -> Any:
        guards, opaque = self._context.guards, {}
        for path in streams:
            name = path.removeprefix("sys.")
            source = guards.fetch(f"{guards.constant(module)}.{name}", path)
            opaque[name] = self._opaque(getattr(module, name), source)
        return types.SimpleNamespace(**vars(module) | opaque)

    def _draw(self, source: Source, args: Any, kwargs: Any) -> Any:
        function = self._calls.late(source)
        return self._calls.record(Kind.DRAW, source.path, function, args, kwargs)

    def _call(self, name: str, seen: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`seen` is what the step would have found if the function were not opaque."""
        code, has_effect = getattr(function, "__code__", None), self._history.opaque[name]
        if code and file_owner(code.co_filename) in PROGRAM:
            may_wait = (
                has_effect and is_discarded() and file_owner(code.co_filename) is not Owner.USER
            )
            return self._calls.record(
                Kind.PROGRAM, code.co_name, function, args, kwargs, may_wait, escalated=name
            )
        caller = next(frame for frame in stack() if owner(frame) is not Owner.AMPPASS)
        if owner(caller) not in PROGRAM or not (has_effect or _holds_values((args, kwargs))):
            self._c_functions.check(caller, function)
            return (seen or function)(*args, **kwargs)
        self._escalation.into_library(has_effect)
        may_draw = code and file_owner(code.co_filename) is Owner.TORCH
        kind = Kind.EFFECT if has_effect or may_draw else Kind.PURE
        return self._calls.record(
            kind, function.__name__, function, args, kwargs, is_discarded(), escalated=name
        )

    def host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a function that is marked with `amppass.host`."""
        name = function.__name__ if type(function) is types.FunctionType else "a host function"
        return self._calls.record(Kind.PROGRAM, name, function, args, kwargs)

    def compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For a function that only computes."""
        holder = next((each for each in args if type(each) is Opaque), None)
        if holder is not None:
            return self.use(holder, function, args, kwargs)
        self._escalation.into_library(has_effect=False)
        return self._calls.record(Kind.PURE, function.__name__, function, args, kwargs)

    def _to_numpy(self, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
        with self._context.paused():
            is_shared = not tensor.requires_grad and tensor.device.type == "cpu"
        array = self.compute(func, (tensor,), kwargs)
        array.amppass_shares = tensor if is_shared else None
        return array

    def use(
        self, holder: Opaque, function: Any, args: Any, kwargs: Any, may_wait: bool = False
    ) -> Any:
        """`function` is the name of a method of the holder, or any function."""
        value, is_method = holder.amppass_value, type(function) is str
        name = function if is_method else getattr(function, "__name__", "a call")
        if issubclass(type(value), Tensor):
            if is_method:
                return self._kernels.call(getattr(type(value), name), (holder, *args), kwargs)
            return self._kernels.call(function, args, kwargs)
        kind = _kind_of_use(value)
        if kind is not Kind.DRAW:
            self._escalation.into_library(kind is Kind.EFFECT)
        may_wait = may_wait and kind is not Kind.DRAW and (not is_method or is_discarded())
        may_wait = may_wait and holder.amppass_shares is None
        target = self._calls.method(holder, name) if is_method else function
        shown = f"{holder.amppass_source.path}.{name}"
        result = self._calls.record(kind, shown, target, args, kwargs, may_wait)
        if holder.amppass_shares is not None and (function in _WRITES or result is None):
            holder.amppass_shares.copy_(self.compute(torch.from_numpy, (holder,), {}))
        return result

    def call_with_objects(self, plain: Caller, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A torch function has an opaque object among its arguments. `plain` calls one without."""
        leaves = _torch.pytree.tree_leaves((args, kwargs))
        if any(type(x) is Opaque and issubclass(type(x.amppass_value), Tensor) for x in leaves):
            return self._kernels.call(func, args, kwargs)
        if func in _CONSTRUCTORS:
            trains = kwargs.pop("requires_grad", False)
            made = self.compute(func, args, kwargs)
            return made.clone().requires_grad_() if trains else made

        def as_tensor(array: Opaque) -> Tensor:
            return self.compute(torch.tensor, (array,), {})

        args, kwargs = _torch.pytree.tree_map_only(
            lambda x: type(x) is Opaque, as_tensor, (args, kwargs)
        )
        return plain(func, args, kwargs)

    def takes(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return self.has_objects and holds_opaque((*args, *kwargs.values()))


def _draws(value: Any) -> bool:
    """Whether it is a method of a random generator, or another function of NumPy's for those."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinFunctionType) and generators.generator_of(value):
        return True
    is_function = kind.__name__ in ("builtin_function_or_method", "cython_function_or_method")
    return is_function and str(value.__module__).startswith("numpy.random")


def _has_hidden_state(kind: type) -> bool:
    """An iterator, a file, or a container that the walk cannot enter.

    That is one written in C, or a library's own kind of array, such as a data frame.
    """
    is_in_c = isinstance(getattr(kind, "__setitem__", None), types.WrapperDescriptorType)
    is_table = hasattr(kind, "__array__") and module_owner(kind.__module__) is Owner.PACKAGE
    is_sealed = (is_in_c or is_table) and not (issubclass(kind, OPEN_CONTAINERS) or is_array(kind))
    return is_sealed or hasattr(kind, "__next__")


def _is_exotic(value: Any) -> bool:
    """Whether it is a tensor that only torch's real kernels can work with."""
    if not issubclass(type(value), Tensor) or value.requires_grad:
        return False
    if value.is_sparse:  # an embedding's gradient is sparse in its rows alone, and is traced
        return value.sparse_dim() != 1
    return value.is_nested or value.layout != torch.strided


def _kind_of_use(value: Any) -> Kind:
    if generators.is_generator(value):
        return Kind.DRAW
    is_data = type(value).__module__ == "numpy" or type(value) in (str, list, tuple, dict, int)
    return Kind.PURE if is_data else Kind.EFFECT


def _holds_values(arguments: Any) -> bool:
    kinds = map(type, _torch.pytree.tree_leaves(arguments))
    return any(issubclass(kind, (Tensor, Number, Opaque)) for kind in kinds)
