"""The ops that amppass adds to ATen.

They are composite, so they run as they stand and dissolve into ATen before Inductor sees them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from amppass import _torch
from amppass.ir.flex import flex_attention

aten, collectives = torch.ops.aten, getattr(torch.ops, _torch.COLLECTIVES_NAMESPACE)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
# The least number that fp16 rounds to infinity.
FP16_OVERFLOW = 65520.0

_library = torch.library.Library("amppass", "DEF")
_DRAWS = (torch.Tag.nondeterministic_seeded,)


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def composite(
    signature: str, key: str = "CompositeImplicitAutograd"
) -> Callable[[Callable[..., Any]], _torch.OpOverload]:
    def define(kernel: Callable[..., Any]) -> _torch.OpOverload:
        _library.define(kernel.__name__ + signature)
        _library.impl(kernel.__name__, kernel, key)
        return getattr(torch.ops.amppass, kernel.__name__).default

    return define


# Markers: capture leaves them for the passes, and each is the identity.


@composite("(Tensor x) -> Tensor")
def seed(x: Tensor) -> Tensor:
    """Where a backward pass starts."""
    return x.clone()


@composite("(Tensor x) -> Tensor")
def gradient(x: Tensor) -> Tensor:
    """Where a gradient reaches a parameter, or the caller of `autograd.grad`."""
    return x.clone()


@composite("(Tensor new, Tensor old) -> Tensor")
def propose(new: Tensor, old: Tensor) -> Tensor:
    """New state, and what stands in its place if the call is skipped."""
    return new.clone()


@composite("(Tensor x, str group, int ranks) -> Tensor")
def average(x: Tensor, group: str, ranks: int) -> Tensor:
    """The mean over the ranks of a process group, once a pass has put it into a bucket."""
    return x.clone()


@composite("(Tensor x, float p, *, Generator? generator=None) -> Tensor")
def bernoulli(x: Tensor, p: float, generator: Any = None) -> Tensor:
    """Draws as `x.bernoulli_(p)` does. ATen's pure form ignores the order in memory."""
    return torch.empty_like(x).bernoulli_(p, generator=generator)


def _generator(device: torch.device) -> torch.Generator:
    is_cpu = device.type == "cpu"
    return torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]


@torch.library.custom_op("amppass::generator_state", mutates_args=(), tags=_DRAWS)
def _generator_state(after: Tensor, device: torch.device) -> Tensor:
    return _generator(device).get_state()


@torch.library.custom_op("amppass::rewind_unless", mutates_args=(), tags=_DRAWS)
def _rewind_unless(flag: Tensor, state: Tensor, device: torch.device) -> Tensor:
    """Takes back the draws of a layer that is skipped."""
    if not flag:
        _generator(device).set_state(state)
    return flag.clone()


_generator_state.register_fake(
    lambda _, device: torch.empty(_generator(device).get_state().shape, dtype=torch.uint8)
)
_rewind_unless.register_fake(lambda flag, *_: flag.clone())
generator_state = torch.ops.amppass.generator_state.default
rewind_unless = torch.ops.amppass.rewind_unless.default

# Ordinary dead-code elimination must not drop a draw or an exchange whose result is unused.
for _acting in (average, bernoulli, rewind_unless):
    torch.fx.node.has_side_effect(_acting)

# Attention stays one node each way until its dtype is known.

FP32_ATTENTION_BACKENDS = (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float? scale, "
    "bool gqa, str? pattern=None, Tensor?[]? blocks=None, Tensor[]? tables=None"
)


@composite(f"({_ATTENTION}) -> Tensor")
def attention(*args: Any) -> Tensor:
    """Any kernel will do here: those that the user allows may not take fp32."""
    q, k, v, mask, dropout, causal, scale, gqa, *flex = args
    if flex:
        return flex_attention(q, k, v, scale, *flex)[0]
    with sdpa_kernel([*_torch.attention_backends(), *FP32_ATTENTION_BACKENDS]):
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=gqa
        )


@composite(f"(Tensor grad, Tensor out, {_ATTENTION}) -> Tensor[]", "CompositeExplicitAutograd")
def attention_backward(grad: Tensor, out: Tensor, *args: Any) -> list[Tensor]:
    """Draws its own dropout mask. The kernel that replaces it reuses the forward's."""
    with _torch.autograd_restored():
        qkv = [x.detach().requires_grad_() for x in args[:3]]
        return list(torch.autograd.grad(attention(*qkv, *args[3:]), qkv, grad))


@torch.library.register_fake(attention_backward, lib=_library)
def _attention_backward_shapes(grad: Tensor, out: Tensor, *args: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in args[:3]]


# Torch's own grouped matmul has a fake kernel for bf16 alone, and needs aligned operands.


@composite("(Tensor a, Tensor b, Tensor offsets) -> Tensor", "CompositeExplicitAutograd")
def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return aten._grouped_mm(_with_aligned_rows(a), _with_aligned_rows(b), offsets).contiguous()


def _with_aligned_rows(x: Tensor) -> Tensor:
    if x.stride(-1) != 1 and x.stride(-2) == 1:
        return _with_aligned_rows(x.mT).mT
    width, vector = x.shape[-1], 16 // x.itemsize
    if x.is_contiguous() and not (width % vector or x.data_ptr() % 16):
        return x
    return x.new_zeros(*x.shape[:-1], width + -width % vector)[..., :width].copy_(x)


@torch.library.register_fake(grouped_mm, lib=_library)
def _grouped_mm_shape(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    groups = [offsets.shape[0]] if a.ndim == b.ndim else []
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


# What the passes insert.


@composite("(Tensor x, ScalarType dtype) -> Tensor")
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def _multiply_in_fp32(x: Tensor, factor: Tensor) -> Tensor:
    wide = x.float() if x.dtype in HALF_DTYPES else x
    return (wide * factor.to(x.device)).to(x.dtype)


@composite("(Tensor x, Tensor loss_scale) -> Tensor")
def scale(x: Tensor, loss_scale: Tensor) -> Tensor:
    return _multiply_in_fp32(x, loss_scale)


@composite("(Tensor x, Tensor loss_scale) -> Tensor")
def unscale(x: Tensor, loss_scale: Tensor) -> Tensor:
    exact = x.dtype in (torch.float64, torch.complex128)
    return _multiply_in_fp32(x, (loss_scale.double() if exact else loss_scale).reciprocal())


@composite("(Tensor x, int exponent) -> Tensor")
def range_factor(x: Tensor, exponent: int) -> Tensor:
    """The power of two that brings the norm of `x` to within a factor of two below 2**exponent."""
    norm = x.double().square().sum().sqrt()
    return (exponent - norm.log2().ceil()).nan_to_num(0, 0, 0).clamp(-120, 120).exp2().float()


@composite("(Tensor x) -> Tensor")
def fp8_scale(x: Tensor) -> Tensor:
    """For each row, the least power of two that divides it into fp8's range.

    It is positive for a row of zeros, and not finite for a row that is not.
    """
    largest = x.float().abs().amax(1, keepdim=True).clamp_min(2.0**-100)
    return (largest / torch.finfo(FP8).max).log2().ceil().exp2()


@composite("(Tensor x, Tensor scales) -> Tensor")
def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() / scales).to(FP8, memory_format=torch.contiguous_format)


@composite("(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, *, bool fast=False) -> Tensor")
def scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, fast: bool = False
) -> Tensor:
    """Of fp8 matrices, with a scale for each row of `a` and each column of `b`. It gives bf16.

    With `fast`, the kernel may add up the products in less than fp32.
    """
    if _torch.multiplies_fp8(a.device):
        return aten._scaled_mm(
            a, b, a_scales, b_scales, out_dtype=torch.bfloat16, use_fast_accum=fast
        )
    return (a.float() @ b.float() * (a_scales * b_scales)).bfloat16()


@composite("(Tensor x) -> Tensor")
def finite_check(x: Tensor) -> Tensor:
    """True if every element is finite."""
    real = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    # The sum of x - x cannot overflow, and it vectorizes better than `all`. It need not be exactly
    # 0: a GPU compiler may fuse the multiply that made x into the subtraction.
    return (real - real).sum().isfinite()


@composite("(Tensor x, bool is_result) -> Tensor")
def overflow_check(x: Tensor, is_result: bool) -> Tensor:
    """Zero if no element is too large for fp16, and else positive.

    It is infinite if an element is, unless that is a result which has been rounded already.
    """
    size = x.float().abs()
    # Scaled down, so that a sum of finite elements is finite.
    return torch.where(size >= FP16_OVERFLOW, 1.0 if is_result else size * 2.0**-64, 0.0).sum()


@composite("(Tensor new, Tensor old) -> Tensor")
def update_check(new: Tensor, old: Tensor) -> Tensor:
    """Positive if an element that was finite no longer is, and else zero."""
    is_spoiled = (old.abs() < torch.inf) & ~(new.abs() < torch.inf)
    return is_spoiled.float().amax()


@composite("(Tensor[] groups) -> Tensor")
def first_true(groups: list[Tensor]) -> Tensor:
    """The place of the first flag that is set, counted through all the vectors or flags, or -1."""
    first, end = groups[0].new_full((), -1, dtype=torch.int64), sum(map(Tensor.numel, groups))
    # Each group is searched by the kernel that makes it. Joined, they would take two more.
    for flags in reversed(groups):
        end -= flags.numel()
        if flags.ndim:
            place = torch.arange(len(flags), device=flags.device).masked_fill(~flags, len(flags))
            first = torch.where((place := place.min()) < len(flags), place + end, first)
        else:
            first = first.masked_fill(flags, end)
    return first


@composite("(Tensor flags) -> Tensor")
def only_first(flags: Tensor) -> Tensor:
    """The vector with every flag cleared but the first that is set."""
    return torch.arange(len(flags), device=flags.device) == first_true([flags])


@composite("(Tensor flag, Tensor new, Tensor old) -> Tensor")
def commit(flag: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if is_fp8(new.dtype):  # Inductor cannot select among such numbers
        bits = commit(flag, new.view(torch.uint8), old.to(new.dtype).view(torch.uint8))
        return bits.view(new.dtype)
    return torch.where(flag.to(new.device), new, old)


@composite(
    "(Tensor finite, Tensor loss_scale, Tensor clean_calls, Tensor budget, Tensor schedule)"
    " -> (Tensor, Tensor, Tensor)"
)
def update_scale(
    finite: Tensor, loss_scale: Tensor, clean_calls: Tensor, budget: Tensor, schedule: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of the schedule. `budget` counts the overflows left before a backoff."""
    growth, backoff, interval, lowest, highest, hysteresis = schedule.unbind()
    clean_calls = torch.where(finite, clean_calls + 1, 0)
    grows = clean_calls >= interval
    budget = torch.where(finite, budget, (budget - 1).clamp_min(0))
    factor = torch.where(grows, growth, torch.where(~finite & (budget == 0), backoff, 1.0))
    return (
        (loss_scale * factor).clamp(lowest, highest).to(loss_scale.dtype),
        torch.where(grows, 0, clean_calls),
        torch.where(grows, hysteresis.to(budget.dtype), budget),
    )
