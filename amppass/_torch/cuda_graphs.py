"""Releases the CUDA graphs that hold a process group's collectives, before the group ends.

NCCL waits for that when it shuts down, so `destroy_process_group` would hang (pytorch#115388).
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

# By the name of a group, the nodes of Inductor's tree of CUDA graphs that use it.
_holders: dict[str, weakref.WeakSet[Any]] = collections.defaultdict(weakref.WeakSet)


def release_last_graph_with(groups: Iterable[str], device: torch.device) -> None:
    """Call this after a run, while its outputs are alive."""
    from torch._inductor.cudagraph_trees import get_manager

    _watch_shutdowns()
    node = getattr(get_manager(device.index, create_if_none_exists=False), "current_node", None)
    while getattr(node, "graph", None):  # a warm-up has none
        for group in groups:
            _holders[group].add(node)
        node = node.parent  # type: ignore[union-attr]


@functools.cache
def _watch_shutdowns() -> None:
    """Torch has no hook for the end of a group."""
    kind: Any = torch.distributed.ProcessGroup
    shutdown = kind.shutdown

    def release_and_shut_down(group: Any) -> None:
        for node in _holders.pop(group.group_name, ()):
            torch.cuda.synchronize(node.device)
            if node.graph:
                node.graph.reset()
        shutdown(group)

    kind.shutdown = release_and_shut_down
