"""Lets an optimizer of 16-bit weights work in fp32, as it would for the same model in fp32.

Each of its public methods gets a wrapper on the instance, as a scheduler gives `step` one. While a
method runs, `Widening` hands every torch call an fp32 form in place of each 16-bit tensor, and
writes back those that have changed. The tensors keep their identity, so the optimizer's tables
still work. What the optimizer itself makes in 16 bits is left as it is.

In a trace, the fp32 form is a cast, which the pass `add_masters` replaces by the master. Between
calls the runtime supplies the master itself.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from amppass import _torch
from amppass.capture.base.registry import active_rules
from amppass.ir import HALF_DTYPES

# These concern the tensor itself and its place in autograd, and not its values.
_OF_THE_TENSOR = {
    *("grad", "grad_fn", "grad_dtype", "requires_grad", "requires_grad_", "is_leaf", "backward"),
    *("retains_grad", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("shape", "size", "ndim", "dim", "numel", "device", "layout", "is_cuda", "is_sparse"),
    *("is_complex", "is_floating_point", "detach_"),
}
_thread = threading.local()
# For each optimizer: the keys of the state that it has chosen to keep in 16 bits.
_narrow_keys: weakref.WeakKeyDictionary[Optimizer, set[Any]] = weakref.WeakKeyDictionary()
# For each optimizer that a step trains with: given a method's name and arguments, how to run it
# between calls.
between_calls: weakref.WeakKeyDictionary[Optimizer, Callable[..., Any]] = (
    weakref.WeakKeyDictionary()
)


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def has_half_weights(optimizer: Optimizer) -> bool:
    return any(is_half(p) for group in optimizer.param_groups for p in group["params"])


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's, or derives from one."""
    return any(base.__module__.startswith("torch.optim.") for base in type(optimizer).__mro__[:-2])


def optimizer_in(value: Any) -> Optimizer | None:
    """An optimizer itself, or the one in a wrapper that shows its groups and is no `Optimizer`."""
    kind = type(value)
    attributes = getattr(value, "__dict__", {}) if _may_step(kind) else {}
    if issubclass(kind, Optimizer):  # a library's subclass without groups only hands calls on
        return value if "param_groups" in attributes else None
    if "param_groups" not in attributes and not hasattr(kind, "param_groups"):
        return None
    return next((each for each in attributes.values() if issubclass(type(each), Optimizer)), None)


def _may_step(kind: type) -> bool:
    return any(type(vars(base).get("step")) is types.FunctionType for base in kind.__mro__)


def is_meant_narrow(optimizer: Optimizer, parameter: Any, key: Any) -> bool:
    """Whether 16-bit state is the optimizer's choice, and no mere copy of its weight's dtype."""
    is_like_weight = optimizer.state[parameter][key].dtype == getattr(parameter, "dtype", None)
    return not is_like_weight or key in _narrow_keys.get(optimizer, ())


class Widening(TorchFunctionMode):
    """A subclass says what the fp32 form of a tensor is, and how it is written back."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        # By id: a 16-bit tensor, its fp32 form, and the version that this had at first.
        self._forms: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._own: Any = WeakIdKeyDictionary()

    def widen(self, stored: Tensor) -> Tensor:
        raise NotImplementedError

    def write_back(self, stored: Tensor, wide: Tensor) -> None:
        raise NotImplementedError

    def narrow(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        return wide.to(dtype)

    @contextlib.contextmanager
    def serving(self, optimizer: Optimizer) -> Iterator[None]:
        with self._switched(False):
            for parameter, key, value in _half_state(optimizer):
                if is_meant_narrow(optimizer, parameter, key):
                    self._own[value] = None
        yield
        with self._switched(False):
            made = (key for _, key, value in _half_state(optimizer) if value in self._own)
            _narrow_keys.setdefault(optimizer, set()).update(made)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self, self._switched(True):
            try:
                yield
            finally:
                self._settle()

    def outside(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A closure runs the model, which must find its weights as they are by now."""
        if not self.is_on:
            return closure(*args, **kwargs)
        self._settle()
        with self._switched(False):
            return closure(*args, **kwargs)

    @contextlib.contextmanager
    def _switched(self, is_on: bool) -> Iterator[None]:
        before = self.is_on, getattr(_thread, "widening", None)
        self.is_on, _thread.widening = is_on, self if is_on else None
        try:
            yield
        finally:
            self.is_on, _thread.widening = before

    def _settle(self) -> None:
        forms, self._forms = self._forms, {}
        with self._switched(False), torch.no_grad():
            for stored, wide, version in forms.values():
                if _torch.version(wide) != version:
                    self.write_back(stored, wide)

    def _is_foreign(self, value: Any) -> bool:
        return is_half(value) and value not in self._own

    def _form(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._form, value))
        if not self._is_foreign(value):
            return value
        if id(value) not in self._forms:
            with torch.inference_mode(False), torch.set_grad_enabled(value.requires_grad):
                wide = self.widen(value)
            self._forms[id(value)] = value, wide, _torch.version(wide)
        return self._forms[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not self.is_on:
            return func(*args, **kwargs)
        if name in ("__get__", "__set__", "__delete__"):
            if name == "__set__" and self._is_foreign(args[0]) and args[1] is not None:
                return self._assign(func, *args)
            name = getattr(func.__self__, "__name__", "")
        if name in _OF_THE_TENSOR:
            return func(*args, **kwargs)
        if name.endswith("zero_") and args:  # a skipped call still clears, if the trace can tell
            for each in args[0] if isinstance(args[0], (list, tuple)) else args[:1]:
                if form := self._forms.pop(id(each), None):
                    form[1].detach().zero_()
            return func(*args, **kwargs)
        if name in ("dtype", "data") and args and self._is_foreign(args[0]):
            # Unlike `.data`, a detached tensor shares the version, which shows a write.
            return torch.float32 if name == "dtype" else self._form(args[0]).detach()
        if name == "data" and len(args) == 1:
            result = args[0].detach()
        else:
            result = func(*self._form(args), **{k: self._form(v) for k, v in kwargs.items()})
        for each in result if isinstance(result, (list, tuple)) else [result]:
            if is_half(each):
                self._own[each] = None
        return result

    def _assign(self, setter: Any, stored: Tensor, value: Any) -> None:
        name = setter.__self__.__name__
        if name == "data":
            wide = self._form(value).detach().float()
            self._forms[id(stored)] = stored, wide, -1
        elif name == "grad" and not self._is_foreign(value):
            grad = self.narrow(wide := value.float(), stored.dtype)
            self._forms[id(grad)] = grad, wide, _torch.version(wide)
            setter(stored, grad)
        else:
            setter(stored, value)


def _half_state(optimizer: Optimizer) -> Iterator[tuple[Any, Any, Tensor]]:
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            with _torch.DisableTorchFunction():  # a trace would take a look for a use
                found = is_half(value)
            if found:
                yield parameter, key, value


def _run(name: str, inner: Any, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = inner or getattr(type(holder), name).__get__(holder)
    optimizer = optimizer_in(holder) or holder
    with contextlib.ExitStack() as stack:
        outer = getattr(_thread, "widening", None)
        widening: Any = outer
        if outer is None and (rules := active_rules()):
            widening = rules.widening()
        elif outer is None and optimizer in between_calls:
            widening = stack.enter_context(between_calls[optimizer](optimizer, name, args, kwargs))
        if widening is None:
            return method(*args, **kwargs)

        def passed(value: Any) -> Any:
            is_closure = callable(value) and not isinstance(value, (nn.Module, type))
            return functools.partial(widening.outside, value) if is_closure and not outer else value

        stack.enter_context(widening.serving(optimizer))
        if outer is None:
            stack.enter_context(widening.running())
        return method(*map(passed, args), **{key: passed(each) for key, each in kwargs.items()})


class _Method:
    """It holds its optimizer weakly, so that this is freed as soon as it would have been."""

    def __init__(self, optimizer: Optimizer, name: str, inner: Any) -> None:
        self._optimizer, self._name, self._inner = weakref.ref(optimizer), name, inner
        functools.update_wrapper(self, inner or getattr(type(optimizer), name))
        self._widens = True  # whoever wraps this with `functools.wraps` copies the mark

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError(f"The optimizer of this {self._name}() no longer exists.")
        return _run(self._name, self._inner, optimizer, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler takes the method apart, to bind it again."""
        name, inner = self._name, self._inner

        def unbound(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            return _run(name, inner, optimizer, *args, **kwargs)

        return functools.update_wrapper(unbound, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._optimizer(), self._name, self._inner)


@functools.lru_cache(maxsize=256)
def _public_methods(kind: type) -> list[str]:
    own = (vars(base) for base in kind.__mro__ if base not in (Optimizer, object))
    found = {n for table in own for n, x in table.items() if type(x) is types.FunctionType}
    return sorted(name for name in {*found, "step", "load_state_dict"} if name[0] != "_")


def wrap_methods(optimizer: Any) -> bool:
    """Returns True, so that a guard can do this for whichever optimizer a call has."""
    attributes = vars(optimizer)
    for name in _public_methods(type(optimizer)):  # type: ignore[arg-type]
        held = attributes.get(name)
        if not hasattr(held, "_widens") and callable(held or getattr(type(optimizer), name, None)):
            attributes[name] = _Method(optimizer, name, held)
    return True


def share_methods(imitation: Any, optimizer: Optimizer) -> None:
    """For a wrapper that inherits the optimizer's methods, and would run them unwrapped."""
    if has_half_weights(optimizer) and wrap_methods(optimizer):
        for name in _public_methods(type(optimizer)):  # type: ignore[arg-type]
            if getattr(type(imitation), name, None) is getattr(type(optimizer), name):
                vars(imitation)[name] = vars(optimizer)[name]
