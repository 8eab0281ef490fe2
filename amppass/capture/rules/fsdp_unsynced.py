"""The gradients that `fully_shard` holds back until a backward pass syncs.

Compiled calls keep them here, and FSDP keeps those of plain calls. Whichever kind of call comes
next takes over the other's.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from amppass._torch import sharding


class Unsynced(NamedTuple):
    """Of one group of parameters, by their place in it."""

    # Under `set_requires_gradient_sync(False)`: this rank's whole gradients.
    wholes: dict[int, Tensor]
    # Under `set_requires_all_reduce(False)`: its shards of the mean.
    shards: dict[int, Tensor]


_by_group: weakref.WeakKeyDictionary[Any, Unsynced] = weakref.WeakKeyDictionary()


def unsynced_of(group: Any) -> Unsynced:
    if group not in _by_group:
        _by_group[group] = Unsynced({}, {})
        setattr(group, sharding.FSDP_REDUCE, functools.partial(_reduce_plainly, group))
        setattr(group, sharding.FSDP_RESET, functools.partial(_reset, group))
    return _by_group[group]


def add_to(table: dict[int, Tensor], index: int, gradient: Tensor) -> None:
    table[index] = table[index] + gradient if index in table else gradient


def take_over(group: Any) -> bool:
    """Returns whether plain calls have left anything."""
    taken = sharding.fsdp_take_gradients(group)
    for index, gradient in taken:
        add_to(unsynced_of(group).wholes, index, gradient)
    return bool(taken)


def _reduce_plainly(group: Any, *args: Any) -> None:
    wholes, shards = _by_group[group]
    for index in sorted(wholes) if group.reduce_grads else ():
        sharding.fsdp_give_gradient(group, index, wholes.pop(index))
    for index in sorted(shards) if group.reduce_grads and group.all_reduce_grads else ():
        parameter = sharding.fsdp_parameter(group, index)
        grad = sharding.in_place_of(parameter, shards.pop(index))
        parameter.grad = grad if parameter.grad is None else parameter.grad + grad
    getattr(type(group), sharding.FSDP_REDUCE)(group, *args)


def _reset(group: Any) -> None:
    wholes, shards = _by_group[group]
    shards.clear()
    if sharding.fsdp_reset_drops_gradients(group):
        wholes.clear()
    getattr(type(group), sharding.FSDP_RESET)(group)
