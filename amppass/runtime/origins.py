"""Says which parameters a call averages over `process_group`, in bits that the ranks compare.

A name is not enough, since one variable may hold any head, and ranks may start from other weights.
So a parameter goes by the values that it had at its first exchange. Later values would not do,
since ranks with different kernels may round an update differently.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from amppass.capture.base import ByHome, Home
from amppass.passes.compare_exchanges import bits_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Shared, since one step may meet a model that another has trained.
_checksums = ByHome[int]()


class Origins:
    def __init__(self) -> None:
        # Each checksum with a serial number, which tells apart heads that start out equal.
        self._met, self._count = ByHome[tuple[int, int]](), itertools.count()
        # For weights in no module, which the step may replace in every call.
        self._by_name: dict[str, tuple[int, int]] = {}
        self._last: list[tuple[int, int]] | None = None

    def new_bits(self, homes: Mapping[str, Home], names: Iterable[str]) -> list[float] | None:
        """None if they are those of the last call. It waits for a parameter that is new."""
        found = [self._origin(name, homes[name]) for name in names if name in homes]
        if found == self._last:
            return None
        self._last = found
        return bits_of(zlib.crc32(repr(found).encode()) & ~1)

    def _origin(self, name: str, home: Home) -> tuple[int, int]:
        if known := self._met.get(home) or self._by_name.get(name):
            return known
        if (checksum := _checksums.get(home)) is None:
            _checksums.set(home, checksum := _checksum(home.tensor()))
        self._met.set(home, origin := (checksum, next(self._count)))
        if not home.is_slot:
            self._by_name[name] = origin
        return origin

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
