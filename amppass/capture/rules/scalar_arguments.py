"""Torch calls that are given a changing number, rewritten so that it enters as a 0-d tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Rules
from amppass.capture.parts import Parts, Rule
from amppass.capture.state import ContainerProxy
from amppass.capture.symbolic import Number, is_scalar

# These take a tensor wherever they take a number.
_ELEMENTWISE = frozenset(
    "add sub subtract rsub mul multiply div divide true_divide truediv rdiv rtruediv floor_divide "
    "floordiv rfloordiv remainder mod rmod fmod pow ipow rpow float_power lerp xlogy copysign "
    "lt le gt ge eq ne less less_equal greater greater_equal not_equal "
    "clamp clip clamp_min clamp_max where".split()
)
# The position and the keyword of the value that these write.
_FILLS = {
    "fill": (1, "value"),
    "masked_fill": (2, "value"),
    "index_fill": (3, "value"),
    "setitem": (2, "value"),
}
_FULLS = {"full": 1, "full_like": 1, "new_full": 2}
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "scalar_tensor": 0, "new_tensor": 1}
# Torch's parser would read a stand-in that comes first, or take it for the whole shape.
_TAKE_A_SHAPE = {
    torch: "zeros ones empty rand randn".split(),
    Tensor: "new_zeros new_ones new_empty view reshape expand repeat tile".split(),
}
# Each call would go through the recorder, several times for every parameter of an optimizer.
_promoted = functools.cache(torch.promote_types)


def has_number(values: Any) -> bool:
    return any(
        type(value) in (Number, torch.SymFloat)
        or (type(value) in (list, tuple) and has_number(value))
        or (type(value) is slice and has_number((value.start, value.stop, value.step)))
        for value in values
    )


def _is_dynamic(value: Any) -> bool:
    is_symbolic = type(value) in (Number, ContainerProxy, torch.SymInt, torch.SymFloat)
    return is_symbolic or isinstance(value, Tensor)


def _leaves(data: Any) -> list[Any]:
    is_nested = type(data) is not ContainerProxy and isinstance(data, (list, tuple))
    return [leaf for part in data for leaf in _leaves(part)] if is_nested else [data]


def stem(func: Any) -> str:
    """`add` for `add`, `add_` and `__add__`."""
    return getattr(func, "__name__", "").strip("_")


def needs_rewrite(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch would read a value from an argument of this call."""
    name = stem(func)
    if name in _CONSTRUCTORS and len(args) > _CONSTRUCTORS[name]:
        data = args[_CONSTRUCTORS[name]]
        return not isinstance(data, Tensor) and any(map(_is_dynamic, _leaves(data)))
    if name in _FULLS and any(map(_is_dynamic, (*args[_FULLS[name] :], kwargs.get("fill_value")))):
        return True
    if func in (Tensor.uniform_, Tensor.normal_) and any(map(_is_dynamic, args[1:])):
        return True
    factor = kwargs.get("value" if name in ("addcmul", "addcdiv") else "alpha")
    return isinstance(factor, Tensor) or has_number((*args, *kwargs.values()))


class ScalarArguments(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._converted: dict[Any, Any] = {}

    def register(self, rules: Rules) -> None:
        rules.call_with_numbers = self.call
        rules.functions[F.interpolate] = self._with_sizes
        for holder, names in _TAKE_A_SHAPE.items():
            rules.patches |= {(holder, name): self._with_sizes for name in names}

    def _with_sizes(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if has_number((*args, kwargs.get("size"))):
            return self._fixed(original, args, kwargs)
        return original(*args, **kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._rewritten(func, args, kwargs)
        except NotImplementedError:  # a wrapper may know an op only in its form for numbers
            if not any(map(_torch.wrappers.is_compound, args)):
                raise
        return self._fixed(func, args, kwargs)

    def _rewritten(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def as_number(value: Any) -> Any:
            return self._numbers.of_size(value) if type(value) is torch.SymFloat else value

        name, args = stem(func), list(map(as_number, args))
        kwargs = {key: as_number(value) for key, value in kwargs.items()}
        if name in ("add", "sub", "subtract") and "alpha" in kwargs:
            return self._with_alpha(func, name, args, kwargs)
        if name in ("addcmul", "addcdiv") and len(args) == 3:
            factor = self._operand(kwargs.pop("value", 1), args)
            return func(args[0], args[1] * factor, args[2], **kwargs)
        if name in _ELEMENTWISE and "alpha" not in kwargs:
            return self._elementwise(func, name, args, kwargs)
        if name in _CONSTRUCTORS:
            return self._construct(func, name, args, kwargs)
        if name in _FULLS:
            position = _FULLS[name]
            value = args.pop(position) if len(args) > position else kwargs.pop("fill_value")
            dtype = _dtype(value)
            zero = False if dtype == torch.bool else 0.0 if dtype.is_floating_point else 0
            full = self._fixed(func, [*args, zero], kwargs)
            with torch.no_grad():
                return full.fill_(self.tensor(value, full.dtype, full.device))
        if name in _FILLS:
            position, keyword = _FILLS[name]
            holder, key = (args, position) if len(args) > position else (kwargs, keyword)
            if type(holder[key]) is Number:  # type: ignore[index]
                holder[key] = self.tensor(holder[key], args[0].dtype, args[0].device)  # type: ignore[index]
        elif name in _FORMULAS:
            result = _FORMULAS[name](func.__name__.endswith("_"), *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._fixed(func, args, kwargs)

    def _fixed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An int becomes a symbolic size. Any other number holds the trace to its value."""

        def fix(value: Any) -> Any:
            if type(value) is Number:
                return self._numbers.as_size(value, stem(func) in ("getitem", "setitem", "narrow"))
            return float(value) if type(value) is torch.SymFloat else value

        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            if type(value) is slice:
                return slice(fix(value.start), fix(value.stop), fix(value.step))
            return fix(value)

        return func(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})

    def _with_alpha(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        x, other = args if len(args) == 2 else (args[0], kwargs.pop("other"))
        alpha = kwargs.pop("alpha")
        is_special = any(map(_torch.wrappers.is_compound, (x, other))) or kwargs
        if is_scalar(other) or other.is_sparse or not x.is_floating_point() or is_special:
            return func(x, other * alpha, **kwargs)
        alpha = self._operand(alpha if name == "add" else -alpha, [x, other])
        # Like add with alpha, this rounds once.
        return (x.addcmul_ if func.__name__.endswith("_") else x.addcmul)(other, alpha)

    def _elementwise(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        operands = [*args, *kwargs.values()]
        peers = [x for x in operands[name == "where" :] if isinstance(x, Tensor) or is_scalar(x)]
        device = next(x.device for x in operands if isinstance(x, Tensor))

        def convert(value: Any) -> Any:
            # clamp has no form that mixes a number with a tensor.
            needed = type(value) is Number or (is_scalar(value) and name in ("clamp", "clip"))
            return self.tensor(value, _result_dtype(peers), device) if needed else value

        return func(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})

    def _operand(self, value: Any, peers: list[Tensor]) -> Any:
        if not _is_dynamic(value):
            return value
        return self.tensor(value, _result_dtype([*peers, value]), peers[0].device)

    def _construct(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        data, like = args[_CONSTRUCTORS[name]], args[0] if name == "new_tensor" else None
        if type(data) is ContainerProxy:
            args[_CONSTRUCTORS[name]] = data.amppass_access.tensor(kwargs.get("dtype")).detach()
            return func(*args, **kwargs) if name != "tensor" else _as_new_tensor(*args, **kwargs)
        dtypes = map(_stored_dtype, _leaves(data))
        inferred = functools.reduce(_promoted, dtypes) if like is None else like.dtype
        dtype = kwargs.get("dtype") or (args[1] if like is None and args[1:] else inferred)
        device = kwargs.get("device") or (
            torch.get_default_device() if like is None else like.device
        )
        device = torch.empty((), device=device).device  # with its index

        def build(part: Any) -> Tensor:
            if isinstance(part, (list, tuple)):
                return torch.stack([build(each) for each in part])
            return self.tensor(part, dtype, device).detach().clone()

        return build(data).requires_grad_(kwargs.get("requires_grad", False))

    def tensor(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        if isinstance(value, Tensor):
            return value.reshape(()).to(device, dtype)
        value = self._numbers.of_size(value)
        if type(value) is not Number:
            return torch.full((), value, dtype=dtype, device=device)
        key = (value.expr, dtype, device)
        with self._context.internal():
            if key not in self._converted:
                node = self._numbers.node(value.expr, device)
                self._converted[key] = self._context.program.convert(node, dtype=dtype)
            return self._values.tensor(self._converted[key])


def _as_new_tensor(data: Tensor, *, requires_grad: bool = False, **kwargs: Any) -> Tensor:
    return torch.as_tensor(data, **kwargs).clone().requires_grad_(requires_grad)


def _dtype(value: Any) -> torch.dtype:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, bool):
        return torch.bool
    if type(value) is torch.SymFloat:
        return torch.get_default_dtype()
    return torch.int64 if hasattr(value.__class__, "__index__") else torch.get_default_dtype()


def _stored_dtype(value: Any) -> torch.dtype:
    """In a new tensor, a NumPy scalar keeps its dtype."""
    kind, dtype = value.__class__, _dtype(value)
    return getattr(torch, kind.__name__, dtype) if kind.__module__ == "numpy" else dtype


def _result_dtype(operands: list[Any]) -> torch.dtype:
    """The dtype in which a number meets these operands, as a Python scalar would."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    sized = [x for x in tensors if x.ndim] or tensors
    dtype = functools.reduce(_promoted, (x.dtype for x in sized), torch.bool)
    if not (dtype.is_floating_point or dtype.is_complex):
        return functools.reduce(_promoted, map(_dtype, operands))
    # Kernels hold scalars in fp32. A 0-d tensor can too, as long as it meets larger ones.
    return _promoted(dtype, torch.float32) if sized[0].ndim else dtype


def _normal(in_place: bool, *args: Any, **kwargs: Any) -> Any:
    if in_place:
        return _normal_(*args, **kwargs)
    given = dict(zip(("mean", "std", "size"), args, strict=False)) | kwargs
    mean, std = given.pop("mean"), given.pop("std", 1.0)
    if "size" in given:
        return torch.normal(0.0, 1.0, **given) * std + mean
    zeros = torch.zeros_like(mean if isinstance(mean, Tensor) else std)
    return torch.normal(zeros, **given) * std + mean


def _normal_(x: Tensor, mean: Any = 0.0, std: Any = 1.0, **kwargs: Any) -> Tensor:
    return x.normal_(**kwargs).mul_(std).add_(mean)


def _uniform(in_place: bool, x: Tensor, *bounds: Any, **kwargs: Any) -> Any:
    if len(bounds) != 2:
        return NotImplemented
    return x.uniform_(**kwargs).mul_(bounds[1] - bounds[0]).add_(bounds[0])


def _leaky_relu(in_place: bool, x: Tensor, negative_slope: Any) -> Tensor:
    result = torch.where(x > 0, x, x * negative_slope)
    return x.copy_(result) if in_place else result


def _cross_entropy(_: bool, x: Tensor, target: Tensor, *rest: Any) -> Any:
    """The loss is linear in its label smoothing."""
    weight, reduction, ignored, smoothing = rest
    sharp, flat = (
        _torch.cross_entropy(x, target, weight, reduction, ignored, end) for end in (0.0, 1.0)
    )
    return sharp * (1 - smoothing) + flat * smoothing


def _batch_norm(_: bool, *args: Any) -> Any:
    """A momentum of 1 yields the batch's statistics, which are then blended in."""
    x, weight, bias, mean, variance, training, momentum, eps, cudnn = args
    if mean is None or not training:
        return torch.batch_norm(x, weight, bias, mean, variance, training, 0.0, float(eps), cudnn)
    batch = torch.zeros_like(mean), torch.zeros_like(variance)
    result = torch.batch_norm(x, weight, bias, *batch, True, 1.0, float(eps), cudnn)
    mean.data.lerp_(batch[0], momentum)
    variance.data.lerp_(batch[1], momentum)
    return result


# Ops whose parameter has no tensor form, but a formula that has. Each is told if it is in place.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "uniform": _uniform,
    "leaky_relu": _leaky_relu,
    "cross_entropy_loss": _cross_entropy,
    "batch_norm": _batch_norm,
}


def unroll_foreach(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Run one of torch's foreach functions as one call per tensor."""
    name = func.__name__.removeprefix(_torch.FOREACH_PREFIX)
    count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
    if name.startswith(("addcmul", "addcdiv")) and len(args) == 4:
        factors = args[3].unbind() if isinstance(args[3], Tensor) else args[3]
        args, kwargs = args[:3], {"value": factors}
    if name == "norm":
        method: Any = torch.linalg.vector_norm
    elif not isinstance(args[0], (list, tuple)):  # a number to the power of each tensor
        method = torch.pow
    else:
        method = getattr(
            Tensor, name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
        )

    def pick(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, (list, tuple)) else value

    return [
        method(*(pick(arg, i) for arg in args), **{k: pick(v, i) for k, v in kwargs.items()})
        for i in range(count)
    ]
