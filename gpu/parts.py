"""The parts of `./run gpu`, the most telling first."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from gpu import simulator, smoke
from gpu.simulator.cards import CARDS

ROOT = Path(__file__).parents[1]
# Compiled code is kept here between parts.
CACHE = ROOT / "build" / "gpu"
# This variable tells a part when it will be stopped, in seconds since the epoch.
DEADLINE = "AMPPASS_GPU_DEADLINE"
DTYPES = ("bfloat16", "float16")
SIMULATED_MODELS = ("gpt2", "llama", "bert", "resnet50")
_GRAPHED = "amppass, reduce-overhead"
WORKLOADS = {
    "gpt2": ["gpt2"],
    "small": ["llama", "bert"],
    "resnet50": ["resnet50"],
    "tiny": ["convnet", "mlp"],
    "bert-base": ["bert-base"],
    # All eight contenders would not fit on a card together.
    "llama-1b": ["llama-1b", "--contenders", "amppass", "compile model"],
    "llama-1b-lora": ["llama-1b-lora", "--contenders", "amppass", "compile model"],
    "qwen-lora-padded": ["qwen-lora-padded", "--contenders", "amppass", _GRAPHED, "compile model"],
    "qwen-padded": ["qwen-padded", "--contenders", "amppass", _GRAPHED, "compile model"],
}
TRAINERS = ("Trainer", "Lightning", "Accelerate")
Environment = Callable[[], dict[str, str]]


@dataclasses.dataclass
class Part:
    arguments: list[str]  # for Python
    environment: Environment = dict
    # Why it does not apply to the card, if it does not.
    left_out: str | None = None
    # The parts of one group run side by side, and share one time limit.
    group: str | None = None
    good_codes: tuple[int, ...] = (0,)


def _without_fp8(capability: tuple[int, int]) -> str | None:
    return None if capability >= (8, 9) else "fp8 matmuls need compute capability 8.9"


def _without_bf16(capability: tuple[int, int]) -> str | None:
    return None if capability >= (8, 0) else "this card only emulates bf16, so no target applies"


def _host_time(capability: tuple[int, int]) -> list[str]:
    return ["-m", "gpu.host_time", "float16" if _without_bf16(capability) else "bfloat16"]


def _smoke(capability: tuple[int, int], environment: Environment, *options: str) -> dict[str, Part]:
    commands = {f"smoke-{name}": ["-m", "gpu.smoke", name, *options] for name in smoke.ITEMS}
    parts = {name: Part(arguments, environment) for name, arguments in commands.items()}
    parts["smoke-chunks-fp8"].left_out = _without_fp8(capability)
    return parts


def _tests(environment: Environment, *options: str) -> dict[str, Part]:
    """pytest ends with 5 if every test of a file is left out."""
    pytest, parts = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--durations=3", *options], {}
    for file in sorted((ROOT / "tests/gpu").glob("test_*.py")):
        name = file.stem.replace("test", "tests", 1).replace("_", "-")
        parts[name] = Part([*pytest, str(file.relative_to(ROOT))], environment, good_codes=(0, 5))
    return parts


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
    """A rehearsal on the CPU has no smoke run, and times the smallest workload in every part."""
    benchmark = ["benchmarks/step_time.py", "--speed", "--device", device, "--cache", str(CACHE)]
    benchmark += ["--steps", "2" if device == "cpu" else "6", "--jobs", str(os.cpu_count())]
    benchmark += ["--kernels", "12"]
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
    brief = ["--workload", "qwen-chat", "--rounds", "1"] * (device == "cpu")
    speeds["speed-padding-free"] = ["benchmarks/padding_free.py", "--cache", str(CACHE), *brief]
    speeds["speed-fp8-llama-1b"] = [*memory, "fp8", *small]
    speeds["memory-budget"] = [*memory, "budget"]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    sharding = ["2"] if device == "cpu" else ["gpu"]
    speeds["speed-fsdp"] = [*launch, *sharding, "benchmarks/sharding.py"]
    timed = {name: Part(arguments) for name, arguments in speeds.items()}
    scripts = {name: Part(arguments) for name, arguments in _corpus(corpus, device).items()}
    checks = _tests(dict) | scripts
    if device == "cpu":
        return checks | timed
    # Without a GPU, the parts are only listed.
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    timed["speed-fp8-llama-1b"].left_out = _without_fp8(capability)
    timed["host-time"] = Part(_host_time(capability))
    return _together("smoke", _smoke(capability, dict)) | _together("checks", checks) | timed


def _together(group: str, parts: dict[str, Part]) -> dict[str, Part]:
    settings = {
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / group),
        # Each of the processes would start a compiler and a thread for every core.
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
        "OMP_NUM_THREADS": "1",
    }
    return {
        name: dataclasses.replace(part, environment=settings.copy, group=group)
        for name, part in parts.items()
    }


def simulated(card: str, quick: bool, corpus: Path | None) -> dict[str, Part]:
    """Here the items of the smoke run take turns, and each has nine minutes."""
    counted, computed = (
        functools.partial(simulator.environment, CACHE, values, card) for values in (False, True)
    )
    capability, shorter = (CARDS[card].major, CARDS[card].minor), ["--quick"] * quick
    no_bf16 = _without_bf16(capability)
    parts = _smoke(capability, computed, *shorter)
    for name in smoke.LLAMAS:
        parts[f"smoke-{name}"].environment = counted
    for model in SIMULATED_MODELS:
        for dtype, left_out in zip(DTYPES, (no_bf16, None), strict=True):
            arguments = ["-m", "gpu.count", model, dtype, *shorter]
            parts[f"count-{dtype}-{model}"] = Part(arguments, counted, left_out)
    parts["count-fp8"] = Part(["-m", "gpu.count_fp8"], counted, _without_fp8(capability))
    if no_bf16:
        parts["compile-emulated"] = Part(["-m", "gpu.compile_emulated"], counted)
    if not quick:
        large = ["-m", "gpu.simulator", "benchmarks/sharding.py", "--simulate"]
        parts["count-fsdp-llama-8b"] = Part(large, counted, no_bf16)
        flex = ["-m", "gpu.count", "llama-flex", "float16" if no_bf16 else "bfloat16"]
        parts["count-flex"] = Part(flex, counted)
        lora = ["-m", "gpu.count", "llama-1b-lora", "bfloat16"]
        parts["count-lora"] = Part(lora, counted, no_bf16)
        parts["count-state"] = Part(["-m", "gpu.count_state"], counted, no_bf16)
        parts["host-time"] = Part(_host_time(capability), counted)
        for name in TRAINERS:
            arguments = ["-m", "gpu.count_trainers", name]
            parts[f"count-{name.lower()}"] = Part(arguments, counted, no_bf16)
    parts |= _tests(computed, "-p", "gpu.simulator.device", *["-m", "not slow"] * quick)
    for name, script in _corpus(corpus, "cuda").items():
        parts[name] = Part(["-m", "gpu.simulator", *script], computed)
    return parts
