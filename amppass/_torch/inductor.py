"""Inductor's entry point and its settings. Its modules are slow to import."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from amppass._torch.lowerings import register_lowerings

# Takes a list of inputs, and may empty it.
Boxed = Callable[[list[Any]], Sequence[Any]]


def inductor_config(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """The Inductor settings that `torch.compile` would use. Raises if it would reject them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()


def has_cpp_compiler(config: dict[str, Any]) -> bool:
    from torch._inductor import config as inductor
    from torch._inductor import cpp_builder, exc

    try:
        with inductor.patch(config):
            cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_compile(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    config: dict[str, Any],
    static: Sequence[int],
    on_miss: Callable[[], None],
) -> Boxed:
    """Compile a graph whose example inputs are fake, or load it from Inductor's cache.

    `static` are the inputs that keep their address, which a CUDA graph needs to know. `on_miss` is
    called if the cache does not have the graph.
    """
    from torch._dynamo.convert_frame import compile_lock
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        on_miss()
        register_lowerings()
        kwargs["static_input_idxs"] = list(static)
        with _bf16_on_any_gpu(), _without_describing_operands():
            return compile_fx_inner(*args, **kwargs)

    # The cache's key lacks what our ops mean, the static inputs and the number of threads.
    settings = torch.compiler.config
    tag = repr((settings.cache_key_tag, _hash_of_ops(), list(static), torch.get_num_threads()))
    tagged = settings.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    with compile_lock, tagged, tracing(TracingContext(detect_fake_mode(inputs))):
        compiled: Any = compile_fx(module, list(inputs), compile_inner, config_patches=config)
    return lambda given: compiled(*given)


def _bf16_on_any_gpu() -> contextlib.AbstractContextManager[Any]:
    """Before compute capability 8.0, Inductor declines a graph that takes or returns bf16.

    It expects Dynamo to run that graph uncompiled. Its kernels compute in fp32, and Triton converts
    to and from bf16 on any card. The caller holds the lock that every compile takes.
    """
    from torch._inductor import compile_fx

    return mock.patch.object(compile_fx, "_check_triton_bf16_support", lambda graph: None)


def _without_describing_operands() -> contextlib.AbstractContextManager[Any]:
    """Before 2.13, Inductor writes a log message for each op that it meets and has no lowering for.

    It spells out all paths that lead to the operands, even if nothing is logged. In a deep model,
    that does not end.
    """
    from torch._inductor.exc import OperatorIssue

    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op)))


@functools.cache
def _hash_of_ops() -> str:
    here = Path(__file__).parent
    ops = (here.parent / "ir" / name for name in ("ops.py", "recurrent.py", "flex.py"))
    kernels = here.parent / "ir/user_kernels.py", here.parent / "lowering/cuda/user_kernels.py"
    draws = here.parent / "lowering" / "inductor" / "generators.py"
    files = (here / "lowerings.py", here / "flex.py", draws, *ops, *kernels)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load_module(source: str) -> Any:
    """Import Python source from a file in Inductor's cache. Triton reads kernels from files."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source)
