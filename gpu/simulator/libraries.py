"""Computes on the CPU what ATen has a kernel for on CUDA alone, or computes slowly in 16 bits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from amppass import _torch
from gpu.simulator import running_card

aten = torch.ops.aten
RNNS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def host_kernel(op: Any) -> Callable[..., Any]:
    name = op._opname
    if name.startswith("_scaled_dot_product"):
        return functools.partial(
            _by_name, _attention_backward if "backward" in name else _attention, op
        )
    if name == "_scaled_mm":
        return _scaled_mm
    if name == "embedding_dense_backward":
        return _embedding_backward
    if name in _BY_NAME:
        return functools.partial(_by_name, _BY_NAME[name], op)
    if name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm") or "convolution" in name:
        return functools.partial(_in_fp32, op)
    return op


def _widened(values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.itemsize == 2 else x, values)


def _in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("out", None)
    operands = (arg for arg in _widened(args) if not isinstance(arg, torch.dtype))
    return op.overloadpacket(*operands, **kwargs)


def _scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *_: Any, **__: Any
) -> Tensor:
    return a.float() @ b.float() * a_scales * b_scales


def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, *rest: Any) -> Any:
    """The CPU's kernel passes over such an index, and CUDA's writes beside the table."""
    if (((indices < 0) | (indices >= rows)) & (indices != padding)).any():
        raise IndexError("index out of range")
    return aten.embedding_dense_backward(grad, indices, rows, padding, *rest)


def _by_name(function: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    given = defaults | dict(zip(defaults, _widened(args), strict=False)) | kwargs
    return function(op=op, **given)


def _scores(query: Tensor, key: Tensor, is_causal: bool, scale: Any, **rest: Any) -> Tensor:
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if rest.get("attn_bias") is not None:
        scores = scores + rest["attn_bias"]
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores


def _attend(seed: int, value: Tensor, dropout_p: float, **rest: Any) -> Tensor:
    """A row that is all -inf gives zeros. Torch relies on that with cuDNN too (pytorch#177868)."""
    weights = aten._safe_softmax(_scores(**rest), -1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
    value = value.repeat_interleave(weights.shape[1] // value.shape[1], 1)
    return weights * kept / (1 - dropout_p) @ value


def _attention(op: Any, **given: Any) -> list[Any]:
    """The seed of the dropout reaches the backward in the result that a real kernel uses."""
    seed = int(torch.randint(2**31, ())) if given["dropout_p"] else 0
    state = torch.tensor([seed, 0] if "flash" in op._opname else seed)
    seeds = ("philox_seed", "rng_state")
    results = [state if result.name in seeds else None for result in op._schema.returns]
    return [_attend(seed, **given), *results[1:]]


def _attention_backward(philox_seed: Tensor, **given: Any) -> Any:
    seed = philox_seed.flatten().tolist()[0] if given["dropout_p"] else 0
    grad = given.get("grad_out", given.get("grad_out_"))
    with _torch.autograd_restored():
        qkv = {name: given[name].detach().requires_grad_() for name in ("query", "key", "value")}
        of_q, *rest = torch.autograd.grad(_attend(seed, **given | qkv), list(qkv.values()), grad)
    return of_q.masked_fill(_overflowing_rows(**given), math.nan), *rest


def _packed_mask(cum_seq_q: Tensor, query: Tensor, **given: Any) -> Tensor:
    """What sequences that lie one behind another see, as if they were a single one."""
    places = torch.arange(len(query))
    if cum_seq_q[-1] != len(query) or cum_seq_q.diff().max() > given["max_q"]:
        raise IndexError("the flash kernel would leave some rows unwritten")
    sequences, ahead = torch.bucketize(places, cum_seq_q, right=True), places - places[:, None]
    is_seen = sequences == sequences[:, None]
    for distances, side in ((-ahead, "left"), (ahead, "right")):
        if (most := given[f"window_size_{side}"]) is not None and most >= 0:
            is_seen &= distances <= most
    return torch.where(is_seen, 0.0, -math.inf)


def _as_one_sequence(given: dict[str, Any]) -> dict[str, Any]:
    names = given.keys() & {"query", "key", "value", "grad_out"}
    moved = {name: given[name].transpose(0, 1)[None] for name in names}
    return given | moved | {"attn_bias": _packed_mask(**given)}


def _packed_attention(**given: Any) -> list[Any]:
    out, *rest = _attention(**_as_one_sequence(given))
    return [out[0].transpose(0, 1), *rest]


def _packed_attention_backward(rng_state: Tensor, **given: Any) -> list[Any]:
    gradients = _attention_backward(rng_state, **_as_one_sequence(given))
    return [each[0].transpose(0, 1) for each in gradients]


def _overflowing_rows(op: Any, **given: Any) -> Tensor:
    """Where cuDNN gives NaN for the gradient of a query on an H100 (pytorch/pytorch#196678).

    Under a mask, it scores the missing half of a last tile of 128 keys as 0, and not as -inf.
    """
    has_half_a_tile = given.get("attn_bias") is not None and given["key"].shape[2] % 128 == 64
    if not ("cudnn" in op._opname and running_card().major == 9 and has_half_a_tile):
        return torch.tensor(False)
    return (-_scores(**given).logsumexp(-1, keepdim=True)).exp().isinf()


def rnn(op: Any, *args: Any) -> Any:
    """Torch calls cuDNN from inside these ops, so each is replaced as a whole."""
    results = op(*tree_map_only(Tensor, lambda x: x.cpu().float(), args))
    return tuple(result.to(args[0]) for result in results)


def _batch_norm(op: Any, **given: Any) -> Any:
    return aten.native_batch_norm(*given.values())


def _batch_norm_backward(op: Any, input: Tensor, grad_output: Tensor, **given: Any) -> Any:
    *statistics, epsilon, _ = given.values()
    return aten.native_batch_norm_backward(grad_output, input, *statistics, True, epsilon, [1] * 3)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _packed_attention,
    "_flash_attention_backward": _packed_attention_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_cudnn_rnn_flatten_weight": lambda **_: None,
}
