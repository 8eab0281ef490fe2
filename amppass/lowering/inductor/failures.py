"""Turns a failed compile, which comes with pages of output, into a short error and a log file."""

from __future__ import annotations

import contextlib
import tempfile
import traceback
from collections.abc import Iterator

import torch

from amppass import _torch
from amppass.errors import AmpError


@contextlib.contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        # Not in Inductor's cache, since that may be what cannot be written.
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="amppass-", suffix=".log", delete=False
        ) as log:
            traceback.print_exception(error, file=log)
        raise AmpError(
            f"Inductor could not compile {name} on torch {torch.__version__}: "
            f"{type(error).__name__}: {cause}\n"
            f"The full log is in {log.name}. This call has changed nothing.\n"
            'Try backend="eager", which runs the same graph without Inductor. If its cache is '
            f"damaged or read-only, delete {_torch.inductor_cache_folder()} or point "
            "TORCHINDUCTOR_CACHE_DIR at another folder."
        ) from None
