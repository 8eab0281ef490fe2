"""An optimizer of 16-bit weights between calls: its own methods, and its state in fp32."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amppass import _torch, ir
from amppass._torch import sharding
from amppass.capture.base import has_memory, optimizer_methods
from amppass.runtime import masters

logger = logging.getLogger(__name__)

# Given a parameter and a key of its state: that state in fp32, if it is known.
WideState = Callable[[Tensor, Any], Tensor | None]
_FP16 = torch.finfo(torch.float16)
# Just below half of the smallest number in fp16, so it is the most that rounds to zero.
_FLUSHED = 0.99 * 2.0**-25
# Those that train in fp32. Any other runs as in plain PyTorch, though its methods may be wrapped.
_in_fp32: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def attend(optimizer: Optimizer, trains: bool) -> None:
    """Until a step `trains` with it, this only keeps `load_state_dict` from rounding its state."""
    if optimizer_methods.has_half_weights(optimizer):
        _wrap(optimizer, trains)


def _wrap(optimizer: Optimizer, trains: bool) -> Optimizer:
    optimizer_methods.wrap_methods(optimizer)
    optimizer_methods.between_calls[optimizer] = _method_call
    if trains:
        _in_fp32.add(optimizer)
        vars(optimizer)["__reduce_ex__"] = Reducer(optimizer)
    return optimizer


class Reducer:
    """A copy or a pickle has fp32 state too, so it needs the wrappers as well."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Any = weakref.ref(optimizer)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        optimizer = self._optimizer()
        kind: Any = type(optimizer)
        make, args, *rest = kind.__reduce_ex__(optimizer, protocol)
        return wrapped_copy, (make, args), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return Reducer, (self._optimizer(),)


def wrapped_copy(make: Callable[..., Optimizer], args: tuple[Any, ...]) -> Optimizer:
    return _wrap(make(*args), trains=True)


@contextlib.contextmanager
def _method_call(optimizer: Optimizer, name: str, args: Any, kwargs: Any) -> Iterator[Any]:
    if name == "load_state_dict":
        is_wide = _has_wide_state(args[0] if args else kwargs.get("state_dict"))
        if is_wide:
            _wrap(optimizer, trains=True)
        yield _Masters() if is_wide else None
    elif optimizer in _in_fp32:
        widen_state(optimizer, lambda *_: None)
        with _one_tensor_at_a_time(optimizer) if name == "step" else contextlib.nullcontext():
            yield _Masters()
    else:
        yield None


def _has_wide_state(saved: Any) -> bool:
    leaves = _torch.pytree.tree_leaves(saved.get("state") if isinstance(saved, Mapping) else None)
    return any(isinstance(x, Tensor) and x.ndim and x.dtype == torch.float32 for x in leaves)


@contextlib.contextmanager
def _one_tensor_at_a_time(optimizer: Optimizer) -> Iterator[None]:
    """Torch's other forms sort the tensors by dtype in C++, which sees how they are stored."""
    groups = optimizer.param_groups if optimizer_methods.is_stock(optimizer) else []
    before: list[dict[str, Any]] = [
        {key: group[key] for key in ("foreach", "fused") if key in group} for group in groups
    ]
    for group, settings in zip(groups, before, strict=True):
        group.update(dict.fromkeys(settings, False))
    try:
        yield
    finally:
        for group, settings in zip(groups, before, strict=False):
            group.update(settings)


def _master_of(stored: Tensor) -> masters.Master | None:
    found = masters.of(stored) if has_memory(stored) else None
    # A gradient that rounds to zero would hide that it has been zeroed.
    is_weight = isinstance(stored, nn.Parameter) or stored.requires_grad
    return found if found and (is_weight or found.version == _torch.version(stored)) else None


class _Masters(optimizer_methods.Widening):
    def widen(self, stored: Tensor) -> Tensor:
        wide = stored.float()
        if master := _master_of(stored):
            with torch.no_grad():
                local = sharding.local_of(stored)
                sharding.local_of(wide).copy_(ir.follow(master.kept, local))
        return wide

    def write_back(self, stored: Tensor, wide: Tensor) -> None:
        master, new = _master_of(stored), sharding.local_of(wide).detach()
        if master and not master.kept.is_floating_point():
            masters.write(sharding.local_of(stored), master.kept, new)
        else:
            if master:
                # Where nothing has changed, a loaded master may still be waiting for its weight.
                old = ir.follow(master.kept, sharding.local_of(stored))
                master.kept.copy_(torch.where(new == old, master.kept, new))
            stored.copy_(wide)
        if master:
            masters.file(stored, master.kept, None, master.loaded_at)
        elif stored.requires_grad and has_memory(stored):
            with torch.inference_mode(False):
                masters.file(stored, new.detach().clone(), None)


def widen_state(optimizer: Optimizer, known: WideState) -> bool:
    """Turn the state of 16-bit parameters to fp32. True if anything changed.

    It gets back what `load_state_dict` has rounded away, as far as that is `known`.
    """
    changed, mended = False, set()
    for group in optimizer.param_groups:
        for parameter in filter(optimizer_methods.is_half, group["params"]):
            state = optimizer.state.get(parameter, {})
            for key, value in list(state.items()):
                if not optimizer_methods.is_half(value) or value.is_sparse:
                    continue
                if optimizer_methods.is_meant_narrow(optimizer, parameter, key):
                    continue
                narrow, wide = sharding.local_of(value), known(parameter, key)
                with torch.inference_mode(False):
                    if wide is not None and wide.shape == narrow.shape:
                        wide = ir.follow(wide.to(narrow.device), narrow)
                    elif (wide := _mended(narrow, key, state, group)) is not None:
                        mended.add(str(key))
                    else:
                        wide = narrow.float()
                changed, state[key] = True, sharding.in_place_of(value, wide)
    if mended:
        logger.warning(
            "amppass: the optimizer's %s came in float16, which cannot hold all of it, so the rest "
            "is estimated. For an exact resume, load the step's state dict too.",
            " and ".join(sorted(mended)),
        )
    return changed


def _mended(
    narrow: Tensor, key: Any, state: dict[Any, Any], group: dict[str, Any]
) -> Tensor | None:
    """fp16 state in fp32, with an estimate of what is out of fp16's range. None if nothing is.

    An optimizer divides by state that is never negative, such as a mean of squares. If that has
    been flushed to zero, the next update is thousands of times too large.
    """
    if narrow.dtype != torch.float16 or not narrow.ndim:
        return None
    steps, mean = float(state.get("step", torch.inf)), sharding.local_of(state.get("exp_avg"))
    has_mean = isinstance(mean, Tensor) and mean.shape == narrow.shape
    if not steps or not ("step" in state or narrow.any() or (has_mean and mean.any())):
        return None  # the constructor has made it
    wide = narrow.float().clamp(-_FP16.max, _FP16.max)
    is_lost = narrow < _FP16.smallest_normal
    if (narrow < 0).any() or key == "exp_avg" or not is_lost.any():
        return wide if narrow.isinf().any() else None
    if not (has_mean and "exp_avg_sq" in str(key) and "betas" in group):
        return wide + _FLUSHED * is_lost  # so no update is larger than it would have been
    # The square of the mean gradient is all of the mean square if the gradient is steady, and
    # about a twentieth if it is noise. This lies between, and keeps each update below `lr`.
    first, second = (1 - float(beta) ** steps for beta in group["betas"][:2])
    squares = (mean.float().abs().clamp(min=_FLUSHED) / first).square()
    is_lost = narrow == 0
    estimate = second * (squares + 4 * squares[is_lost].mean())
    return torch.where(is_lost, estimate.clamp(max=_FLUSHED), wide)
