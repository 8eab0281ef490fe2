"""Replacing a function for the tracing thread alone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def patched(
    patches: Iterable[tuple[Any, str, Callable[..., Any]]], is_active: Callable[[], bool]
) -> Iterator[None]:
    """Set attributes for a while. Other threads, and later callers, get the original."""
    thread = threading.get_ident()

    def wrap(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def chosen(*args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == thread and is_active()
            return (replacement if ours else original)(*args, **kwargs)

        return chosen

    with contextlib.ExitStack() as undo:
        for holder, name, replacement in patches:
            original = getattr(holder, name)
            if name in vars(holder):
                undo.callback(setattr, holder, name, vars(holder)[name])
            else:
                undo.callback(delattr, holder, name)
            setattr(holder, name, wrap(original, replacement))
        yield
