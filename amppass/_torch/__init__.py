"""Every private torch name that amppass relies on, and every difference between torch versions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.attention
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from amppass._torch import sharding, wrappers
from amppass._torch.cuda_graphs import release_last_graph_with
from amppass._torch.flex import FlexCall
from amppass._torch.inductor import (
    Boxed,
    has_cpp_compiler,
    inductor_cache_folder,
    inductor_compile,
    inductor_config,
    load_module,
)
from amppass._torch.lowerings import copy_after, materialized, rounded
from amppass._torch.user_kernels import WrappedKernel, stored_through, wrapper_takes_any_number

DisableAutocast = torch._C._DisableAutocast
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
EnableTorchFunction = torch._C._EnableTorchFunction
disable_dispatch_modes = _disable_current_modes
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
current_autograd_node = torch._C._current_autograd_node
# A view with the given sizes and strides, made without the dispatcher.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# Copies a list of tensors into another in one launch, if they have one dtype and device.
copy_all = torch._foreach_copy_
# Two tensors trade their memory, dtypes and places in autograd, and keep their identities.
swap_contents = torch._C._swap_tensor_impl
# As a subclass's `__torch_function__`, it leaves all to the dispatcher.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
OPERATORS = (OpOverload, torch._ops.OpOverloadPacket)
PACKING_FUNCTIONS = (torch._pack_padded_sequence, torch._pad_packed_sequence)
# Whether a tensor is a wrapper of torch.func's.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
SYMBOLS_LOGGER = "torch.fx.experimental."
MODULE_CONVERSION = torch.nn.Module._apply.__code__
MODULE_CALL = torch.nn.Module._call_impl.__code__
# Modules of torch whose frames only hand a call on.
CALL_PLUMBING = (
    *("torch._tensor", "torch._ops", "torch.overrides", "torch.nn.modules.module"),
    *("torch.utils._contextlib", "torch.utils._device", "torch._dynamo.eval_frame"),
)
# The function, in torch.autograd, through which backward() and grad() both start the engine.
ENGINE_ENTRY = "_engine_run_backward"
SEED_PAIRING, SEED_CHECK = "_tensor_or_tensors_to_tuple", "_make_grads"
cross_entropy = torch._C._nn.cross_entropy_loss
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The attributes in which a module holds its members, and how those that hold hooks end.
MODULE_TENSOR_TABLES = PARAMETERS, BUFFERS = "_parameters", "_buffers"
MEMBER_TABLES = ("_modules", *MODULE_TENSOR_TABLES)
HOOK_TABLE_SUFFIXES = ("_hooks", "_hooks_with_kwargs")
# The only globals of torch that a user sets: hooks on all modules and on all optimizers.
GLOBAL_HOOK_PREFIX = "_global_"
FOREACH_PREFIX, SYMPY_MODULE = "_foreach_", "torch.utils._sympy"
INNER_SCHEDULERS = "_schedulers"
# An optimizer sets this flag only to tell a scheduler that step() has been called.
STEP_FLAG = "_opt_called"
sparse_indices = torch.Tensor._indices
COLLECTIVES_NAMESPACE = "_c10d_functional"
CUDNN_DTYPES = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
RNN_FUNCTIONS = tuple(getattr(torch, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"))


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call to an operator, in the order of its schema."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def op_name(op: Any) -> str:
    """`add` for `aten.add.Tensor`, and an empty string for what is no operator."""
    return op._opname if isinstance(op, OpOverload) else ""


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def rename(node: torch.fx.Node, name: str) -> None:
    """Give a node a name that no other has, as close to `name` as can be."""
    node.name = node.graph._graph_namespace.create_name(name, None)


def size_source(name: str) -> Any:
    from torch._dynamo.source import ConstantSource  # slow to import

    return ConstantSource(name)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def untransformed(value: Any) -> Any:
    """The tensor that `torch.func` has wrapped."""
    while isinstance(value, torch.Tensor) and is_transformed(value):
        value = torch._C._functorch.get_unwrapped(value)
    return value


def depends_on_data(size: Any) -> bool:
    """Of a size, a tensor, or several of them. Torch is slow to find that a shape is plain."""
    if type(size) is torch.Size:
        return any(isinstance(n, torch.SymInt) and _has_unbacked(n.node.expr) for n in size)
    return type(size) is not int and bool(free_unbacked_symbols(size))


@functools.lru_cache(maxsize=4096)
def _has_unbacked(expr: Any) -> bool:
    return bool(free_unbacked_symbols(expr))


def static_value(size: Any) -> Any:
    """The value of a symbolic size or condition, if it follows from what is known. Else None."""
    return size.node.shape_env._maybe_evaluate_static(size.node.expr)


def take_as_fact(condition: Any) -> None:
    torch._check(condition)


def version(tensor: torch.Tensor) -> int:
    """Counts the in-place ops on a tensor, short of those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    if version(tensor) != count:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def generator_identity(generator: torch.Generator) -> int:
    """The dispatcher wraps one generator in a new Python object each time."""
    return generator._cdata  # type: ignore[attr-defined]


def default_device() -> torch.device | None:
    """What `torch.set_default_device` or `with torch.device(...)` has set, read cheaply."""
    for place in reversed(range(torch._C._len_torch_function_stack())):
        if isinstance(mode := torch._C._get_function_stack_at(place), DeviceContext):
            return mode.device
    return None


def fake_twin(fake: Any) -> torch.Tensor:
    """Another fake tensor with the same sizes and memory, for which nothing is worked out again."""
    with in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, fake.data, fake.fake_device)


def newest_autograd_node() -> int:
    """The sequence number of the backward node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def function_of(autograd_node: Any) -> type:
    """The `autograd.Function` whose `backward` a node runs."""
    return autograd_node._forward_cls


def sequence_number(autograd_node: Any) -> int:
    return autograd_node._sequence_nr()


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Make autograd work inside a kernel, where the dispatcher has switched it off."""
    keys = torch._C.DispatchKey
    include: Any = torch._C._SetExcludeDispatchKeyGuard
    with (
        include(keys.AutogradFunctionality, False),
        include(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def unfused_rnn() -> Iterator[None]:
    """Make an RNN run as matmuls: the oneDNN and cuDNN kernels cannot be traced."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


def lay_out_for_cudnn(
    weights: list[torch.Tensor], function: str, depth: int, bidirectional: bool, states: Any
) -> None:
    """Do to the weights of an RNN what `flatten_parameters` does to a module's."""
    if weights[0].is_cuda and torch.backends.cudnn.is_acceptable(weights[0]):
        from torch.backends.cudnn.rnn import get_cudnn_mode

        each, mode = len(weights) // depth // (1 + bidirectional), get_cudnn_mode(function.upper())
        width, hidden = states[0].shape[2], states[-1].shape[2]
        sizes = weights[0].shape[1], mode, hidden, width * (width != hidden), depth
        with torch.no_grad():
            torch._cudnn_rnn_flatten_weight(weights, each, *sizes, False, bidirectional)


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def attention_backends() -> list[Any]:
    """The attention kernels that `sdpa_kernel` allows at this moment."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def attention_backend_for(
    q: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.nn.attention.SDPBackend:
    """The kernel that torch would pick for these fake operands. Raises if none is allowed."""
    keys = {"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}
    if q.device.type not in keys:
        return torch.nn.attention.SDPBackend.MATH
    # The fake kernel knows nothing of the device, so this asks the device's own.
    device = torch._C.DispatchKeySet(keys[q.device.type])
    choice = torch.ops.aten._fused_sdp_choice.default.redispatch(device, q, *args, **kwargs)
    return torch.nn.attention.SDPBackend(choice)


@functools.cache
def cpu_is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has matmul instructions for a 16-bit dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bf16 on plain AVX-512, where it converts to fp32 and back.
    has = torch.cpu.get_capabilities()
    is_listed = any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return is_listed and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for a 16-bit dtype."""
    if device.type == "cpu":
        return cpu_is_native(dtype)
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.version.hip:
        return True
    return torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def multiplies_fp8(device: torch.device) -> bool:
    """Whether `_scaled_mm` takes e4m3 with a scale for each row on this device."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def are_at_addresses(tensors: list[Any], addresses: list[int | None], which: list[int]) -> bool:
    """Compares the two lists at these positions, in C++. Only a build for GPUs has this."""
    return torch._C._tensors_data_ptrs_at_indices_equal(tensors, addresses, which)


def has_grouped_kernel(x: torch.Tensor) -> bool:
    """Whether `_grouped_mm` has one kernel for such CUDA operands in every build of torch.

    Without one, it reads the offsets on the host and loops over the groups.
    """
    is_nvidia_bf16 = x.dtype == torch.bfloat16 and not torch.version.hip
    return is_nvidia_bf16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def path_in_torch(value: Any) -> str | None:
    """For an operator or a memory format, its dotted path from `torch`."""
    if isinstance(value, torch._ops.HigherOrderOperator):
        return f"ops.higher_order.{value.name()}"
    if isinstance(value, torch.memory_format):
        return str(value).removeprefix("torch.")
    return f"ops.{value}" if isinstance(value, OpOverload) else None
