"""Keeps the fp32 form of compact state off the device, when an optimizer is saved or loaded."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amppass import _torch, ir
from amppass._torch import sharding
from amppass.ir.compact_tensor import Parts

_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def hook(optimizer: Optimizer) -> None:
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_after_save, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_before_load)


def _after_save(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = _torch.pytree.tree_map_only(Tensor, _decoded, saved["state"])


def _decoded(value: Tensor) -> Tensor:
    """A shard stays on the device of its mesh."""
    if type(local := sharding.local_of(value)) is not ir.CompactTensor:
        return value
    return sharding.in_place_of(value, local.decoded("cpu" if local is value else None))


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Torch moves each tensor to its parameter's device, unless it seems to be there already."""

    def waiting(value: Any, device: Any) -> Any:
        waits = type(value) is Tensor and value.device != device and ir.is_compactable(value)
        return ir.CompactTensor(Parts(value.detach().clone()), value, device) if waits else value

    keys, held = (
        [each for group in groups for each in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    saved["state"] = dict(saved["state"])
    for key, parameter in zip(keys, held, strict=False):  # torch says so if they differ
        if isinstance(state := saved["state"].get(key), dict):
            saved["state"][key] = {name: waiting(x, parameter.device) for name, x in state.items()}
