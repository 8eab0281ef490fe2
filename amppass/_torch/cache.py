"""Files what Inductor has compiled in its cache, under the graph as amppass gives it.

Inductor's own entry is under the decomposed graph, which takes seconds to make.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import codecache, config
from torch._inductor.codecache import FxGraphCache
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.output_code import CompiledFxGraphConstants
from torch._inductor.utils import BoxedBool

# What a user's op decomposes into may change while its name stays.
_KNOWN_NAMESPACES = ("aten", "prims", "amppass", "_c10d_functional")


def entry_for(module: fx.GraphModule, inputs: Sequence[Any], static: Sequence[int]) -> Entry:
    on_cpu = all(x.is_cpu for x in inputs if isinstance(x, torch.Tensor)) and all(
        torch.device(node.kwargs.get("device") or "cpu").type == "cpu"
        for node in module.graph.nodes
    )
    return (_CpuEntry if on_cpu and not _has_custom_pass() else Entry)(module, inputs, static)


class Entry:
    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], static: Sequence[int]
    ) -> None:
        spaces = (getattr(node.target, "namespace", "aten") for node in module.graph.nodes)
        is_on = config.fx_graph_cache and not config.force_disable_caches
        self._inputs, self._key = inputs, None
        if is_on and all(space in _KNOWN_NAMESPACES for space in spaces):
            with _memory_formats_by_name():
                self._key = self._key_of(module, static)

    def load(self) -> Any:
        return self._key and self._loaded(self._key, CompiledFxGraphConstants())

    def save(self, compiled: Any) -> None:
        if self._key and hasattr(compiled, "current_callable"):
            FxGraphCache._save_graph(self._key, compiled, self._inputs, True, None)

    def _key_of(self, module: fx.GraphModule, static: Sequence[int]) -> str | None:
        settings: Any = {"static_input_idxs": list(static)}
        found, _ = FxGraphCache.prepare_key(module, self._inputs, settings, (), False)
        return found[0] if found else None

    def _loaded(self, key: str, constants: CompiledFxGraphConstants) -> Any:
        compiled, _ = FxGraphCache.load_with_key(
            key, [], self._inputs, True, None, False, constants
        )
        if compiled is not None:
            settings = compiled.fx_kwargs | {"cudagraphs": BoxedBool(config.triton.cudagraphs)}
            compiled.post_compile(self._inputs, constants, settings)
        return compiled


class _CpuEntry(Entry):
    """Inductor's key and its loader import the whole compiler: 40 MB, where the tensors live."""

    def _key_of(self, module: fx.GraphModule, static: Sequence[int]) -> str | None:
        surroundings = (
            codecache.torch_key(),
            config.save_config_portable(ignore_private_configs=False),
            torch.compiler.config.cache_key_tag,
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.get_deterministic_debug_mode(),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        )
        pickler = codecache.FxGraphCachePickler(module)
        with contextlib.suppress(codecache.BypassFxGraphCache):
            return "f" + pickler.get_hash((module, self._inputs, surroundings))
        return None

    def _loaded(self, key: str, constants: CompiledFxGraphConstants) -> Any:
        shape_env: Any = FxGraphCache._get_shape_env()
        holds = shape_env.evaluate_guards_expression
        sizes = FxGraphCache._filter_backed_symints(self._inputs)
        hints = [size.node.hint for size in sizes]
        compiled, *_ = FxGraphCache.find_guarded_entry(key, True, None, holds, hints)
        if compiled is not None:
            if compiled.guards_expr:
                holds(compiled.guards_expr, sizes)  # records what the code assumes of them
            compiled.after_deserialization(constants)
        return compiled

    def save(self, compiled: Any) -> None:
        compiled.fx_kwargs = {}  # nothing reads them again, and they name parts of the compiler
        super().save(compiled)


@contextlib.contextmanager
def _memory_formats_by_name() -> Iterator[None]:
    """Pickle would look for one in every module, so the key would follow the import order."""
    table: Any = copyreg.dispatch_table
    before = table.get(torch.memory_format)
    table[torch.memory_format] = lambda format: (pkgutil.resolve_name, (str(format),))
    try:
        yield
    finally:  # this entry alone: imports and other threads use the table meanwhile
        del table[torch.memory_format]
        if before:
            table[torch.memory_format] = before


def _has_custom_pass() -> bool:
    """The saved settings leave these out."""
    names = (name for name in config._config if "custom" in name and name.endswith("pass"))  # type: ignore[attr-defined]
    return any(getattr(config, name) for name in names) or any(custom_backend_passes.values())


@functools.cache
def source_tag() -> str:
    """Stands for the meaning of the amppass ops, and for how generated code is loaded."""
    here = Path(__file__).parent
    files = (*sorted(here.glob("*.py")), here.parent / "ir" / "ops.py")
    return "amppass " + hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
