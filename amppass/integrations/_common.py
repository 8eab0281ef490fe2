"""What the integrations share."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

_ABSENT = object()


def reject_options(options: Mapping[str, Any], accumulation_setting: str) -> None:
    """The library does these jobs, and they must not be done twice."""
    if options.get("accumulation_steps", 1) != 1:
        raise ValueError(f"Set the trainer's {accumulation_setting}, and not accumulation_steps")
    if options.get("process_group") is not None:
        raise ValueError("Leave process_group out: the trainer's own DDP averages the gradients")


@contextlib.contextmanager
def replaced(holder: Any, **attributes: Any) -> Iterator[None]:
    """Give an object other attributes for a while. They may hide methods of its class."""
    own = vars(holder)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            own.pop(name) if value is _ABSENT else own.update({name: value})


class _AboveBars(logging.Handler):
    """Hands a record on to the user's own handlers, while the progress bars are out of the way."""

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(file=sys.stderr):
            logging.root.handle(record)


_ABOVE_BARS = _AboveBars()


@contextlib.contextmanager
def messages_above_progress_bars() -> Iterator[None]:
    logger, show = logging.getLogger("amppass"), warnings.showwarning

    def show_warning(*args: Any, **kwargs: Any) -> None:
        with tqdm.external_write_mode(file=sys.stderr):
            show(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(warnings, showwarning=show_warning))
        if logger.propagate and not logger.handlers:
            undo.enter_context(replaced(logger, handlers=[_ABOVE_BARS], propagate=False))
        yield
