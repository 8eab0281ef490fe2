"""Inductor without the layers that torch.compile puts around it. Its modules are slow to import."""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from amppass._torch.lowerings import register_lowerings

# Takes a list of inputs, and empties it.
Boxed = Callable[[list[Any]], Sequence[Any]]
allocate_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def inductor_config(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """The Inductor settings that `torch.compile` would use. Raises if it would reject them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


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
    allocate: Callable[..., torch.Tensor],
    on_miss: Callable[[], None],
) -> Boxed:
    """Compile a graph whose example inputs are fake, or load it from Inductor's cache.

    `static` are the inputs that keep their address, which a CUDA graph needs to know. The result
    gets its CPU buffers from `allocate`, and does not bump the version of what it writes.
    """
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import config as inductor

    register_lowerings()
    context = TracingContext(detect_fake_mode(inputs))
    with tracing(context), inductor.patch(config):
        entry = _CacheEntry(module, inputs, static)
        compiled = entry.load()
        if compiled is None:
            on_miss()
            compiled = _compile(module, inputs, static, config)
            entry.save(compiled)
    code = getattr(compiled, "current_callable", compiled)
    run: Any = functools.partial(_with_cpu_allocator(code, allocate))
    run.owner = compiled  # when it is freed, it takes the code's partitions with it
    return run


def _compile(
    module: torch.fx.GraphModule, inputs: Sequence[Any], static: Sequence[int], config: Any
) -> Any:
    """AOTAutograd decomposes the graph. Its run-time wrapper has nothing to do, and is dropped."""
    from torch._functorch import config as functorch
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    results = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        kwargs["static_input_idxs"] = list(static)
        results.append(compile_fx_inner(*args, **kwargs))
        return results[0]

    with functorch.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compile_fx(module, list(inputs), inner_compile=compile_inner, config_patches=config)
    return results[0]


class _CacheEntry:
    """Inductor files a result under the decomposed graph, which takes seconds to make.

    This files it under the graph as it is given, too.
    """

    def __init__(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], static: Sequence[int]
    ) -> None:
        from torch._inductor import config
        from torch._inductor.codecache import FxGraphCache

        self._cache, self._inputs, self._key = FxGraphCache, inputs, None
        if config.fx_graph_cache and not config.force_disable_caches and _is_all_ours(module):
            settings: Any = {"static_input_idxs": list(static), "amppass": _source_hash()}
            found, _ = FxGraphCache.prepare_key(module, inputs, settings, (), False)
            self._key = found and found[0]

    def load(self) -> Any:
        from torch._inductor import config
        from torch._inductor.output_code import CompiledFxGraphConstants
        from torch._inductor.utils import BoxedBool

        if not self._key:
            return None
        constants = CompiledFxGraphConstants()
        compiled, _ = self._cache.load_with_key(
            self._key, [], self._inputs, True, None, False, constants
        )
        if compiled is not None:
            settings = compiled.fx_kwargs | {"cudagraphs": BoxedBool(config.triton.cudagraphs)}
            compiled.post_compile(self._inputs, constants, settings)
        return compiled

    def save(self, compiled: Any) -> None:
        if self._key and hasattr(compiled, "current_callable"):
            self._cache._save_graph(self._key, compiled, self._inputs, True, None)


def _is_all_ours(module: torch.fx.GraphModule) -> bool:
    """What a user's op decomposes into may change while its name stays."""
    known = ("aten", "prims", "amppass", "_c10d_functional")
    return all(getattr(node.target, "namespace", "aten") in known for node in module.graph.nodes)


@functools.cache
def _source_hash() -> str:
    """Stands for the meaning of the amppass ops."""
    here = Path(__file__).parent
    files = (here / "lowerings.py", here / "inductor.py", here.parent / "ir" / "ops.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _with_cpu_allocator(compiled: Boxed, allocate: Callable[..., torch.Tensor]) -> Boxed:
    """A copy of generated code that gets its CPU buffers from `allocate`."""
    code: Any = getattr(compiled, "__func__", compiled)
    if "empty_strided_cpu" not in getattr(code, "__globals__", ()):
        return compiled
    twin = types.FunctionType(code.__code__, code.__globals__ | {"empty_strided_cpu": allocate})
    return twin if code is compiled else types.MethodType(twin, compiled.__self__)  # type: ignore[attr-defined]
