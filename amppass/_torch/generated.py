"""Changes how the module that Inductor writes builds its kernels, and what it imports.

Inductor starts the C++ compiler once per kernel, and most of each run goes into the same headers
and templates. Here, neighbouring kernels share a run.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import async_compile
from torch._inductor.codecache import CppPythonBindingsCodeCache

# About two seconds of compiling. Bundles are built in parallel, and cached one by one.
BUNDLE_CHARACTERS = 2**17
_PLAIN_KERNEL = re.compile(r'(\s*#include <[\w/]+/cpp_prefix\.h>\s*extern "C")\s+void\s+kernel\(')
# Ops of other namespaces may exist only once the compiler has been imported.
_FOREIGN_OP = re.compile(r"torch\.ops\.(?!aten|amppass|_c10d_functional)\w+\.\w+\.")


def with_our_header(source: str) -> str:
    """Imports `AsyncCompile` from here, and no compiler if it can. Lines keep their numbers."""
    from torch._inductor.select_algorithm import extern_kernels

    changes = {
        "torch._inductor.async_compile import AsyncCompile": f"{__name__} import AsyncCompile",
        "codegen.memory_planning import _align": "utils import _align",
    }
    called = set(re.findall(r"extern_kernels\.(\w+)", source))
    are_torchs = all(getattr(extern_kernels, n, None) is getattr(torch, n, 0) for n in called)
    if are_torchs and not _FOREIGN_OP.search(source):
        old = "from torch._inductor.select_algorithm import extern_kernels"
        changes[old] = "import torch as extern_kernels"
    for old, new in changes.items():
        source = source.replace(old, new, 1)
    return source


class _BundleCache(CppPythonBindingsCodeCache):
    """The entry point takes the number of a kernel and the tuple of its arguments."""

    call_entry_function = (
        "dispatch(parse_arg<int64_t>(args, 0), PyTuple_GET_ITEM(args, 1), AMPPASS_KERNELS);"
        "Py_RETURN_NONE;"
    )
    extra_parse_arg = """
        template <typename... A, size_t... I>
        static void call(void (*kernel)(A...), PyObject* args, std::index_sequence<I...>) {{
            kernel(parse_arg<A>(args, I)...);
        }}
        template <typename... A> static void call(void (*kernel)(A...), PyObject* args) {{
            call(kernel, args, std::index_sequence_for<A...>());
        }}
        template <typename... K> static void dispatch(int64_t n, PyObject* args, K... kernels) {{
            ((n-- == 0 ? call(kernels, args) : void()), ...);
        }}
    """


@dataclasses.dataclass
class _Bundle:
    sources: list[str] = dataclasses.field(default_factory=list)

    def start(self, submit: Any) -> None:
        names = [f"kernel{number}" for number in range(len(self.sources))]
        # Without `flatten`, a compiler stops inlining once a file has grown by a certain share.
        parts = [
            _PLAIN_KERNEL.sub(rf"\1 __attribute__((flatten)) void {name}(", source, count=1)
            for name, source in zip(names, self.sources, strict=True)
        ]
        code = "".join(parts) + f"\n#define AMPPASS_KERNELS {', '.join(names)}\n"
        self.entry = _BundleCache.load_pybinding_async(["int64_t"] * 2, code, submit_fn=submit)


@dataclasses.dataclass
class _Member:
    bundle: _Bundle
    number: int

    def function(self) -> Callable[..., None]:
        entry, number = self.bundle.entry(), self.number
        return lambda *args: entry(number, args)


class AsyncCompile:
    """Generated code hands it every kernel, and then has it put functions in their places."""

    def __init__(self) -> None:
        self._stock, self._bundle = async_compile.AsyncCompile(), _Bundle()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def cpp_pybinding(self, argtypes: list[str], source_code: str) -> Any:
        if not _PLAIN_KERNEL.match(source_code):
            return self._stock.cpp_pybinding(argtypes, source_code)
        if sum(map(len, self._bundle.sources)) + len(source_code) > BUNDLE_CHARACTERS:
            self._start_bundle()
        self._bundle.sources.append(source_code)
        return _Member(self._bundle, len(self._bundle.sources) - 1)

    def wait(self, scope: dict[str, Any]) -> None:
        self._start_bundle()
        self._stock.wait(scope)
        scope |= {name: x.function() for name, x in scope.items() if isinstance(x, _Member)}

    def _start_bundle(self) -> None:
        if self._bundle.sources:
            self._bundle.start(self.submit if async_compile.get_compile_threads() > 1 else None)
            self._bundle = _Bundle()
