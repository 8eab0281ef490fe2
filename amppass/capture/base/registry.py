"""The tables through which a lower layer reaches the code of a higher one."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Handler = Callable[..., Any]
_thread = threading.local()


class Rules:
    """The handlers of one trace. Each part enters its own, in a method named `register`."""

    # Returns the text that stands for a value which is known only after the graph has run.
    token: Callable[..., str]
    # Makes a torch call that has a changing number among its arguments.
    call_with_numbers: Handler
    # Records a call of an `amppass.host` function.
    call_host: Handler
    # Starts over with one of the given frames' calls opaque, or returns if none can be. The second
    # does that for the running code, because it would be traced again and again.
    escalate: Callable[..., None]
    avoid_retraces: Callable[[], None]
    # The stand-in for an opaque object or None, and the one for a function, given its usual one.
    opaque_object: Handler
    opaque_function: Handler
    # These make an opaque call: of a function of the program, of one that only computes, of an ATen
    # op, and of a torch function with its derivative.
    call_in_place: Handler
    compute: Handler
    run_op: Handler
    run_function: Handler
    # Makes a torch call that has an opaque object among its arguments, and one that has none.
    call_with_objects: Handler
    call_torch: Handler
    # Starts over with the running torch function on its real kernel, or returns if it cannot be.
    use_real_kernel: Callable[..., None]
    # Returns a function that does so later.
    real_kernel_here: Callable[[], Callable[[], None]]
    # The stand-in for a function under `lru_cache`, given its `Source`.
    cached_function: Handler
    # Is given a frame and a function written in C that it is about to call.
    check_builtin: Handler
    # Notes that a training library sums gradients in `.grad` over several calls.
    note_window: Callable[[], None]
    # Makes the mode under which a method of an optimizer of 16-bit weights runs.
    widening: Handler

    def __init__(self) -> None:
        # By ATen overload. A handler gets the op's arguments, and the ops it calls are recorded.
        self.ops: dict[Any, Handler] = {}
        # For a kind of tensor: a test of an op and its tensors, and `handler(op, args, kwargs)`.
        self.tensor_kinds: list[tuple[Callable[[Any, list[Any]], bool], Handler]] = []
        # By a function that `__torch_function__` sees. A handler gets it before its arguments.
        self.functions: dict[Any, Handler] = {}
        # The same for any other function, by the module or class that holds it and its name there.
        self.patches: dict[tuple[Any, str], Handler] = {}
        # By the full name of a module or of a function, wherever the walk finds it.
        # A handler gets the original, and returns what the step should find in its place.
        self.substitutes: dict[str, Handler] = {}
        # By class. A handler gets each instance that the walk finds, and its `Source`.
        self.objects: dict[type, Handler] = {}

    @contextlib.contextmanager
    def activated(self, is_tracing: Callable[[], bool]) -> Iterator[None]:
        """Install the patches. A caller gets the original function unless `is_tracing()` holds."""
        with contextlib.ExitStack() as undo:
            for (holder, name), handler in self.patches.items():
                original = getattr(holder, name)
                if name in vars(holder):
                    undo.callback(setattr, holder, name, vars(holder)[name])
                else:
                    undo.callback(delattr, holder, name)
                setattr(
                    holder,
                    name,
                    chosen_by(is_tracing, original, functools.partial(handler, original)),
                )
            undo.callback(setattr, _thread, "rules", active_rules())
            _thread.rules = self
            yield


def chosen_by(is_tracing: Callable[[], bool], original: Any, traced: Handler) -> Handler:
    @functools.wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (traced if is_tracing() else original)(*args, **kwargs)

    return chosen


def active_rules() -> Rules | None:
    """Return the rules of the step that this thread is capturing, if there is one."""
    return getattr(_thread, "rules", None)


def is_capturing() -> bool:
    return active_rules() is not None


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Every stand-in acts as the value that it stands for."""
    rules, _thread.rules = active_rules(), None
    try:
        yield
    finally:
        _thread.rules = rules
