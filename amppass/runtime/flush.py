"""The arguments of a window's last call, with which `step.flush()` finds the update."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any

from torch import Tensor

from amppass import _torch
from amppass.capture import Request

# A longer container is no batch, and copying it would slow every call.
_MOST_ITEMS = 64
_PLAIN = (type(None), bool, int, float, str)


class KeptCall:
    def __init__(self, request: Request) -> None:
        """Made before the call, which may take items out of a batch, as `batch.pop("labels")`."""
        self._request = request
        self._before = {
            id(value): copy.copy(value)
            for value in (*request.args, *request.kwargs.values())
            if isinstance(value, (dict, list, UserDict)) and len(value) <= _MOST_ITEMS
        }

    def request(self) -> Request:
        def whole(value: Any) -> Any:
            before = self._before.get(id(value))
            return copy.copy(before) if before and _has_lost_items(value, before) else value

        args, kwargs = self._request.args, self._request.kwargs
        kwargs = {key: whole(x) for key, x in kwargs.items()}
        return Request(tuple(map(whole, args)), kwargs, journal=self._request.journal)

    def portable(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments and keywords for a copy of the step. None unless they are mere data."""
        request = self.request()
        given = request.args, request.kwargs
        for leaf in _torch.pytree.tree_leaves(given):
            if type(leaf) not in _PLAIN and (type(leaf) is not Tensor or leaf.requires_grad):
                return None
        # Cloned, or a slice would take its whole data set along.
        return _torch.pytree.tree_map_only(Tensor, Tensor.clone, given)


def _has_lost_items(now: Any, before: Any) -> bool:
    return len(now) < len(before) if isinstance(now, list) else not before.keys() <= now.keys()
