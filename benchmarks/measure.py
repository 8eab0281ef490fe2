"""The measurements. Each runs in a process of its own, with the Inductor cache that it is given."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import os
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import kernel_times
import recipes
import torch
import workloads

import amppass

T = TypeVar("T")
# The call that creates the optimizer's state, the one that compiles, and one that is steady.
STARTUP_CALLS = 3
# Steps per timing on a GPU, so that the host can run ahead of it as it does in training. Each batch
# comes as often as any other, since their lengths may differ.
GPU_BURST = 2 * workloads.BATCHES
# A new length may compile or choose kernels again, and the first calls are not steady in any case.
EACH_BATCH_TWICE = 2 * workloads.BATCHES
HEAVY_OPS = ("mm", "convolution", "attention")


@dataclasses.dataclass(frozen=True)
class Job:
    workload: str
    device: str
    dtype: torch.dtype
    layers: int


@dataclasses.dataclass
class Timing:
    milliseconds: list[float] = dataclasses.field(default_factory=list)
    loss: float = float("nan")
    # The shares of its time in matmuls, convolutions and attention, and of their FLOPs in 16 bits.
    heavy_share: float | None = None
    narrow_share: float | None = None
    # On a GPU: what a steady call launches, and its peak in bytes.
    kernels: list[kernel_times.Kernel] = dataclasses.field(default_factory=list)
    peak: int | None = None


def _new_process(cache: Path) -> ProcessPoolExecutor:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(cache: Path, function: Callable[..., T], *args: Any) -> T:
    with _new_process(cache) as process:
        return process.submit(function, *args).result()


class Contender:
    def __init__(self, job: Job, name: str) -> None:
        self.workload = workloads.build(job.workload, torch.device(job.device), job.layers)
        self.step, self._calls = recipes.make_step(self.workload, name, job.dtype), 0
        self.is_padded = workloads.is_padded(job.workload)
        self.has_cuda_graphs = "reduce-overhead" in name

    def run(self, count: int) -> tuple[float, float]:
        """The seconds that so many steps take, and the last loss."""
        batches, start = self.workload.batches, time.perf_counter()
        for _ in range(count):
            loss = self.step(*batches[self._calls % len(batches)])
            self._calls += 1
        value = loss.item()  # waits for the device
        return time.perf_counter() - start, value


@dataclasses.dataclass
class Footprint:
    seconds: float  # up to the end of the first steady call
    # In MB: the peak of all tensors, and that of the whole process from its start, on the host.
    tensors: float
    process: float


def start_up(job: Job, name: str) -> Footprint:
    contender = Contender(job, name)
    seconds, _ = contender.run(STARTUP_CALLS)
    contender.run(EACH_BATCH_TWICE if contender.is_padded else 3)
    unit = 1 if sys.platform == "darwin" else 1024
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Footprint(seconds, _peak(contender, job.device) / 1e6, process / 1e6)


def _peak(contender: Contender, device: str) -> int:
    calls = workloads.BATCHES if contender.is_padded else 1  # the largest batch decides
    if device == "cpu":
        return _cpu_peak(contender, calls)
    torch.cuda.reset_peak_memory_stats()  # an audit takes what is free
    contender.run(calls)
    if contender.has_cuda_graphs:  # their memory does not count as allocated
        return torch.cuda.max_memory_reserved()
    return torch.cuda.max_memory_allocated()


def _cpu_peak(contender: Contender, calls: int) -> int:
    """The bytes that tensors hold between steady calls, and the most that one of these adds."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    storages = [x.untyped_storage() for x in tensors if x.is_cpu]
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    del tensors, storages
    return held + added_bytes(lambda: contender.run(calls), "cpu")


def added_bytes(call: Callable[[], object], device: str) -> int:
    """The most that a call adds to the tensors that exist."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


# By workload and by contender, the process that holds it.
Field = dict[Job, dict[str, ProcessPoolExecutor]]


@contextlib.contextmanager
def warmed_up(names: dict[Job, list[str]], cache: Path, at_once: int = 1) -> Iterator[Field]:
    """Each contender has a process, so none meets another's allocator or CUDA graphs."""
    with contextlib.ExitStack() as stack:
        field = {
            job: {name: stack.enter_context(_new_process(cache)) for name in each}
            for job, each in names.items()
        }

        def warm_up(job: Job, name: str) -> None:
            is_brief = job.device == "cpu" and not workloads.is_padded(job.workload)
            calls = STARTUP_CALLS if is_brief else EACH_BATCH_TWICE
            error = field[job][name].submit(_burst, job, name, calls).exception()
            if error and name.startswith("amppass"):
                raise error
            if error:
                print(f"{name} cannot train {job.workload}: {error!r}")
                field[job].pop(name).shutdown()

        with ThreadPoolExecutor(at_once) as pool:
            for done in [pool.submit(warm_up, job, n) for job in names for n in names[job]]:
                done.result()
        yield field


def interleaved(job: Job, field: Field, rounds: int) -> dict[str, Timing]:
    """Noise hits all contenders alike, and each follows every other in turn."""
    processes = field[job]
    timings = {name: Timing() for name in processes}
    for index in range(rounds):
        for name in list(processes)[:: -1 if index % 2 else 1]:
            milliseconds, timings[name].loss = processes[name].submit(_burst, job, name).result()
            timings[name].milliseconds.append(milliseconds)
    return {n: processes[n].submit(_described, job, n, timings[n]).result() for n in timings}


def peaks(job: Job, field: Field) -> dict[str, tuple[int, int | None]]:
    """By contender, the bytes that were measured, and those that amppass has predicted."""
    return {name: each.submit(_peaks, job, name).result() for name, each in field[job].items()}


_contender = functools.cache(Contender)


def _peaks(job: Job, name: str) -> tuple[int, int | None]:
    contender = _contender(job, name)
    explain = getattr(contender.step, "explain", None)
    measured = _peak(contender, job.device)
    torch.cuda.empty_cache()
    return measured, explain and explain().peak_bytes


def _burst(job: Job, name: str, count: int | None = None) -> tuple[float, float]:
    """The milliseconds of a step, and the last loss."""
    contender = _contender(job, name)
    count = count or max(contender.workload.burst, 1 if job.device == "cpu" else GPU_BURST)
    contender.run(1)  # takes its memory back, while the last contender's threads fall idle
    seconds, loss = contender.run(count)
    torch.cuda.empty_cache()  # all contenders at their peak would not fit a GPU
    return 1000 * seconds / count, loss


def _described(job: Job, name: str, timing: Timing) -> Timing:
    contender = _contender(job, name)
    if name.startswith("amppass"):
        timing.narrow_share = contender.step.explain().share_in_16_bits  # type: ignore[attr-defined]
    if job.device != "cpu":
        timing.peak = _peak(contender, job.device)
        timing.kernels = kernel_times.of_step(lambda: contender.run(1))
    if name == "amppass":
        timing.heavy_share = _heavy_share(contender, job.device)
    torch.cuda.empty_cache()
    return timing


def _heavy_share(contender: Contender, device: str) -> float:
    with torch.profiler.profile() as profile:
        seconds, _ = contender.run(kernel_times.CALLS)

    def is_heavy(event: Any) -> bool:
        return event.name.startswith("aten::") and any(op in event.name for op in HEAVY_OPS)

    def is_outermost(event: Any) -> bool:
        return not event.cpu_parent or (
            not is_heavy(event.cpu_parent) and is_outermost(event.cpu_parent)
        )

    heavy = [event for event in profile.events() if is_heavy(event) and is_outermost(event)]
    spent = sum(e.cpu_time_total if device == "cpu" else e.device_time_total for e in heavy)
    if device != "cpu":  # the profiler slows the launches down, so the clock would mislead
        seconds = sum(event.device_time_total for event in kernel_times.kernels_in(profile)) / 1e6
    return spent / 1e6 / seconds


def rewriting(job: Job, trace_memory: bool) -> float:
    """The seconds that capture and the passes take, or their peak of Python memory in MB."""

    def prepared(layers: int) -> Callable[[], object]:
        workload = workloads.build("gpt", torch.device(job.device), layers)
        step = recipes.plain_step(workload)
        step(*workload.batches[0])  # creates the optimizer's state
        return lambda: amppass.rewrite(step, *workload.batches[0], dtype=job.dtype)

    prepared(1)()  # pays for the imports
    rewrite = prepared(job.layers)
    if trace_memory:
        tracemalloc.start()
    start = time.perf_counter()
    rewrite()
    return tracemalloc.get_traced_memory()[1] / 1e6 if trace_memory else time.perf_counter() - start
