"""Ops and torch functions that are recorded as other torch calls, or that are refused."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Handler, active_rules, cannot_follow
from amppass.capture.recording import cannot_hold, overrides_functions
from amppass.ir import aten, grouped_mm

# The modes of cuDNN's grid sampler: bilinear, zeros beyond the border, and aligned corners.
_SAMPLING = (0, 0, True)


def _gru_cell(
    of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The new state, and what the derivative needs."""
    if biases and biases[0] is not None:
        of_input, of_state = of_input + biases[0], of_state + biases[1]  # type: ignore[operator]
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = of_input.chunk(3, 1), of_state.chunk(3, 1)
    reset, keep = (x_reset + h_reset).sigmoid(), (x_keep + h_keep).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return new + keep * (state - new), torch.cat([reset, keep, new, state, h_new], 1)


def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, state, h_new = saved.chunk(5, 1)
    of_new = aten.tanh_backward(grad * (1 - keep), new)
    of_keep = aten.sigmoid_backward(grad * (state - new), keep)
    of_reset = aten.sigmoid_backward(of_new * h_new, reset)
    gates = [torch.cat([of_reset, of_keep, last], 1) for last in (of_new, of_new * reset)]
    return *gates, grad * keep, *(each.sum(0) if has_bias else None for each in gates)


def _grid_sampler_backward(image: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, image, grid, *_SAMPLING, [True, True])


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, dtype: Any = None) -> Any:
    if bias is not None or dtype not in (None, a.dtype):
        raise RuntimeError("grouped_mm takes no bias, and its result has the dtype of its operands")
    return aten.bmm(a, b) if offs is None else grouped_mm(a, b, offs)


def _one_hot(func: Any, tensor: Tensor, num_classes: Any = -1) -> Tensor:
    """On a fake tensor it does not check the range of the labels, so a lookup does."""
    labels = tensor.detach()
    if labels.dtype == torch.int64 and num_classes > 0:
        classes = torch.arange(num_classes, device=labels.device)
        labels = classes.index_select(0, labels.flatten()).view(labels.shape)
    return func(labels, num_classes)


def _branch(_: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _as_subclass(_: Any, tensor: Tensor, kind: type) -> Tensor:
    """A fake tensor has to keep its own class."""
    if overrides_functions(kind):
        cannot_hold(kind)
    with _torch.DisableTorchFunctionSubclass():
        return aten.alias(tensor)


def _keeping_class(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    rules = active_rules()
    assert rules
    if overrides_functions(type(tensor)) and not tensor.requires_grad:
        return rules.opaque.compute(func, (tensor, *args), kwargs)
    return func(tensor, *args, **kwargs)


def on_real_kernel(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The handler for a function that fake tensors cannot go through."""
    rules = active_rules()
    assert rules
    return rules.run_function(func, args, kwargs)


def _leaves_torch(*args: Any, **kwargs: Any) -> Any:
    cannot_follow(
        "The step converts a tensor to an array in code that amppass cannot see into.",
        "Call .numpy() on the tensor first.",
    )


# By ATen overload.
OPS: dict[Any, Handler] = {
    aten._grouped_mm.default: _grouped_mm,
    # These have no fake kernel, and only CUDA picks them.
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.cudnn_grid_sampler.default: lambda *args: aten.grid_sampler_2d(*args, *_SAMPLING),
    aten.cudnn_grid_sampler_backward.default: _grid_sampler_backward,
    # `flatten_parameters` only moves the weights in memory, and the graph gathers them anyway.
    aten._cudnn_rnn_flatten_weight.default: lambda weights, *_: weights[0].new_empty(0),
}
# By torch function. A handler gets the function itself before its arguments.
FUNCTIONS: dict[Any, Handler] = {
    F.one_hot: _one_hot,
    Tensor.__deepcopy__: lambda _, x, memo: x.detach().clone().requires_grad_(x.requires_grad),
}
FUNCTIONS |= dict.fromkeys((Tensor.__array__, Tensor.__dlpack__), _leaves_torch)
FUNCTIONS |= dict.fromkeys((Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.clone), _keeping_class)
# These read the lengths of the sequences in C++.
FUNCTIONS |= dict.fromkeys(_torch.PACKING_FUNCTIONS, on_real_kernel)
# By module and name, for functions that `__torch_function__` does not see.
PATCHES: dict[tuple[Any, str], Handler] = {
    (torch, "cond"): _branch,
    (Tensor, "as_subclass"): _as_subclass,
}
PATCHES |= {
    (torch.nested, name): on_real_kernel
    for name in ("nested_tensor", "as_nested_tensor", "nested_tensor_from_jagged", "narrow")
}
