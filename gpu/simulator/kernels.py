"""Logs each launch of a Triton kernel, and compiles it for the card or has it interpreted."""

import contextlib
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.compiler.code_generator  # it keeps the builtins that it finds, so none may be patched
import triton.language as tl
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.driver import GPUDriver
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError, OutOfResources

from gpu.simulator import faults, running_card, stream

# The PTX of each kernel that has been launched.
ptx: set[str] = set()
# Whether Inductor's kernels are compiled. Counting them does not need that.
compiles = True
# Inductor and amppass both name a pointer by what the kernel does with it.
_IS_READ, _IS_WRITTEN = re.compile(r"in_"), re.compile(r"(in_)?out_|ws_")
# By Triton's name: the dtype, and the one that holds its bits.
_ROUNDED = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_LIBDEVICE_NAMES = {"nearbyint": "round", "isfinited": "isfinite", "finitef": "isfinite"}


def install() -> None:
    driver = triton.backends.backends["nvidia"].driver
    driver.__init__ = GPUDriver.__init__  # its own builds a module that calls the real driver
    # There is nothing to time, so each kernel has its first configuration and no matmul is tuned.
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _run_generated
    config.shape_padding = False
    for name in ("use_static_cuda_launcher", "use_static_triton_launcher"):
        if hasattr(config, name):
            setattr(config, name, False)
    if stream.HAS_VALUES:
        _complete_interpreter()
    triton.JITFunction.run = functools.partialmethod(_run_handwritten, triton.JITFunction.run)
    triton.runtime.Autotuner.do_bench = staticmethod(_try_once)


def _try_once(launch: Callable[[], None], quantiles: Any) -> list[float]:
    launch()
    return [0.0 for _ in quantiles]


def compiled_for_card() -> list[str]:
    return [text for text in ptx if f".target {running_card().architecture}" in text]


def _log(function: Any, args: Any) -> None:
    faults.raise_if_failed()
    pointers = [
        (n, x) for n, x in zip(function.arg_names, args, strict=False) if torch.is_tensor(x)
    ]
    assert all(x.is_cuda for _, x in pointers), f"{function.__name__} got a CPU tensor"
    reads, writes = (
        stream.spans(x for name, x in pointers if kind.match(name))
        for kind in (_IS_READ, _IS_WRITTEN)
    )
    stream.launches.value += 1
    stream.log.append(stream.Launch(function.__name__, 1, reads, writes))


def _run_generated(self: Any, *args: Any, **kwargs: Any) -> None:
    del kwargs["stream"]
    choice = self.configs[0]
    if stream.HAS_VALUES:
        choice = _with_large_blocks(choice, self.size_hints)
        args, grid = self._interpret_args_grid(args, choice)
        kwargs |= choice.kwargs
        if self.custom_kernel:  # a user's, whose constexpr arguments are not passed
            fixed = self.triton_meta["constants"]
            kwargs = {x.name: fixed.get(x.name) for x in self.fn.params if x.is_constexpr} | kwargs
            names = (name for name in self.fn.arg_names if name not in kwargs)
            args, kwargs = (), kwargs | dict(zip(names, args, strict=True))
            kwargs |= {name: x for name, x in fixed.items() if x is None}  # these are passed as -1
        self.fn[grid](*args, **kwargs)
        return
    _log(self.fn, args)
    if compiles and not hasattr(self, "binary"):
        self.binary = _first_that_fits(self._precompile_config(c).kernel for c in self.configs)


def _first_that_fits(binaries: Iterable[Any]) -> Any:
    """Triton finds out when it loads a kernel, and Inductor then drops that configuration."""
    limit = running_card().shared_per_block
    for binary in binaries:
        if binary.metadata.shared <= limit:
            ptx.add(binary.asm["ptx"])
            return binary
    raise OutOfResources(binary.metadata.shared, limit, "shared memory")


def _with_large_blocks(choice: Any, sizes: dict[str, int]) -> Any:
    """The interpreter's time goes by the number of programs."""
    if not sizes or not {"XBLOCK"} <= choice.kwargs.keys() <= {"XBLOCK", "YBLOCK", "R0_BLOCK"}:
        return choice
    others = choice.kwargs.get("YBLOCK", 1) * choice.kwargs.get("R0_BLOCK", sizes.get("r0_", 1))
    block = min(sizes["x"], TRITON_MAX_BLOCK["X"], max(1, 2**17 // others))
    return triton.Config(choice.kwargs | {"XBLOCK": block})


def _run_handwritten(self: Any, run: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        return None if stream.HAS_VALUES else run(self, *args, warmup=True, **kwargs)
    while self.arg_names[len(args) :] and self.arg_names[len(args)] in kwargs:
        args = (*args, kwargs.pop(self.arg_names[len(args)]))
    # Some of ATen's ops are Triton kernels, which get what they only read in a wrapper.
    args = tuple(getattr(arg, "_tensor", arg) for arg in args)
    _log(self, args)
    if stream.HAS_VALUES:
        aliases = [stream.on_host(arg) for arg in args]
        keywords = {name: stream.on_host(arg) for name, arg in kwargs.items()}
        return stream.enqueue(functools.partial(_interpret, self, aliases, keywords))
    _first_that_fits([run(self, *args, warmup=True, **kwargs)])
    return None  # a caller would launch the binary by itself the next time


class _Asserted(Exception):
    pass


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_interpreted(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(self.fn).rewrite()(*args, **kwargs)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Between launches the language is the compiler's, which finds what a kernel writes."""
    scope = interpreter._patch_lang(tl.standard.cdiv.fn)  # its module sees `tl.core`
    scope.set_attr(triton.JITFunction, "__call__", _call_interpreted)
    scope.set_attr(TritonSemantic, "device_assert", _device_assert)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, triton.JITFunction):
            scope.set_attr(tl.tensor, name, lambda *args, f=member, **kwargs: f(*args, **kwargs))
    try:
        yield
    finally:
        scope.restore()


def _interpret(kernel: Any, args: Any, kwargs: Any) -> None:
    try:
        with _interpreting():
            _interpreted(kernel.fn).run(*args, warmup=False, **kwargs)
    except InterpreterError as error:
        if not isinstance(error.__cause__, _Asserted):
            raise
        faults.fail(f"{kernel.__name__}: {error.__cause__}")


def _device_assert(self: Any, condition: Any, message: str, mask: Any) -> None:
    """Inductor compiles its kernels with their asserts, and the interpreter would skip them."""
    fails = np.logical_not(condition.handle.data)
    if np.any(fails if mask is None else fails & mask.handle.data):
        raise _Asserted(message)


def _complete_interpreter() -> None:
    """It has no libdevice, reduces slowly, and truncates to bf16 and fp8 where a GPU rounds."""
    for name in dir(libdevice):
        if not name.startswith("_") and hasattr(torch, known := _LIBDEVICE_NAMES.get(name, name)):
            setattr(libdevice, name, _or_by_torch(getattr(libdevice, name), getattr(torch, known)))
    # NumPy no longer takes an array of one element for an int.
    interpreter._patch_lang_tensor = functools.partial(
        _patch_tensor, interpreter._patch_lang_tensor
    )
    interpreter._implicit_cvt = functools.partial(_as_argument, interpreter._implicit_cvt)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = functools.partialmethod(_cast, builder.cast_impl)
    builder.create_inline_asm = _comment_in_assembly
    builder.create_fp_to_fp = lambda self, source, wanted, _: self.cast_impl(source, wanted)


def _comment_in_assembly(self: Any, text: str, constraints: str, operands: Any, *_: Any) -> Any:
    if not text.startswith("//") or constraints != "=r,0":
        raise NotImplementedError(f"The simulation cannot run the assembly {text!r}")
    return types.SimpleNamespace(get_result=operands.__getitem__)


def _as_argument(convert: Any, value: Any) -> Any:
    """The interpreter leaves a float to Python, and in Triton 3.6 it fails on a bool."""
    if type(value) not in (float, bool):
        return convert(value)
    held, dtype = ("bool", tl.int1) if type(value) is bool else ("float32", tl.float32)
    return tl.tensor(interpreter.TensorHandle(np.array([value], held), dtype), dtype)


def _or_by_torch(builtin: Any, function: Callable[..., Tensor]) -> Any:
    @functools.wraps(builtin)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_interpreted = triton.JITFunction.__call__ is _call_interpreted
        return _by_torch(function, *args) if is_interpreted else builtin(*args, **kwargs)

    return call


def _by_torch(function: Callable[..., Tensor], *args: Any) -> Any:
    operands = [
        torch.tensor(x.handle.data, device="cpu") if isinstance(x, tl.tensor) else x for x in args
    ]
    like = max((x for x in args if isinstance(x, tl.tensor)), key=lambda x: len(x.shape))
    result = function(*operands).numpy()
    dtype = tl.int1 if result.dtype == bool else like.dtype
    kind = tl.block_type(dtype, list(result.shape)) if like.shape else dtype
    return tl.tensor(interpreter.TensorHandle(result, dtype), kind)


def _cast(self: Any, cast: Any, source: Any, wanted: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        wide = torch.tensor(source.data, device="cpu").view(torch.bfloat16).float().numpy()
        source = interpreter.TensorHandle(wide, tl.float32)
    if narrow := _ROUNDED.get(wanted.scalar.name):
        bits = torch.tensor(source.data, device="cpu").to(narrow[0]).view(narrow[1]).numpy()
        return interpreter.TensorHandle(bits, wanted.scalar)
    return cast(self, source, wanted)


def _patch_tensor(patch: Any, tensor: Any, scope: Any) -> None:
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _reduce_by_halves(self: Any, operands: Any) -> list[Any]:
    """The interpreter's own way combines one element at a time, in Python."""
    axis, dtypes = self.axis, [x.dtype for x in operands]
    arrays = [x.handle.data.ravel() if axis is None else x.handle.data for x in operands]
    while arrays[0].shape[axis or 0] > 1:
        low, high = zip(*(np.split(array, 2, axis or 0) for array in arrays), strict=True)
        combined = self.combine_fn.fn(*map(self.to_tensor, (*low, *high), 2 * dtypes))
        arrays = [x.handle.data for x in (combined if len(dtypes) > 1 else [combined])]
    if not self.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif axis is None:
        arrays = [array.reshape([1] * len(operands[0].shape)) for array in arrays]
    return list(map(self.to_tensor, arrays, dtypes))
