"""Runs parts, each in a process of its own, and reports on them while they run."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from gpu.parts import DEADLINE, ROOT, Part

Result = dict[str, Any]
# The outcome of a part that is still running, which is true once nothing newer gets written.
STOPPED = "stopped"
REPORT_SECONDS = 2


class _Process:
    def __init__(self, part: Part, deadline: float) -> None:
        self._part, self._start = part, time.time()
        env = os.environ | {"HF_HUB_OFFLINE": "1", DEADLINE: str(deadline)} | part.environment()
        env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            cwd=ROOT,
            env=env,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def result(self, if_running: str) -> Result:
        outcome = if_running
        if self.has_ended:
            outcome = "passed" if self._child.returncode in self._part.good_codes else "failed"
        log = self._log.fileno()  # its position is the child's too, and must not move
        output = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace").splitlines()
        return {"outcome": outcome, "seconds": round(time.time() - self._start), "output": output}

    def close(self) -> None:
        """Its workers would hold on to the GPU."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._log.close()


def run(parts: dict[str, Part], deadline: float, lanes: int) -> Iterator[tuple[str, Result]]:
    """Starts the parts in their order, at most `lanes` at a time. Each result replaces the last."""
    waiting, running, reported = dict(parts), dict[str, _Process](), time.time()
    for name, part in parts.items():
        if part.left_out:
            del waiting[name]
            yield name, {"outcome": "left out", "seconds": 0, "output": [part.left_out]}
    try:
        while running or (waiting and time.time() < deadline):
            for name in list(waiting)[: (lanes - len(running)) * (time.time() < deadline)]:
                running[name] = _Process(waiting.pop(name), deadline)
            time.sleep(0.05)
            is_due = time.time() >= reported + REPORT_SECONDS
            reported = time.time() if is_due else reported
            for name, process in list(running.items()):
                if process.has_ended or time.time() >= deadline:
                    result = process.result(if_running="ran out of time")
                    running.pop(name).close()
                    yield name, result
                elif is_due and (result := process.result(STOPPED))["outcome"] == STOPPED:
                    yield name, result
    finally:
        for process in running.values():
            process.close()
    for name in waiting:
        yield name, {"outcome": "had no time to start", "seconds": 0, "output": []}
