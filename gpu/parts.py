"""The parts of `./run gpu`, the most telling first."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from gpu import simulator

ROOT = Path(__file__).parents[1]
# Compiled code is kept here between parts.
CACHE = ROOT / "build" / "gpu"
DTYPES = ("bfloat16", "float16")
SIMULATED_MODELS = ("gpt2", "llama", "bert", "resnet50")
WORKLOADS = {
    "gpt2": ["gpt2"],
    "small": ["llama", "bert"],
    "resnet50": ["resnet50"],
    "tiny": ["convnet", "mlp"],
}
TRAINERS = ("Trainer", "Lightning", "Accelerate")
TESTS = {
    "steps": "test_cuda.py",
    "kernels": "test_multi_tensor.py",
    "ops": "test_cuda_ops.py",
    "flex": "test_flex_attention.py",
    "trainers": "test_trainers.py",
    "nccl": "test_nccl.py",
}


@dataclasses.dataclass
class Part:
    arguments: list[str]  # for Python
    environment: Callable[[], dict[str, str]] = dict


def _tests(*options: str) -> dict[str, list[str]]:
    pytest = ["-m", "pytest", "-q", "--tb=short", *options]
    return {f"tests-{name}": [*pytest, f"tests/gpu/{file}"] for name, file in TESTS.items()}


def _corpus(folder: Path | None, device: str) -> dict[str, list[str]]:
    if folder is None:
        return {}
    idioms, hazards, rounding = (
        [str(folder / f"run_{n}.py"), "--device", device] for n in ("idioms", "hazards", "rounding")
    )
    return {
        **{f"idioms-{dtype}": [*idioms, "--dtype", dtype] for dtype in (*DTYPES, "float32")},
        "idioms-inductor": [
            *idioms,
            "--dtype",
            "bfloat16",
            "--tier",
            "core",
            "--backend",
            "inductor",
        ],
        **{f"hazards-{name}": [*hazards, "--backend", name] for name in ("eager", "inductor")},
        **{f"rounding-{name}": [*rounding, "--backend", name] for name in ("eager", "inductor")},
    }


def on_device(device: str, corpus: Path | None) -> dict[str, Part]:
    """A rehearsal on the CPU times the smallest workload in the place of each."""
    benchmark = ["benchmarks/step_time.py", "--speed", "--device", device, "--cache", str(CACHE)]
    benchmark += ["--steps", "2" if device == "cpu" else "6", "--jobs", str(os.cpu_count())]
    speeds = {
        f"speed-{dtype}-{name}": [
            *(*benchmark, "--dtype", dtype, "--workloads"),
            *(["mlp"] if device == "cpu" else workloads),
        ]
        for name, workloads in WORKLOADS.items()
        for dtype in DTYPES
    }
    memory = ["benchmarks/memory.py", "--device", device, "--cache", str(CACHE), "--jobs", "4"]
    small = ["--workload", "llama", "--steps", "2"] * (device == "cpu")
    for name in TRAINERS:
        rounds = ["--rounds", "1"] if device == "cpu" else ["--workload", "gpt2"]
        speeds[f"speed-{name.lower()}"] = ["benchmarks/trainers.py", "--libraries", name, *rounds]
    speeds["speed-fp8-llama-1b"] = [*memory, "fp8", *small]
    speeds["memory-budget"] = [*memory, "budget"]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    sharding = ["2"] if device == "cpu" else ["gpu"]
    speeds["speed-fsdp"] = [*launch, *sharding, "benchmarks/sharding.py"]
    commands = _tests() | speeds | _corpus(corpus, device)
    return {name: Part(arguments) for name, arguments in commands.items()}


def simulated(quick: bool, corpus: Path | None) -> dict[str, Part]:
    counted, computed = (functools.partial(simulator.environment, CACHE, v) for v in (False, True))
    shorter = ["--quick"] * quick
    counts = {
        f"count-{dtype}-{model}": Part(["-m", "gpu.count", model, dtype, *shorter], counted)
        for model in SIMULATED_MODELS
        for dtype in DTYPES
    }
    counts["count-fp8"] = Part(["-m", "gpu.count_fp8"], counted)
    large = ["-m", "gpu.simulator", "benchmarks/sharding.py", "--simulate"]
    if not quick:
        counts["count-fsdp-llama-8b"] = Part(large, counted)
        counts["count-flex"] = Part(["-m", "gpu.count", "llama-flex", "bfloat16"], counted)
        for name in TRAINERS:
            counts[f"count-{name.lower()}"] = Part(["-m", "gpu.count_trainers", name], counted)
    scripts = {n: ["-m", "gpu.simulator", *each] for n, each in _corpus(corpus, "cuda").items()}
    commands = _tests("-p", "gpu.simulator.device", *["-m", "not slow"] * quick) | scripts
    return counts | {name: Part(arguments, computed) for name, arguments in commands.items()}
