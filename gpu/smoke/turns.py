"""The items compile side by side, but a steady call is timed with the GPU to itself."""

import fcntl
import functools
import math
import os
import time
from typing import IO

from gpu.parts import CACHE, DEADLINE

# Enough for the calls that are left. An item waits no longer than until so close to its end.
RESERVE_SECONDS = 60


@functools.cache
def _lock() -> IO[str]:
    """It is released when the process ends, however that comes about."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return (CACHE / "smoke.lock").open("w")


def share() -> None:
    fcntl.flock(_lock(), fcntl.LOCK_SH)


def wait_until_alone() -> bool:
    """False if the others have taken too long."""
    fcntl.flock(_lock(), fcntl.LOCK_UN)
    while True:
        try:
            fcntl.flock(_lock(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.time() > float(os.environ.get(DEADLINE, math.inf)) - RESERVE_SECONDS:
                return False
            time.sleep(0.2)
        else:
            return True
