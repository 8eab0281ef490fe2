"""The tensors that a step keeps beside the user's: master weights, and a window's sums."""

from __future__ import annotations

import collections
import dataclasses
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amppass import _torch, ir
from amppass._torch import sharding
from amppass.capture.base import ByHome, Home, WeakHome, free_name, has_memory, memory_of
from amppass.capture.state import Lasting
from amppass.errors import AmpError
from amppass.runtime import masters, optimizers


@dataclasses.dataclass(eq=False)
class _Known:
    """A tensor that a call of this step has reached."""

    name: str
    find: WeakHome
    met_at: int
    # Of the slots that have come to hold one tensor, the lowest here gives it its name.
    rank: tuple[int, int] = (0, 0)
    # By key: its optimizer's state in fp32, which `Optimizer.load_state_dict` would narrow.
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # The same from a state dict, until training goes on.
    loaded_state: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def home(self) -> Home:
        return self.find()


def _laid_out(value: Tensor, like: Tensor) -> Tensor:
    """A copy of `value`, with the dtype, device and strides of `like`."""
    with torch.inference_mode(False):
        made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return made.copy_(value.detach())


def _copy(value: Tensor, device: torch.device | None = None) -> Tensor:
    with torch.inference_mode(False):
        return value.detach().to(device, copy=True)


def _kind(value: Tensor) -> tuple[object, ...]:
    return value.stride(), value.device, value.dtype


def _rounds_to(wide: Tensor, stored: Tensor) -> bool:
    return torch.equal(wide.to(stored), stored)


class OwnedTensors:
    def __init__(self) -> None:
        self._known = ByHome[_Known]()
        self._latest: weakref.WeakValueDictionary[str, _Known] = weakref.WeakValueDictionary()
        # The shapes that each name has stood for.
        self.shapes: dict[str, set[torch.Size]] = {}
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.sums: dict[str, Tensor] = {}
        # By name: how a DTensor is laid out over the ranks. What is kept here is this rank's part.
        self.specs: dict[str, Any] = {}
        # Wide copies from a state dict, which wait for a call to find their tensors.
        self._loaded: dict[str, Tensor] = {}
        self._loaded_at = 0
        # Where they have been put ahead of that call.
        self._lent = ByHome[None]()
        # The names that stand for several tensors in that dict.
        self._twins: set[str] = set()
        # No call has followed the last load, or no call that trains has followed the last meeting.
        self.awaits_call = self._is_unsettled = False

    @property
    def knows_a_model(self) -> bool:
        return bool(self._latest)

    def meet(self, lasting: Lasting, fetched: Sequence[Any]) -> None:
        """Learn which tensors and optimizers a call works on."""
        self.specs |= lasting.specs
        now = next(masters.clock)
        for position, (name, home) in enumerate(lasting.homes(fetched).items()):
            if (stored := home.tensor()) is None:
                continue
            self.shapes.setdefault(name, set()).add(stored.shape)
            # Any number of models may share a variable. Other state has a name to itself.
            is_shared = home.is_slot or fetched[lasting.tensors[name][0]].requires_grad
            self._enrol(name, home, is_shared)
            if known := self._known.get(home):
                known.rank = -now, position
            if home.is_slot:
                self._hand_down(home, stored)
        for optimizer in lasting.optimizers(fetched):
            self._optimizers.pop(optimizer, None)
            self._optimizers[optimizer] = None  # the latest comes last
            optimizers.attend(optimizer, trains=True)
        self._is_unsettled = True

    def _enrol(self, name: str, home: Home, is_shared: bool) -> None:
        known = self._known.get(home) or _Known(name, WeakHome(home), next(masters.clock))
        rival = self._latest.get(name, known)
        held, own = None if rival is known else rival.home.tensor(), home.tensor()
        is_same = held is not None and own is not None and memory_of(held) == memory_of(own)
        if is_same and rival.home.is_slot:  # another way to the same tensor
            return
        if held is not None and not rival.home.is_slot and (is_same or not is_shared):
            known.state, known.loaded_state = rival.state, rival.loaded_state
            self._known.discard(rival.home)
        self._known.set(home, known)
        known.name, self._latest[name] = name, known

    def _hand_down(self, slot: Home, stored: Tensor) -> None:
        """A tensor that takes another's slot gets its master, as if it had been copied in."""
        if stored.dtype not in ir.HALF_DTYPES:
            masters.table.discard(slot)
        elif own := masters.table.get(memory_of(stored)):
            masters.table.set(slot, own)
        elif (left := masters.table.get(slot)) and left.kept.shape == stored.shape:
            masters.file(stored, _copy(left.kept, stored.device), slot, left.loaded_at)

    def _slot_of(self, name: str | None, stored: Tensor) -> Home | None:
        home = self._latest[name].home if name and name in self._latest else None
        held = home.tensor() if home and home.is_slot else None
        return home if held is not None and memory_of(held) == memory_of(stored) else None

    def master(self, stored: Tensor, like: Tensor, is_grad: bool) -> Tensor | None:
        """None if it has to be made."""
        found = masters.table.get(memory_of(stored))
        # A tiny gradient rounds to zero, so the comparison in the graph would miss a zero_().
        if found is None or (is_grad and found.version != _torch.version(stored)):
            return None
        return found.kept if _kind(found.kept) == _kind(like) else None

    def make_master(self, name: str, stored: Tensor, like: Tensor, is_grad: bool) -> Tensor:
        found = None if is_grad else masters.table.get(memory_of(stored))
        start = stored if like.is_floating_point() else torch.zeros(())
        kept = _laid_out(masters.in_form(found.kept, stored, like.dtype) if found else start, like)
        masters.file(stored, kept, self._slot_of(name, stored), found.loaded_at if found else 0)
        return kept

    def peek(self, name: str, stored: Tensor, like: Tensor) -> Tensor:
        """The master that a call would use. Nothing changes."""
        slot = self._slot_of(name, stored)
        found = masters.table.get(memory_of(stored)) or (slot and masters.table.get(slot))
        kept = self._loaded.get(name, found.kept if found else None)
        if kept is not None and kept.shape == stored.shape:
            return kept.to(stored.device)
        if like.is_floating_point():
            return stored.detach().float()
        return stored.new_zeros((), dtype=like.dtype).expand_as(stored)

    def note_written(self, grad: Tensor) -> None:
        if found := masters.table.get(memory_of(grad)):
            masters.file(grad, found.kept, None)

    def note_assigned(self, name: str | None, new: Tensor, wide: Tensor) -> None:
        """A tensor that the step has assigned takes over the name of the old one."""
        slot = self._slot_of(name, new)
        masters.file(new, wide, slot)
        if name and not slot and not (name in self._latest and self._latest[name].home.is_slot):
            self._enrol(name, memory_of(new), is_shared=False)

    def sum(self, name: str, like: Tensor, is_open: bool) -> Tensor:
        found = self.sums.get(name)
        if found is not None and found.shape != like.shape:
            if is_open:
                raise AmpError(
                    f"The open window holds a gradient of the shape {list(found.shape)} for "
                    f"{name}, which is now {list(like.shape)}. Call flush() before you change "
                    "the model."
                )
            found = None
        if found is None or _kind(found) != _kind(like):
            self.sums[name] = _laid_out(torch.zeros(()) if found is None else found, like)
        return self.sums[name]

    def _tensors(self) -> Iterator[tuple[_Known, Tensor]]:
        """Those that still exist, in the order in which they were first met."""
        found: dict[Any, tuple[_Known, Tensor]] = {}
        for home, known in sorted(self._known.items(), key=lambda item: item[1].rank):
            if (stored := home.tensor()) is not None:
                found.setdefault(memory_of(stored) if home.is_slot else known, (known, stored))
        yield from sorted(found.values(), key=lambda each: each[0].met_at)

    def gradients(self) -> Iterator[Tensor]:
        slots = (known.home for known, _ in self._tensors() if known.home.is_slot)
        held = (getattr(slot.anchor, slot.place[1]) for slot in slots)
        return (each.grad for each in held if each.is_leaf and each.grad is not None)

    def wide_copies(self) -> dict[str, Tensor]:
        """What the 16-bit tensors hold in full, by name."""
        if self.awaits_call:
            return {name: _copy(wide) for name, wide in self._loaded.items()}
        copies: dict[str, Tensor] = {}
        self._note_optimizer_state()
        for known, stored in self._tensors():
            found = masters.table.get(memory_of(stored)) or masters.table.get(known.home)
            if found and stored.dtype in ir.HALF_DTYPES and found.kept.shape == stored.shape:
                name = free_name(known.name, copies)
                # The device may have no room for what it keeps short. A shard must stay there.
                host = None if known.name in self.specs else torch.device("cpu")
                whole = ir.follow(found.kept.to(stored.device), stored.detach())
                copies[name] = whole.to(None if found.kept.is_floating_point() else host)
                for key, wide in (known.state | known.loaded_state).items():
                    is_compact = type(wide) is ir.CompactTensor
                    copies[f"{name}.{key}"] = _copy(wide, host if is_compact else None)
        # What still waits for its model gives up the plain name, and its optimizer state follows.
        names: dict[str, str] = {}
        for name in sorted(self._loaded, key=len):
            owner, _, key = name.rpartition(".")
            wanted = f"{names[owner]}.{key}" if owner in names else unnumbered(name)
            names[name] = free_name(wanted, copies)
            copies[names[name]] = _copy(self._loaded[name])
        return copies

    def as_saved(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What belongs to a DTensor becomes one, so that it loads at another number of ranks."""

        def saved(name: str, local: Tensor) -> Tensor:
            spec = spec_for(name, self.specs)
            return sharding.distributed(local, spec) if spec and local.ndim == spec.ndim else local

        return {name: saved(name, local) for name, local in tensors.items()}

    def _as_kept(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.specs |= {n: sharding.spec_of(x) for n, x in tensors.items() if sharding.is_dtensor(x)}
        return {name: _copy(sharding.local_of(x)) for name, x in tensors.items()}

    def load(self, wide_copies: Mapping[str, Tensor], sums: Mapping[str, Tensor]) -> None:
        self._loaded = self._as_kept(wide_copies)
        self._twins = {unnumbered(name) for name in wide_copies if "@" in name}
        self._loaded_at, self.awaits_call = next(masters.clock), True
        self.sums = self._as_kept(sums)
        for home, _ in self._lent.items():
            masters.table.discard(home)
        self._lent = ByHome[None]()
        # At once, since another step may be the next to use these weights.
        for known, stored in self._tensors():
            known.state, known.loaded_state = {}, {}
            masters.table.discard(known.home)
            masters.table.discard(memory_of(stored))
            wide = None if known.name in self._twins else self._loaded.get(known.name)
            if wide is not None and self._latest.get(known.name) is known:
                self._adopt(known.home, stored, wide)

    def lend_loaded(self, tensors: Mapping[str, Tensor], visible: Sequence[Optimizer]) -> None:
        """An optimizer's methods may need what has been loaded, before a call has matched it."""
        names = {}
        for name, tensor in tensors.items():
            if name in self._loaded and name not in self._twins and has_memory(tensor):
                names[home := memory_of(tensor)] = name
                if name not in self._latest:
                    self._adopt(None, sharding.local_of(tensor), self._loaded[name])
                    self._lent.set(home, None)

        def loaded(parameter: Tensor, key: Any) -> Tensor | None:
            return self._loaded.get(f"{names.get(memory_of(parameter))}.{key}")

        for optimizer in visible:
            held = (p for group in optimizer.param_groups for p in group["params"])
            if any(has_memory(p) and memory_of(p) in names for p in held):
                optimizers.attend(optimizer, trains=True)
                optimizers.widen_state(optimizer, loaded)

    def _adopt(self, home: Home | None, stored: Tensor, wide: Tensor) -> None:
        found = masters.table.get(memory_of(stored))
        # Another step may have loaded this master since, and trained on from it.
        is_newer = found is not None and found.loaded_at > self._loaded_at
        if stored.dtype in ir.HALF_DTYPES and wide.shape == stored.shape and not is_newer:
            masters.file(stored, _copy(wide), home, next(masters.clock))

    def adopt_loaded(self) -> None:
        """Those for a model that no call has reached yet go on waiting."""
        self.awaits_call, self._lent = False, ByHome[None]()
        if not self._loaded:
            return
        by_owner = collections.defaultdict(list)
        for name in self._loaded:
            by_owner[name.rpartition(".")[0]].append(name)
        for known, stored, name in self._matches():
            self._adopt(known.home, stored, self._loaded.pop(name))
            known.loaded_state = {
                each.rpartition(".")[2]: self._loaded.pop(each)
                for each in by_owner[name]
                if each in self._loaded and each not in self.shapes
            }
        self._restore_widened_state()

    def _restore_widened_state(self) -> None:
        """It may have been widened before it was matched. Torch never rounds a step count."""
        for known, parameter, state, key in self._optimizer_state():
            wide = known.loaded_state.get(key) if known and key != "step" else None
            value = sharding.local_of(state[key])
            is_wide = wide is not None and value.dtype == wide.dtype and has_memory(value)
            if wide is not None and is_wide and _rounds_to(wide, value.to(parameter.dtype)):
                value.copy_(wide)

    def _matches(self) -> Iterator[tuple[_Known, Tensor, str]]:
        """Models that share a variable are numbered by call order, so there the values decide."""
        twins, equal = collections.defaultdict(list), {}
        for name in self._loaded:
            twins[unnumbered(name)].append(name)
        tensors = list(self._tensors())
        for known, stored in tensors:
            plain = unnumbered(known.name)
            if plain in self._twins:
                equal[known] = [n for n in twins[plain] if _rounds_to(self._loaded[n], stored)]
        # A tensor that has hardly moved equals several. It goes with the rest of its model.
        votes = collections.Counter(
            name.partition("@")[2] for names in equal.values() for name in names
        )
        for known, stored in tensors:
            is_latest = self._latest.get(known.name) is known
            names = [n for n in equal.get(known, [known.name] * is_latest) if n in self._loaded]
            if names:
                yield known, stored, max(names, key=lambda name: votes[name.partition("@")[2]])

    def _by_memory(self) -> dict[Home, _Known]:
        return {memory_of(stored): known for known, stored in self._tensors()}

    def _optimizer_state(self) -> Iterator[tuple[_Known | None, Tensor, dict[Any, Any], Any]]:
        """Each dense tensor in an optimizer's state, with the record of a 16-bit parameter."""
        records = self._by_memory()
        for optimizer in list(self._optimizers):
            for parameter, state in optimizer.state.items():
                if not isinstance(parameter, Tensor):
                    continue
                is_half = has_memory(parameter) and parameter.dtype in ir.HALF_DTYPES
                known = records.get(memory_of(parameter)) if is_half else None
                for key, value in state.items():
                    if has_memory(value) or type(sharding.local_of(value)) is ir.CompactTensor:
                        yield known, parameter, state, key

    def _note_optimizer_state(self) -> None:
        for known, _, state, key in () if self.awaits_call else self._optimizer_state():
            if known and state[key].dtype == torch.float32:
                known.state[str(key)] = sharding.local_of(state[key])

    def prepare_optimizers(self) -> bool:
        """Put optimizer state into the form that the graph needs. True if anything changed.

        A step count goes to its parameter's device, where the skip is decided. The state of a
        16-bit parameter becomes fp32, and gets back what `load_state_dict` has rounded away.
        """
        records = self._by_memory()

        def wide_state(parameter: Tensor, key: Any) -> Tensor | None:
            known = records.get(memory_of(parameter)) if has_memory(parameter) else None
            return (known.state | known.loaded_state).get(str(key)) if known else None

        changed = any([optimizers.widen_state(each, wide_state) for each in self._optimizers])
        for _, parameter, state, key in self._optimizer_state():
            held = sharding.local_of(state[key])
            if not held.ndim and (value := held.to(parameter.device)) is not held:
                changed, state[key] = True, sharding.in_place_of(state[key], value)
        self._note_optimizer_state()
        return changed

    def note_training(self) -> None:
        """From here on, the optimizers hold all the state that there is."""
        if not self._is_unsettled:
            return
        self.prepare_optimizers()  # one that this call did not step may be narrow still
        self._is_unsettled, records = False, self._by_memory()
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for parameter in filter(has_memory, (p for group in groups for p in group["params"])):
            if known := records.get(memory_of(parameter)):
                known.state, known.loaded_state = {}, {}
        self._note_optimizer_state()


def unnumbered(name: str) -> str:
    """`model.weight` for `model.weight@2`."""
    return re.sub(r"@\d+", "", name)


def spec_for(name: str, specs: Mapping[str, Any]) -> Any:
    """How a master, a sum or an optimizer's state is laid out, if its tensor is a DTensor."""
    own = unnumbered(name.partition("#")[0])
    return specs.get(own) or specs.get(own.rpartition(".")[0])
