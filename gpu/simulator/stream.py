"""The simulated stream: the log of launches, and the work that a CUDA graph holds."""

import ctypes
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gpu.simulator import VALUES, faults

HAS_VALUES = os.environ[VALUES] == "1"
launches, waits, replays = (
    ctypes.c_long.in_dll(ctypes.CDLL(None), f"simulated_{name}")
    for name in ("launches", "waits", "replays")
)
_capturing = ctypes.c_int.in_dll(ctypes.CDLL(None), "simulated_capturing")


@dataclasses.dataclass
class Launch:
    """One call of an op or a kernel. An op of ATen may take `count` launches."""

    name: str
    count: int
    # The address and the number of bytes of each tensor.
    reads: list[tuple[int, int]]
    writes: list[tuple[int, int]]
    # For a matmul, a convolution or an attention, the dtype of its operands.
    heavy_dtype: torch.dtype | None = None

    @property
    def bytes_moved(self) -> int:
        return sum(size for _, size in (*self.reads, *self.writes))


log: list[Launch] = []
_captured: list[Callable[[], None]] = []


def spans(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """A tensor that is broadcast counts with the memory that it has."""
    return [
        (x.data_ptr(), min(x.numel() * x.element_size(), x.untyped_storage().nbytes()))
        for x in tensors
        if x.is_cuda and x.layout == torch.strided
    ]


def on_host(value: Any) -> Any:
    """A CPU tensor over the same memory. Like a kernel's pointer, it does not keep that alive."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    storage, cpu = value.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=cpu)
    tensor.set_(alias, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(tensor, value.is_conj())
    return tensor


def enqueue(work: Callable[[], None]) -> None:
    if _capturing.value:
        _captured.append(work)
    elif not faults.cause:
        work()


def install() -> None:
    ctypes.c_int.in_dll(ctypes.CDLL(None), "simulated_values").value = HAS_VALUES
    graph = torch.cuda.CUDAGraph
    capture_end, replay = graph.capture_end, graph.replay

    def keep_work(self: Any) -> None:
        capture_end(self)
        self.work = _captured.copy()
        _captured.clear()

    def do_work(self: Any) -> None:
        replay(self)
        for work in self.work:
            enqueue(work)

    graph.capture_end, graph.replay = keep_work, do_work
