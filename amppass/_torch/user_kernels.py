"""What torch and Triton can tell about a user's Triton kernel. Triton is imported on first use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch._higher_order_ops import triton_kernel_wrap as wrap

# What `torch.library.wrap_triton` returns. It holds a `kernel` and a `grid`.
WrappedKernel = wrap.TraceableTritonKernelWrapper


def stored_through(kernel: Any, types: Mapping[str, str], constants: Mapping[str, Any]) -> set[str]:
    """The parameters through which a kernel may write, whatever numbers it is given.

    `types` has Triton's name for the type of each parameter that is not among the `constants`.
    Torch 2.11 would build the kernel's IR for fixed numbers, and miss a store that these turn off.
    """
    import triton
    from triton.compiler import ASTSource, make_backend

    target = triton.runtime.driver.active.get_current_target()
    backend, context = make_backend(target), triton._C.libtriton.ir.context()
    triton._C.libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    options = backend.parse_options({})
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    generators = backend.get_codegen_implementation(options), backend.get_module_map()
    module = ASTSource(kernel, signature, constants).make_ir(target, options, *generators, context)
    names = tuple(name for name in kernel.arg_names if name in types)
    try:
        return _follow_stores(wrap.ttir_to_functions(module), names)
    except Exception:  # as for inline assembly with effects
        return set(names)


def _follow_stores(functions: Any, names: tuple[str, ...]) -> set[str]:
    analyze: Any = vars(wrap).get("analyze_kernel_mutations") or wrap.analyze_kernel_access
    # Both remember functions by their names alone.
    analyze.reset()
    wrap.get_tma_stores.reset()
    given = functions, next(iter(functions)), len(names)
    if hasattr(wrap, "analyze_kernel_mutations"):
        return {name for name, is_written in zip(names, analyze(*given), strict=True) if is_written}
    return {each.name for each in analyze(*given, names, None).read_writes.writes}


@functools.cache
def wrapper_takes_any_number() -> bool:
    """Older versions of Inductor give a kernel its floats in fp64, and fix its sizes as above."""
    from torch._inductor.codegen.triton_utils import signature_of

    return "use_fp64_for_python_float" in inspect.signature(signature_of).parameters
