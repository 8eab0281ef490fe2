"""Triton kernels as a user writes them, and the functions that launch them."""

import torch
import triton
import triton.language as tl

POWER = tl.constexpr(2)


@triton.jit
def _mean_square(x, columns):
    tl.static_assert(POWER == 2)
    return tl.sum(x * x, 0) / columns


@triton.jit
def norm_forward(y, x, x_stride, weight, factors, columns, eps, BLOCK: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    inside = places < columns
    values = tl.load(x + row * x_stride + places, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(_mean_square(values, columns) + eps)
    tl.store(factors + row, factor)
    weights = tl.load(weight + places, inside).to(tl.float32)
    tl.store(y + row * columns + places, values * factor * weights, inside)


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def norm_backward(dy, dx, dw, x, x_stride, weight, factors, columns, BLOCK: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    inside, factor = places < columns, tl.load(factors + row)
    unit = tl.load(x + row * x_stride + places, inside, 0.0).to(tl.float32) * factor
    grad = tl.load(dy + row * columns + places, inside, 0.0).to(tl.float32)
    tl.atomic_add(dw + places, grad * unit, inside)
    grad *= tl.load(weight + places, inside, 0.0).to(tl.float32)
    grad = factor * (grad - unit * (grad * unit).sum(0) / columns)
    tl.store(dx + row * columns + places, grad, inside)


class RmsNorm(torch.autograd.Function):
    """Its rows may have gaps, and its derivative overwrites the gradient that it is given."""

    @staticmethod
    def forward(ctx, x, weight):
        rows, columns = x.shape
        y = torch.empty(rows, columns, dtype=x.dtype, device=x.device)
        factors, block = torch.empty(rows, device=x.device), triton.next_power_of_2(columns)
        norm_forward[(rows,)](y, x, x.stride(0), weight, factors, columns, 1e-5, block, num_warps=2)
        ctx.save_for_backward(x, weight, factors)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, factors = ctx.saved_tensors
        dy, dw = dy.contiguous(), torch.zeros_like(weight, dtype=torch.float32)
        norm_backward[x.shape[:1]](dy, dy, dw, x, x.stride(0), weight, factors, columns=x.shape[1])
        return dy, dw.to(weight.dtype)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 128}, 2)], key=["count"])
@triton.heuristics({"IS_EVEN": lambda args: args["BLOCK"] == 1})
@triton.jit
def multiply(a, b, out, count, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (places < count) | IS_EVEN
    product = tl.load(a + places, inside).to(tl.float32) * tl.load(b + places, inside).to(
        tl.float32
    )
    tl.store(out + places, product, inside)


def product(a, b, out, wrap=lambda kernel: kernel):
    count = a.numel()
    wrap(multiply)[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](a, b, out, count)
    return out


class Product(torch.autograd.Function):
    """Its derivative writes over a tensor that it has saved."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a := a.contiguous(), b := b.clone())
        return product(a, b, torch.empty_like(a))

    @staticmethod
    def backward(ctx, grad):
        (a, b), grad = ctx.saved_tensors, grad.contiguous()
        return product(grad, b, torch.empty_like(b)), product(grad, a, b)


@triton.jit
def add_rows(target, target_stride, source, source_stride, factor, BLOCK: tl.constexpr = 4):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    target += row * target_stride + places
    added = factor * tl.load(source + row * source_stride + places).to(tl.float32)
    tl.store(target, tl.load(target).to(tl.float32) + added)


def add_(target, source, factor=1.0, **options):
    """For matrices of four columns."""
    add_rows[(len(target),)](target, target.stride(0), source, source.stride(0), factor, **options)
    return target


@triton.jit
def reverse(source, target, count: tl.constexpr):
    for place in range(count):
        tl.store(target + place, tl.load(source + count - 1 - place))


@triton.jit
def mark_if_long(flag, length):
    if length > 4:
        tl.store(flag, 1.0)


@triton.jit
def pick(table, index, out, length):
    place = tl.load(index)
    tl.device_assert(place < length, "out of range")
    tl.store(out, tl.load(table + place, place < length))


@triton.jit
def note_bits(x, out):
    tl.store(out, x.dtype.element_ty.primitive_bitwidth)


@triton.jit
def only_read(x):
    tl.load(x)


@triton.jit
def add_options(x, bias, out, number, is_added, DTYPE: tl.constexpr, MODE: tl.constexpr):
    value = tl.load(x)
    if bias is not None:
        value += tl.load(bias)
    if is_added:
        value += number
    if MODE == "twice":
        value *= 2
    tl.store(out, value.to(DTYPE))
