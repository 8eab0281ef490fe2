"""An H100 for a CUDA build of torch, on a machine that has no GPU.

A process that starts with `environment()` and imports `gpu.simulator.device` has real CUDA tensors
in host memory. Torch's dispatch, autograd, allocator and CUDA graphs, and all of Inductor, then run
as they do on a GPU. Kernels are logged instead of launched. There are two modes:

- Without values, nothing is computed, so a model of any size is quick. Each Triton kernel is
  compiled for sm_90.
- With values, ATen's ops are computed by their CPU kernels, and Triton's by its interpreter.
"""

import importlib.util
import os
import subprocess
from pathlib import Path

import torch

VALUES = "AMPPASS_SIMULATED_VALUES"


def is_possible() -> bool:
    return (torch.version.cuda or "").startswith("13.") and bool(importlib.util.find_spec("triton"))


def is_running() -> bool:
    return VALUES in os.environ


def environment(folder: Path, values: bool) -> dict[str, str]:
    """The variables for a simulated process. `folder` gets the runtime and the compiled code."""
    if not is_possible():
        raise SystemExit("The simulation needs a CUDA 13 build of torch, and Triton.")
    packages = Path(torch.__file__).parents[1]
    headers = (packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include")
    folder /= f"simulated-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    runtime = folder / "libcuda.so.1"
    build = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", "-o", str(runtime)]
    source = Path(__file__).with_name("runtime.c")
    subprocess.run([*build, *(f"-I{path}" for path in headers), str(source)], check=True)
    return {
        "LD_PRELOAD": str(runtime),
        VALUES: str(int(values)),
        "TRITON_INTERPRET": str(int(values)),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / ("interpreted" if values else "compiled")),
        "TRITON_DEFAULT_FP_FUSION": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
