"""Speed, memory and start-up of amppass beside the best stock recipe of each workload."""

import argparse
import dataclasses
import math
import shutil
import statistics
import tempfile
from pathlib import Path

import kernel_times
import recipes
import torch
import workloads
from measure import (
    Field,
    Footprint,
    Job,
    Timing,
    in_new_process,
    interleaved,
    rewriting,
    start_up,
    warmed_up,
)

from amppass._torch import cpu_is_native

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# A warm start is short, so one burst of noise would decide it.
WARM_STARTS = 3


@dataclasses.dataclass
class Result:
    """amppass over the best peer, or over `torch.compile` on the whole step for start-up."""

    speed: float
    tensors: float
    process: float
    cold: float
    warm: float
    # By contender, its speed over the best peer's in each round.
    rounds: dict[str, list[float]]


def median(timing: Timing) -> float:
    return statistics.median(timing.milliseconds)


def speed_ratios(timing: Timing, other: Timing) -> list[float]:
    """Round by round, since the machine's speed drifts."""
    pairs = zip(timing.milliseconds, other.milliseconds, strict=True)
    return [theirs / ours for ours, theirs in pairs]


def speed_ratio(timing: Timing, other: Timing) -> float:
    return statistics.median(speed_ratios(timing, other))


def show(timings: dict[str, Timing], dtype: torch.dtype) -> None:
    print(f"  {'':32}{'ms/step':>9}{'quartiles':>20}{'last loss':>11}")
    for name, timing in timings.items():
        low, middle, high = statistics.quantiles(timing.milliseconds)
        notes = [f"peak {timing.peak / 1e6:.0f} MB"] if timing.peak else []
        if timing.kernels:
            busy = kernel_times.total(timing.kernels)
            notes.append(f"{busy.launches:.0f} kernels in {busy.milliseconds:.3g} ms")
        if timing.heavy_share:
            notes.append(f"{timing.heavy_share:.0%} in matmuls, convolutions and attention")
        if timing.narrow_share:
            notes.append(f"{timing.narrow_share:.1%} of their FLOPs in 16 bits")
        spread = f"{low:.4g} - {high:.4g}"
        print(f"  {name:32}{middle:9.4g}{spread:>20}{timing.loss:11.4f}  {', '.join(notes)}")
    losses = [timing.loss for timing in timings.values()]
    tolerance = 0.01 if dtype == torch.float32 else 0.05
    if not all(math.isclose(x, losses[0], rel_tol=tolerance, abs_tol=tolerance) for x in losses):
        raise SystemExit("the contenders have not reached the same loss")


def contenders(job: Job) -> list[str]:
    device = torch.device(job.device)
    return recipes.ours(device) + recipes.peers(device, job.dtype)


def show_kernels(timings: dict[str, Timing], most: int) -> None:
    for name, timing in timings.items():
        if most and timing.kernels:
            print(f"  The slowest kernels of {name}:\n{kernel_times.table(timing.kernels, most)}")


def timed(job: Job, field: Field, rounds: int) -> tuple[float, str, str, dict[str, Timing]]:
    """Our speed over the best peer's, the fastest of ours and of the peers, and all timings."""
    timings = interleaved(job, field, rounds)
    ours = [name for name in timings if name.startswith("amppass")]
    peers = [name for name in timings if name not in ours]
    show(timings, job.dtype)
    own = min(ours, key=lambda name: median(timings[name]))
    best = min(peers, key=lambda name: speed_ratio(timings[own], timings[name]))
    return speed_ratio(timings[own], timings[best]), own, best, timings


def announce(job: Job) -> None:
    print(f"\n{job.workload} in {job.dtype} on {job.device}", flush=True)


def speeds_alone(jobs: list[Job], args: argparse.Namespace, cache: Path) -> dict[str, float]:
    """Compiling takes most of the time, so with cores to spare all workloads do it together."""
    speeds = {}
    for together in [jobs] if args.jobs > 1 else [[job] for job in jobs]:
        names = {job: args.contenders or contenders(job) for job in together}
        with warmed_up(names, cache, args.jobs) as field:
            for job in together:
                announce(job)
                speeds[job.workload], own, best, timings = timed(job, field, args.steps)
                print(f"  {own} runs at {speeds[job.workload]:.2f}x the speed of {best}")
                show_kernels({name: timings[name] for name in (own, best)}, args.kernels)
    return speeds


def typical(starts: list[Footprint]) -> Footprint:
    return Footprint(*map(statistics.median, zip(*map(dataclasses.astuple, starts), strict=True)))


def race(job: Job, rounds: int, caches: Path, shared: Path) -> Result:
    rival = recipes.WHOLE_STEP
    folders = {name: caches / job.workload / name.replace(" ", "_") for name in (rival, "amppass")}
    starts: dict[str, list[Footprint]] = {name: [] for name in folders}
    for _ in range(1 + WARM_STARTS):  # side by side, since the machine's speed drifts
        for name, cache in folders.items():
            starts[name].append(in_new_process(cache, start_up, job, name))
    cold = {name: each[0] for name, each in starts.items()}
    warm = {name: typical(each[1:]) for name, each in starts.items()}
    for cache in folders.values():
        shutil.copytree(cache, shared, dirs_exist_ok=True)
    with warmed_up({job: contenders(job)}, shared) as field:
        speed, own, best, timings = timed(job, field, rounds)
    for name in {best, own} - set(warm):
        warm[name] = in_new_process(shared, start_up, job, name)
    for name in (own, best):
        peak = warm[name]
        print(f"  {name} peaks at {peak.tensors:.0f} MB of tensors, {peak.process:.0f} MB in all")
    for name in ("amppass", rival):
        first, *later = (f"{start.seconds:.1f} s" for start in starts[name])
        print(f"  {name} starts cold in {first}, at {cold[name].process:.0f} MB in all")
        print(f"  {name} starts warm in {', '.join(later)}")
    return Result(
        speed=speed,
        tensors=warm[own].tensors / warm[best].tensors,
        process=warm[own].process / warm[best].process,
        cold=cold["amppass"].seconds / cold[rival].seconds,
        warm=warm["amppass"].seconds / warm[rival].seconds,
        rounds={name: speed_ratios(timing, timings[best]) for name, timing in timings.items()},
    )


def summarize(results: dict[str, Result]) -> None:
    print(f"\n{'amppass / peer':16}{'speed':>8}{'tensors':>8}{'process':>8}{'cold':>8}{'warm':>8}")
    for name, result in results.items():
        print(f"{name:16}" + "".join(f"{x:8.2f}" for x in dataclasses.astuple(result)[:5]))


def show_means(speeds: dict[str, float]) -> None:
    for kind, is_padded in (("padded", True), ("dense", False)):
        names = [name for name in speeds if workloads.is_padded(name) == is_padded]
        if len(names) > 1:
            mean = statistics.geometric_mean(speeds[name] for name in names)
            print(f"speed on {kind} batches, geometric mean of {', '.join(names)}: {mean:.2f}")


def costs(job: Job, pairs: dict[str, tuple[str, str]], rounds: int, cache: Path) -> None:
    """Each pair is amppass with something, and without it."""
    names = list(dict.fromkeys(name for pair in pairs.values() for name in pair))
    with warmed_up({job: names}, cache) as field:
        timings = interleaved(job, field, rounds)
    show(timings, torch.bfloat16)
    for label, (dearer, cheaper) in pairs.items():
        print(f"  {label}: {speed_ratio(timings[cheaper], timings[dearer]) - 1:+.1%}")


def scaling(job: Job, cache: Path) -> None:
    deep = dataclasses.replace(job, layers=10 * job.layers)
    for unit, trace_memory in (("s", False), ("MB", True)):
        few, many = (in_new_process(cache, rewriting, each, trace_memory) for each in (job, deep))
        print(
            f"capture and passes: {few:.1f} {unit} for {job.layers} layers, "
            f"{many:.1f} {unit} for {deep.layers}, {many / few:.1f} times as much"
        )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16, or float32 where that is emulated")
    add("--workloads", nargs="+", choices=workloads.WORKLOADS, help="default: all for the device")
    add("--steps", type=int, default=20, help="timed rounds, in each of which every recipe runs")
    add("--layers", type=int, default=6, help="of the workloads gpt and narrow-qwen")
    add("--chart", type=Path, help="draw the speeds into this file")
    add("--check", action="store_true", help="instead, the cost of the check and the gate")
    add("--audit", action="store_true", help="instead, the cost of an audit")
    add("--emulation", action="store_true", help="instead, the cost of bfloat16 over float32")
    add("--pieces", action="store_true", help="instead, the cost of compiling a layer once")
    add("--watch", action="store_true", help="instead, the cost of float16's overflow watch")
    add("--scaling", action="store_true", help="instead, capture with ten times the layers")
    add("--speed", action="store_true", help="instead, the speeds alone")
    add("--jobs", type=int, default=1, help="with --speed, warm so many contenders up at once")
    add("--contenders", nargs="+", help="with --speed, only these of recipes.py")
    add("--kernels", type=int, default=0, help="with --speed on a GPU, list so many of the slowest")
    add("--cache", type=Path, help="keep compiled code here, for all but the start-up times")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more")
    return args


def main() -> None:
    args = parse()
    on_cpu = torch.device(args.device).type == "cpu"
    is_native = not on_cpu or cpu_is_native(torch.bfloat16)
    dtype = DTYPES[args.dtype or ("bfloat16" if is_native else "float32")]
    usual = [
        name
        for name in workloads.WORKLOADS
        if name != workloads.NARROW_QWEN and not (on_cpu and name in workloads.TOO_LARGE_FOR_A_CPU)
    ]
    jobs = [Job(name, args.device, dtype, args.layers) for name in args.workloads or usual]
    pairs = {label: pair for flag, (label, pair) in recipes.COSTS.items() if vars(args)[flag]}
    results, speeds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        caches = Path(folder)
        shared = args.cache or caches / "all"
        if args.scaling:
            return scaling(jobs[0], shared)
        if args.speed and not pairs:
            return show_means(speeds_alone(jobs, args, shared))
        for job in jobs:
            announce(job)
            if pairs:
                costs(job, pairs, args.steps, shared)
            else:
                results[job.workload] = race(job, args.steps, caches, shared)
                speeds[job.workload] = results[job.workload].speed
    if results:
        summarize(results)
    show_means(speeds)
    if results and args.chart:
        from chart import draw

        machine = (
            f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
        )
        title = f"Training steps in {str(dtype).removeprefix('torch.')} on {machine}"
        draw({name: result.rounds for name, result in results.items()}, title, args.chart)


if __name__ == "__main__":
    main()
