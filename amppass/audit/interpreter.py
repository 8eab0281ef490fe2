"""Runs a graph op by op, within the memory that is free.

An fp32 graph holds about twice the activations of the step that trains. So on a GPU, those that
will be needed last wait on the host. If the host has no room either, it raises `MemoryError`.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx

from amppass import _torch, ir, progress

# Is given each node with its value, and returns the value that the graph goes on with.
Visitor = Callable[[fx.Node, Any], Any]
# The rest of the free memory is left for the op that runs, and for other processes.
SHARE_OF_FREE_MEMORY = 0.5


class OpFailed(Exception):
    def __init__(self, node: fx.Node, error: Exception) -> None:
        self.node, self.error = node, error


class WrongGuess(Exception):
    """A branch has gone another way. `answers` are the true ones, up to that one."""

    def __init__(self, node: fx.Node, answers: list[int]) -> None:
        self.node, self.answers = node, answers


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        usable = min(free + torch.cuda.memory_reserved(device), allowed)
        return usable - torch.cuda.memory_allocated(device)
    # Linux ends a process that takes too much, where other systems swap or raise.
    limits = [math.inf]
    with contextlib.suppress(OSError, ValueError):
        found = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
        limits += [1024 * int(each) for each in found]
        group = Path("/sys/fs/cgroup")
        used = re.findall(r"^(?:anon|shmem) (\d+)", (group / "memory.stat").read_text(), re.M)
        limits.append(int((group / "memory.max").read_text()) - sum(map(int, used)))
    return min(limits)


def interpret(program: ir.Program, inputs: Sequence[Any], visit: Visitor) -> None:
    """The graph's outputs are not kept: `visit` takes what it needs of each value."""
    nodes = program.nodes[:-1]
    given = dict(zip(program.inputs, inputs, strict=True))
    values = _Values(nodes, program.device, [*inputs, *program.constants.values()])
    with torch.no_grad(), _torch.DisableAutocast():
        for place, node in enumerate(nodes):
            progress.tick()
            if node.op == "call_function":
                value = _call(node, *values.operands_of(node))
            else:
                value = given[node] if node in given else program.constants[str(node.target)]
            values.store(place, node, visit(node, value))
            del value


def _call(node: Any, args: Any, kwargs: Any) -> Any:
    try:
        return ir.call_checked(node.target, ir.line_of(node), *args, **kwargs)
    except ir.Strayed as strayed:
        raise WrongGuess(node, strayed.answers) from None
    except (RuntimeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise OpFailed(node, error) from error


def is_out_of_memory(error: BaseException) -> bool:
    kinds = MemoryError, torch.OutOfMemoryError
    return isinstance(error, kinds) or "can't allocate memory" in str(error)


def _storages(value: Any) -> list[UntypedStorage]:
    leaves = value if isinstance(value, (list, tuple)) else [value]
    return [x.untyped_storage() for x in leaves if isinstance(x, Tensor) and not x.is_sparse]


class _Values:
    """The values that are still needed. Memory is moved by storage, so that views follow it."""

    def __init__(self, nodes: list[fx.Node], device: torch.device, lent: list[Any]) -> None:
        places = {node: place for place, node in enumerate(nodes)}
        self._uses = {n: sorted(places[user] for user in n.users if user in places) for n in nodes}
        self._values: dict[fx.Node, Any] = {}
        self._lent = set(_storages(lent))
        self._holders: dict[UntypedStorage, set[fx.Node]] = {}
        self._on_host: dict[UntypedStorage, UntypedStorage] = {}
        self._device = device
        self._room = SHARE_OF_FREE_MEMORY * free_bytes(device)
        self._host_room = SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))

    def operands_of(self, node: fx.Node) -> Any:
        for operand in node.all_input_nodes if self._on_host else ():
            for storage in filter(self._on_host.__contains__, _storages(self._values[operand])):
                saved = self._on_host.pop(storage)
                storage.resize_(saved.nbytes()).copy_(saved)
                self._room, self._host_room = (
                    self._room - saved.nbytes(),
                    self._host_room + saved.nbytes(),
                )
        return fx.map_arg((node.args, node.kwargs), self._values.__getitem__)

    def store(self, place: int, node: fx.Node, value: Any) -> None:
        if self._uses[node]:
            self._values[node] = value
            for storage in set(_storages(value)) - self._lent:
                self._room -= 0 if storage in self._holders else storage.nbytes()
                self._holders.setdefault(storage, set()).add(node)
        for operand in node.all_input_nodes:
            if self._uses[operand][-1] == place:
                self._release(operand)
        if self._room < 0:
            self._make_room(place)

    def _release(self, node: fx.Node) -> None:
        for storage in set(_storages(self._values.pop(node))) - self._lent:
            self._holders[storage].remove(node)
            if not self._holders[storage]:
                del self._holders[storage]
                self._room += storage.nbytes()

    def _make_room(self, place: int) -> None:
        def next_use(storage: UntypedStorage) -> int:
            uses = (self._uses[holder] for holder in self._holders[storage])
            return min(each[bisect.bisect(each, place)] for each in uses)

        movable = [each for each in self._holders if each.resizable() and each not in self._on_host]
        for storage in sorted(movable, key=next_use, reverse=True):
            if self._room >= 0:
                return
            self._room, self._host_room = (
                self._room + storage.nbytes(),
                self._host_room - storage.nbytes(),
            )
            if self._device.type == "cpu" or self._host_room < 0:
                raise MemoryError
            self._on_host[storage] = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            storage.resize_(0)
