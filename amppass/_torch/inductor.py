"""Inductor without the layers that torch.compile puts around it. Its modules are slow to import."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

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
    from torch._dynamo.convert_frame import compile_lock
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import config as inductor

    from amppass._torch.cache import entry_for, source_tag

    context, settings = TracingContext(detect_fake_mode(inputs)), torch.compiler.config
    tag = settings.cache_key_tag + source_tag()
    tagged = settings.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    with compile_lock, tagged, tracing(context), inductor.patch(config):
        entry = entry_for(module, inputs, static)
        compiled = entry.load()
        if compiled is None:
            on_miss()
            with _probing_cpu(inputs) as probe:
                compiled = _compile(module, inputs, static, config, probe)
            entry.save(compiled)
    code = getattr(compiled, "current_callable", compiled)
    run: Any = functools.partial(_with_cpu_allocator(code, allocate))
    run.owner = compiled  # when it is freed, it takes the code's partitions with it
    return run


@contextlib.contextmanager
def _probing_cpu(inputs: Sequence[Any]) -> Iterator[Callable[[], object]]:
    """Inductor tries out vector instructions in other processes, which takes it seconds.

    This starts that early. What it yields waits for the answer, which Inductor keeps.
    """
    if not all(x.is_cpu for x in inputs if isinstance(x, torch.Tensor)):
        yield lambda: None
        return
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch.utils import cpp_extension  # noqa: F401 (two threads must not import at once)

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(contextvars.copy_context().run, pick_vec_isa).result


def _compile(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    static: Sequence[int],
    config: Any,
    await_probe: Callable[[], object],
) -> Any:
    """AOTAutograd decomposes the graph. Its run-time wrapper has nothing to do, and is dropped."""
    from torch._functorch import config as functorch
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.graph import GraphLowering

    from amppass._torch.generated import with_our_header

    register_lowerings()
    results, load = [], GraphLowering._compile_to_module_lines

    def load_changed(graph: Any, code: Any) -> Any:
        code.value = with_our_header(code.value)
        return load(graph, code)

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        await_probe()
        kwargs["static_input_idxs"] = list(static)
        results.append(compile_fx_inner(*args, **kwargs))
        return results[0]

    with (
        functorch.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        mock.patch.object(GraphLowering, "_compile_to_module_lines", load_changed),
    ):
        compile_fx(module, list(inputs), inner_compile=compile_inner, config_patches=config)
    return results[0]


def _with_cpu_allocator(compiled: Boxed, allocate: Callable[..., torch.Tensor]) -> Boxed:
    """A copy of generated code that gets its CPU buffers from `allocate`."""
    code: Any = getattr(compiled, "__func__", compiled)
    if "empty_strided_cpu" not in getattr(code, "__globals__", ()):
        return compiled
    twin = types.FunctionType(code.__code__, code.__globals__ | {"empty_strided_cpu": allocate})
    return twin if code is compiled else types.MethodType(twin, compiled.__self__)  # type: ignore[attr-defined]
