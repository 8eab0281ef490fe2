"""Lets `torch.distributed.checkpoint` save and load a step's state dict whole.

Its planners make two assumptions that do not hold for a step, so they are wrapped.

1. A load reads the keys that the dict has already. But a new step does not know which masters, sums
   and repairs a checkpoint holds. So its dict is rebuilt from the checkpoint's table of contents.
2. A save takes all but DTensors to be the same on every rank. But each rank has its own open
   window. So that is saved under `window["ranks"]`, by rank.

Whatever is not a step's dict passes through unchanged.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from amppass._torch import sharding
from amppass.errors import AmpError
from amppass.runtime.owned_tensors import unnumbered

Path = tuple[str | int, ...]
# No dict but a step's has this key.
_MARK = "_hysteresis_tracker"
_OF_A_RANK = ("finite", "fits", "loss_sum")


@functools.cache
def wrap_planners() -> None:
    if not dist.is_available():
        return
    from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

    set_up_save, set_up_load = DefaultSavePlanner.set_up_planner, DefaultLoadPlanner.set_up_planner
    plan_load = DefaultLoadPlanner.create_local_plan

    @functools.wraps(set_up_save)
    def before_save(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        if self.flatten_state_dict and dist.is_initialized() and dist.get_world_size() > 1:
            state_dict = _with_windows_by_rank(state_dict)
        set_up_save(self, state_dict, *args, **kwargs)

    @functools.wraps(set_up_load)
    def before_load(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kw: Any
    ) -> None:
        if self.flatten_state_dict and metadata and isinstance(metadata.planner_data, Mapping):
            _make_room(state_dict, metadata)
        set_up_load(self, state_dict, metadata, *args, **kw)

    @functools.wraps(plan_load)
    def before_plan(self: Any) -> Any:
        if self.metadata:
            _require_whole(self.state_dict, self.metadata.state_dict_metadata)
        return plan_load(self)

    DefaultSavePlanner.set_up_planner = before_save  # type: ignore[method-assign]
    DefaultLoadPlanner.set_up_planner = before_load  # type: ignore[method-assign]
    DefaultLoadPlanner.create_local_plan = before_plan  # type: ignore[method-assign]


def _is_step(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value and "format_version" in value


def _nested(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The value and all that it holds, with the paths that a planner gives them."""
    yield path, value
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _nested(each, (*path, str(key)))
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _nested(each, (*path, index))


def _this_rank() -> str:
    is_one_of_many = dist.is_available() and dist.is_initialized()
    return f"{dist.get_rank()} of {dist.get_world_size()}" if is_one_of_many else "0 of 1"


def _with_windows_by_rank(value: Any) -> Any:
    """The dict that was passed in stays as it is."""
    if not any(_is_step(each) and each["window"]["position"] for _, each in _nested(value)):
        return value
    if isinstance(value, list):
        return list(map(_with_windows_by_rank, value))
    if not _is_step(value):
        return {key: _with_windows_by_rank(each) for key, each in value.items()}
    window, sums = dict(value["window"]), value["window"]["sums"]
    window["sums"] = {name: total for name, total in sums.items() if sharding.is_dtensor(total)}
    own = {key: window.pop(key) for key in _OF_A_RANK if key in window}
    own["sums"] = {name: total for name, total in sums.items() if name not in window["sums"]}
    return value | {"window": window | {"ranks": {_this_rank(): own}}}


def _ranks_to_read(saved: Collection[Any], have_sums: bool) -> Collection[Any]:
    if _this_rank() in saved:
        return [_this_rank()]
    if have_sums and len(saved) > 1:
        raise AmpError(
            f"This checkpoint was saved inside a window, of which each of {len(saved)} ranks holds "
            "its own part. Load it on that many ranks. To change their number, call flush() there "
            "and save again."
        )
    return saved


def as_state_dict(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """An ordinary state dict, from one that may have come out of a checkpoint.

    There an empty table leaves no key, and a window may be filed by rank.
    """
    if not isinstance(window := saved.get("window"), Mapping):
        return saved
    window = dict(window)
    if "sums" not in window or window.get("position"):
        saved = {"masters": {}, **saved}
    window.setdefault("sums", {})
    ranks = window.get("ranks")
    if ranks and isinstance(ranks, Mapping) and all(map(_is_part, ranks.values())):
        have_sums = any(each.get("sums") for each in window.pop("ranks").values())
        parts = [ranks[rank] for rank in _ranks_to_read(ranks, have_sums)]
        window |= {key: all(part[key] for part in parts) for key in ("finite", "fits")}
        window["loss_sum"] = sum(part["loss_sum"] for part in parts) / len(parts)
        window["sums"] = {**window["sums"], **parts[0].get("sums", {})}
    return {**saved, "window": window}


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in _OF_A_RANK)


def _make_room(state_dict: Any, metadata: Any) -> None:
    """Give each step's dict the keys that the checkpoint has for it, and no others."""
    found = list(_nested(state_dict))
    if not (steps := [(path, each) for path, each in found if _is_step(each)]):
        return
    layouts = _Layouts([(path, each) for path, each in found if isinstance(each, Tensor)])
    for root, step in steps:
        stored = {
            path[len(root) :]: metadata.state_dict_metadata[key]
            for key, path in metadata.planner_data.items()
            if path[: len(root)] == root and len(path) > len(root)
        }
        if not stored:  # the planner says what is missing
            continue
        of_ranks = [path for path in stored if path[:2] == ("window", "ranks")]
        have_sums = any(path[3] == "sums" for path in of_ranks)
        ranks = _ranks_to_read({path[2] for path in of_ranks}, have_sums)
        step.clear()
        if ("format_version",) in stored:
            step.update(masters={}, window={"sums": {}})
        for path, entry in stored.items():
            is_own = path[:2] == ("window", "ranks")
            if not is_own or path[2] in ranks:
                _put(step, path, _empty(entry, None if is_own else layouts, str(path[-1])))


def _put(holder: Any, path: Path, value: Any) -> None:
    key, rest = path[0], path[1:]
    if isinstance(key, int):
        holder += [None] * (key + 1 - len(holder))
    else:
        holder.setdefault(key, None)
    if holder[key] is None:
        holder[key] = value if not rest else [] if isinstance(rest[0], int) else {}
    if rest:
        _put(holder[key], rest, value)


class _Layouts:
    """The tensors of a load, such as the model's. They show how a master or a sum is sharded."""

    def __init__(self, tensors: list[tuple[Path, Tensor]]) -> None:
        self._by_shape: dict[torch.Size, list[tuple[list[str], Tensor]]] = {}
        for path, tensor in tensors if any(sharding.is_dtensor(x) for _, x in tensors) else ():
            words = ".".join(map(str, path)).split(".")
            self._by_shape.setdefault(tensor.shape, []).append((words[::-1], tensor))

    def like(self, name: str, shape: torch.Size) -> Any:
        """The DTensor of this shape whose name ends most like this one, unless that is in doubt."""
        words = unnumbered(name.partition("#")[0]).split(".")[::-1]
        scored = [
            # An optimizer's state has one word more than its parameter.
            (max(_in_common(other, own) for own in (words, words[1:])), tensor)
            for other, tensor in self._by_shape.get(shape, ())
        ]
        most = max((score for score, _ in scored), default=0)
        best = [tensor for score, tensor in scored if score == most > 0]
        if not all(map(sharding.is_dtensor, best)):
            return None
        return best[0] if len({(x.device_mesh, x.placements) for x in best}) == 1 else None  # type: ignore[attr-defined]


def _in_common(first: list[str], second: list[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))


def _empty(entry: Any, layouts: _Layouts | None, name: str) -> Tensor | None:
    """What an entry is read into. One that is read whole is sharded once its model is known."""
    if not hasattr(entry, "properties"):  # a pickled value
        return None
    like, dtype = layouts.like(name, entry.size) if layouts else None, entry.properties.dtype
    if like is None:
        return torch.empty(entry.size, dtype=dtype, device="cpu")
    return sharding.in_place_of(like, torch.empty_like(sharding.local_of(like), dtype=dtype))


def _require_whole(wanted: Mapping[str, Any], stored: Collection[str]) -> None:
    """A subclass may have set itself up without the method that makes room."""
    for root in (key.removesuffix(_MARK) for key in wanted if str(key).endswith(_MARK)):
        tables = tuple(root + table for table in ("masters.", "window.sums.", "repairs."))
        if lost := [key for key in stored if key.startswith(tables) and key not in wanted]:
            raise AmpError(
                f"This load would leave out a part of the step's state, such as {lost[0]}. Have "
                "your planner's set_up_planner call that of DefaultLoadPlanner, with a dict whose "
                "keys are those of the checkpoint."
            )
