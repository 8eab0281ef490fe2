"""Says which parameters a call averages over `process_group`, in bits that the ranks compare.

A name is not enough, since one variable may hold any head, and ranks may start from other weights.
So a parameter goes by the values that it had at its first exchange. Later values would not do,
since ranks with different kernels may round an update differently.

A new parameter may take another's slot on one rank alone, as when that rank loads weights back
after an evaluation. So its values are compared apart, once, among the ranks that have a new one.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from amppass.capture.base import ByHome, Home
from amppass.capture.state import Lasting
from amppass.passes.compare_exchanges import bits_of

# A checksum, and a serial number that tells apart heads which start out equal.
_Origin = tuple[int, int]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Shared, since one step may meet a model that another has trained.
_checksums = ByHome[int]()


class Origins:
    def __init__(self) -> None:
        self._met, self._count = ByHome[_Origin](), itertools.count()
        # A weight in no module may get new memory in every call. By name: the last one's id, if it
        # is a `Parameter` and so keeps that, and its origin.
        self._by_name: dict[str, tuple[int | None, _Origin]] = {}
        # By slot, the id of its parameter. By name, the checksums of those that this call brings.
        self._ids, self.replaced = ByHome[int](), dict[str, int]()
        self._last: tuple[list[_Origin], list[int]] | None = None

    def new_bits(
        self, lasting: Lasting, fetched: Sequence[Any], names: Collection[str]
    ) -> list[float] | None:
        """None if they are those of the last call. It waits for a parameter that is new."""
        homes, found = lasting.homes(fetched, names), []
        for name in filter(homes.__contains__, names):
            if not (home := homes[name]).is_slot:
                found.append(self._follow(name, home, fetched[lasting.tensors[name][0]]))
                continue
            found.append(self._origin(home))
            if isinstance(weight := home.tensor(), Parameter):
                if self._ids.get(home) not in (None, id(weight)):
                    self.replaced[name] = _checksum(weight)
                self._ids.set(home, id(weight))
        if (now := (found, [*self.replaced.values()])) == self._last:
            return None
        self._last = now
        lasting_digest, new_digest = (zlib.crc32(repr(each).encode()) for each in now)
        return bits_of(lasting_digest & ~1) + bits_of(new_digest | 1 if self.replaced else 0)

    def _origin(self, home: Home) -> _Origin:
        if (origin := self._met.get(home)) is None:
            if (checksum := _checksums.get(home)) is None:
                _checksums.set(home, checksum := _checksum(home.tensor()))
            self._met.set(home, origin := (checksum, next(self._count)))
        return origin

    def _follow(self, name: str, home: Home, weight: Tensor) -> _Origin:
        key, last = id(weight) if isinstance(weight, Parameter) else None, self._by_name.get(name)
        self._by_name[name] = last if last and last[0] == key else (key, self._origin(home))
        return self._by_name[name][1]

    def afresh(self) -> Origins:
        """After the ranks have differed, since the user may make them equal."""
        for home, _ in self._met.items():
            _checksums.discard(home)
        return Origins()


def _checksum(weight: Tensor | None) -> int:
    """A sum of integers is the same in any order."""
    if weight is None:
        return 0
    real = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
    integers = real.view(_INTEGERS[real.itemsize])
    return int(integers.sum(dtype=integers.dtype))
