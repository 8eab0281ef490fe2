"""Gives the temporaries of a CPU graph the same memory in every call.

A large block that is freed goes back to the operating system, and faulting it in again costs more
than the kernel that fills it. A GPU's caching allocator has no such cost.

One call runs on ordinary tensors and shows how long each lives. From then on, those that die within
the call are parts of one block, and two parts overlap only if their lives do not.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch

# The size of a cache line, and torch's own alignment.
ALIGNMENT = 64
# In bytes. The gaps that such blocks leave in the heap would make the observed call the largest.
LARGE_BLOCK = 2**20


@dataclasses.dataclass
class Life:
    """One allocation. Time is counted in allocations."""

    request: tuple[Sequence[int], Sequence[int], torch.dtype]
    size: int
    born: int
    dies: float = math.inf
    offset: int = 0


def assign_offsets(lives: list[Life]) -> int:
    """Place the largest first, each in the lowest gap that fits. Returns the bytes needed."""
    placed: list[Life] = []
    for life in sorted(lives, key=lambda life: -life.size):
        rivals = [p for p in placed if p.born < life.dies and life.born < p.dies]
        life.offset = 0
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if life.offset + life.size <= rival.offset:
                break
            life.offset = max(life.offset, rival.offset + rival.size)
        placed.append(life)
    return max((life.offset + life.size for life in lives), default=0)


class _Turn(threading.local):
    allocate: Callable[..., Tensor] = _torch.allocate_on_cpu


class Arena:
    """The block of one step. Its graphs never run at once, so they share it."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.turn, self.lock = _Turn(), threading.Lock()

    def allocate(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        """What generated code calls instead of torch's allocator."""
        return self.turn.allocate(shape, strides, dtype)

    def block_for(self, plan: Plan, size: int) -> mmap.mmap:
        if self._block is None or len(self._block) < size:
            for other in self._plans:
                other.parts = None
            _torch.release_free_memory()  # what the temporaries have lived in so far
            self._block = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
                self._block.madvise(mmap.MADV_HUGEPAGE)
        self._plans.add(plan)
        return self._block


class Plan:
    """Wraps a function that makes the same allocations in every call."""

    def __init__(self, arena: Arena, run: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._arena, self._run = arena, run
        self._lives: list[Life] | None = None
        self._size = 0
        # For each allocation its tensor, or None if it outlives the call.
        self.parts: list[Tensor | None] | None = None

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        arena = self._arena
        if not arena.lock.acquire(blocking=False):  # another thread is in this step
            return self._run(inputs)
        try:
            if self._lives is None:
                return self._observe(inputs)
            if self.parts is None:
                self.parts = self._cut(self._lives)
            arena.turn.allocate = _handing_out(iter(self.parts))
            return self._run(inputs)
        finally:
            arena.turn.allocate = _torch.allocate_on_cpu
            arena.lock.release()

    def _observe(self, inputs: list[Any]) -> Sequence[Any]:
        lives: list[Life] = []
        watches = []

        def allocate(*request: Any) -> Tensor:
            tensor = _torch.allocate_on_cpu(*request)
            storage = tensor.untyped_storage()
            life = Life(request, -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT, len(lives))
            if life.size >= LARGE_BLOCK:
                _torch.release_free_memory()
            lives.append(life)
            watches.append(weakref.ref(storage, lambda _: setattr(life, "dies", len(lives))))
            return tensor

        _torch.release_free_memory()  # what tracing and compiling have left behind
        self._arena.turn.allocate = allocate
        outputs = self._run(inputs)
        watches.clear()
        self._size = assign_offsets([life for life in lives if life.dies < math.inf])
        self._lives = lives
        return outputs

    def _cut(self, lives: list[Life]) -> list[Tensor | None]:
        block = self._arena.block_for(self, self._size)

        def part(life: Life) -> Tensor | None:
            shape, strides, dtype = life.request
            if life.dies == math.inf or not life.size:
                return None
            count = life.size // dtype.itemsize
            flat = torch.frombuffer(block, dtype=dtype, count=count, offset=life.offset)
            return _torch.reinterpret(flat, shape, strides, 0)

        with torch.inference_mode(False):
            return list(map(part, lives))


def _handing_out(parts: Iterator[Tensor | None]) -> Callable[..., Tensor]:
    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        part = next(parts)
        return _torch.allocate_on_cpu(shape, strides, dtype) if part is None else part

    return allocate
