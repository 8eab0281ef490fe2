"""An H100 or a T4 for a CUDA build of torch, on a machine that has no GPU.

A process that starts with `environment()` and imports `gpu.simulator.device` has real CUDA tensors
in host memory. Torch's dispatch, autograd, allocator and CUDA graphs, and all of Inductor, then run
as they do on a GPU. Kernels are logged instead of launched. There are two modes:

- Without values, nothing is computed, so a model of any size is quick. Each Triton kernel is
  compiled for the card.
- With values, ATen's ops are computed by their CPU kernels, and Triton's by its interpreter.
"""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import torch

from gpu.simulator.cards import CARDS, DEFAULT_CARD, Card

VALUES, CARD = "AMPPASS_SIMULATED_VALUES", "AMPPASS_SIMULATED_CARD"


def is_possible() -> bool:
    return (torch.version.cuda or "").startswith("13.") and bool(importlib.util.find_spec("triton"))


def is_running() -> bool:
    return VALUES in os.environ


def running_card() -> Card:
    return CARDS[os.environ[CARD]]


def environment(folder: Path, values: bool, card: str = DEFAULT_CARD) -> dict[str, str]:
    """The variables for a simulated process. `folder` gets the runtime and the compiled code."""
    if not is_possible():
        raise SystemExit("The simulation needs a CUDA 13 build of torch, and Triton.")
    folder /= f"simulated-{card}-{torch.__version__}"
    return {
        "LD_PRELOAD": str(_built_runtime(folder, CARDS[card])),
        VALUES: str(int(values)),
        CARD: card,
        "TRITON_INTERPRET": "0",  # kernels are what they are on a card, until they are launched
        "TORCHINDUCTOR_CACHE_DIR": str(folder / ("interpreted" if values else "compiled")),
        "TRITON_DEFAULT_FP_FUSION": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # What cuBLAS needs for itself would hide the peak of a small model.
        "CUBLAS_WORKSPACE_CONFIG": ":0:0",
        "CUBLASLT_WORKSPACE_SIZE": "0",
    }


def _built_runtime(folder: Path, card: Card) -> Path:
    packages = Path(torch.__file__).parents[1]
    headers = (packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include")
    folder.mkdir(parents=True, exist_ok=True)
    runtime, new = folder / "libcuda.so.1", folder / f"libcuda.{os.getpid()}"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", "-o", str(new)]
    command += [f"-I{path}" for path in headers]
    command += [f"-DCARD_{name.upper()}={json.dumps(x)}" for name, x in card._asdict().items()]
    subprocess.run([*command, *map(str, Path(__file__).parent.glob("*.c"))], check=True)
    return new.replace(runtime)  # another process may be running the old one
