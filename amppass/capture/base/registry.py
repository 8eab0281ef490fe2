"""The tables through which a lower layer reaches the code of a higher one."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

Handler = Callable[..., Any]
# Makes a call, given the function, its arguments and its keywords.
Caller = Callable[[Any, Any, dict[str, Any]], Any]
_thread = threading.local()


class Escalation(Protocol):
    """Starts the trace over with more of the step opaque. Each method returns if it cannot."""

    def escalate(self, frames: Iterable[FrameType], has_effect: bool) -> None: ...

    def avoid_retraces(self) -> None: ...

    def use_real_kernel(self, error: BaseException | None = None) -> None: ...


class Interception(Protocol):
    """Turns what the step calls into opaque calls. `opaque.StandIns` describes each method."""

    def stand_in(self, value: Any, source: Any, usual: Callable[[], Any]) -> Any: ...

    def host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def compute(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class Tokens(Protocol):
    def token(self, render: Callable[..., str], value: Any, *args: str) -> str: ...


class Rules:
    """The handlers of one trace. Each part enters its own, in a method named `register`."""

    escalation: Escalation
    opaque: Interception
    # Gives the text that stands for a value which is known only after the graph has run.
    strings: Tokens
    # These run an ATen op, and a torch function with its derivative, on the real kernel.
    run_op: Caller
    run_function: Caller
    # These make a torch call that has a changing number or an opaque object among its arguments.
    call_with_numbers: Caller
    call_with_objects: Caller
    # Given a reason, starts the trace over with the running optimizer outside the graph. It returns
    # if none runs. If the step rules that out, its second argument says whether to refuse.
    leave_optimizer: Callable[[str, bool], None]
    # Makes the mode under which a method of an optimizer of 16-bit weights runs.
    widening: Callable[[], Any]
    # Answers a branch that no weight has a part in. It is given how to get the condition as a node,
    # how the branch is usually answered, and whether chance decides it.
    decide: Callable[[Callable[[], Any], Callable[[], bool], bool], bool]
    # Is given each torch function with its tensors and its result, and may replace the result.
    after_call: Callable[[Any, list[Any], Any], Any] | None = None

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
        # By class. A handler gets each instance that the walk finds, and its `Source`. It may
        # return a stand-in.
        self.objects: dict[type, Handler] = {}
        # The same for objects that the walk does not enter. Each is guarded by its identity.
        self.sealed: dict[type, Handler] = {}
        # The classes of a training library whose numbers count its progress, and so will change.
        self.counters: tuple[type, ...] = ()
        # A training library sums gradients in `.grad` over several calls.
        self.accumulates_in_grad = False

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
