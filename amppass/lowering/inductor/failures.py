"""Turns a failed compile, which comes with pages of output, into a short text and a log file."""

from __future__ import annotations

import tempfile
import traceback

import torch

from amppass import _torch

NOTHING_RUNS = (
    "This call has changed nothing.\n"
    'Try backend="eager", which runs the same graph without Inductor.'
)
RUNS_BY_OPS = (
    "This graph runs op by op instead, which is slower.\n"
    "It has a size that depends on the data. Weighing by a mask, in place of indexing, avoids that."
)


def describe_failure(name: str, error: Exception, consequence: str) -> str:
    cause = str(error).strip().partition("\n")[0][:300]
    # Not in Inductor's cache, since that may be what cannot be written.
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="amppass-", suffix=".log", delete=False
    ) as log:
        traceback.print_exception(error, file=log)
    return (
        f"Inductor could not compile {name} on torch {torch.__version__}: "
        f"{type(error).__name__}: {cause}\n"
        f"The full log is in {log.name}. {consequence} If Inductor's cache is "
        f"damaged or read-only, delete {_torch.inductor_cache_folder()} or point "
        "TORCHINDUCTOR_CACHE_DIR at another folder."
    )
