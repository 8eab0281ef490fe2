"""An exception that leaves the step: the user's own, or one that the trace has caused."""

from __future__ import annotations

import dis
import traceback
from types import TracebackType
from typing import Any, NoReturn

from amppass.capture.base import PROGRAM, Owner, Restart, describe_line, owner, refuse
from amppass.capture.recording import TraceContext, is_size_error
from amppass.capture.replay.reconstruction import CallValues, Template, Templates
from amppass.capture.symbolic import Number
from amppass.errors import CaptureError


def _innermost(error: BaseException) -> TracebackType:
    entry = error.__traceback__
    assert entry
    while entry.tb_next:
        entry = entry.tb_next
    return entry


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made it, so that the guards decide if it comes again."""
    entry = _innermost(error)
    frame = entry.tb_frame
    by_statement = dis.opname[frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    checks_arguments = frame.f_globals.get("__name__", "").startswith("torch.distributions")
    return isinstance(error, SystemExit) or (
        by_statement and (owner(frame) is Owner.USER or checks_arguments)
    )


def rule_out_the_trace(error: BaseException, context: TraceContext, kinds: list[set[str]]) -> None:
    """Return only if plain PyTorch would raise this too.

    `kinds` holds the paths of each kind of stand-in, and each kind is tried without.
    """
    if is_deliberate(error):
        return
    history, needs_value = context.history, _needs_a_value(error)
    frames = [each for each, _ in traceback.walk_tb(error.__traceback__)][:0:-1]
    if is_size_error(error):
        context.rules.escalation.use_real_kernel(error)
    if needs_value or is_size_error(error):
        context.rules.escalation.escalate(frames, False)
    tried = history.tried
    history.concrete -= tried[-1] if tried else set()  # those were not the cause, or not alone
    while len(tried) <= len(kinds):
        tried.append(set(kinds[len(tried)]) if len(tried) < len(kinds) else set().union(*tried))
        if tried[-1] and tried[-1] not in tried[:-1]:
            history.restart_without(*tried[-1])
    context.rules.escalation.use_real_kernel(
        error
    )  # it either works, or raises what plain PyTorch raises
    if is_size_error(error):
        problem = "Torch needs the value of a size that depends on the data."
        refuse(problem, "Keep the size fixed: weigh by the mask, or use torch.where.", _line(error))
    if needs_value:
        refuse(
            "The step hands a value that differs from call to call to code that amppass cannot see "
            "into.",
            "Wrap that call in amppass.host, or move it into a function that needs no gradient.",
            _line(error),
        )


def ends_the_trace(error: BaseException | None) -> bool:
    """Whether it comes from capture itself, so that plain PyTorch would not have raised it."""
    if error is None or isinstance(error, (Restart, CaptureError)):
        return error is not None
    return is_size_error(error) or _needs_a_value(error)


def _needs_a_value(error: BaseException) -> bool:
    """Code in C has no hook. It fails, and names the class of the stand-in that it was given."""
    if isinstance(error, (TypeError, RuntimeError)) and "amppass.Opaque" in str(error):
        return True
    if not isinstance(error, TypeError):
        return False
    frame = _innermost(error).tb_frame
    is_library = owner(frame) not in (Owner.USER, Owner.AMPPASS)
    is_handed_one = is_library and Number in map(type, frame.f_locals.values())
    return is_handed_one or Number.__name__ in str(error)


def _line(error: BaseException) -> str:
    entries = [
        (f, line) for f, line in traceback.walk_tb(error.__traceback__) if owner(f) in PROGRAM
    ]
    own = [(frame, line) for frame, line in entries if owner(frame) is Owner.USER]
    shown = dict.fromkeys(own[-1:] + entries[-1:])
    return "".join(describe_line(f.f_code.co_filename, line, f.f_code.co_name) for f, line in shown)


def raising(templates: Templates, error: BaseException) -> Template:
    """Raises the exception anew, with this call's values in it and the user's traceback."""
    parts = templates.plan((error.args, dict(vars(error)))) if is_deliberate(error) else None
    message = templates.plan(error.args) if all(type(arg) is str for arg in error.args) else None
    where = error.__traceback__

    def build(call: CallValues) -> NoReturn:
        if parts is None:
            error.args = message(call) if message else error.args
            raise error
        args, attributes = parts(call)
        again = type(error).__new__(type(error), *args)  # its __init__ may want other arguments
        builtin: Any = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
        builtin.__init__(again, *args)
        again.__cause__ = error.__cause__
        vars(again).update(attributes)
        raise again.with_traceback(where)

    return build
