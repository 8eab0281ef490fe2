"""Reads an attention's mask as sequences and a window, which is all that a packed kernel takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    # For each of all rows: whether a sequence starts there, and whether its query sees any key.
    starts: Tensor
    sees: Tensor
    # See `Summary`. It stays on the device, so that the host reads all of a batch at once.
    summary: Tensor


class Summary(NamedTuple):
    # The sequences and the window say all that the mask says to the live rows.
    fits: int
    count: int  # type: ignore[assignment]
    blind_rows: int
    # How far the window reaches, if it ever ends inside a sequence. Otherwise, the padded length.
    before: int
    after: int


def sequences_in(visible: Tensor, is_plain: Tensor, live: Tensor) -> Sequences:
    """The live queries see live keys alone. A query that sees none is a sequence by itself."""
    flags, length = visible.to(torch.uint8), visible.shape[-1]
    count = flags.sum(-1, dtype=torch.int32).flatten()
    first, last = (flags.argmax(-1), length - 1 - flags.flip(-1).argmax(-1))
    # From here on, a row is known by its place among the live ones.
    own, sees = live.cumsum(0) - 1, count > 0
    low, high = (
        own.view_as(each).gather(1, each).flatten().where(sees, own) for each in (first, last)
    )
    starts, total = live & (low == own), live.sum()
    start = own.where(starts, 0).cummax(0).values
    following = torch.cat([own.where(starts, total)[1:], total[None]])
    end = following.flip(0).cummin(0).values.flip(0) - 1
    before, after = ((own - low) * live).max(), ((high - own) * live).max()
    fits = (low == start.maximum(own - before)) & (high == end.minimum(own + after))
    fits &= ((high - low + 1 == count) | ~sees) & is_plain.flatten()
    windows = (
        reach.where((live & is_cut).any(), length)
        for reach, is_cut in ((before, low > start), (after, high < end))
    )
    summary = (fits | ~live).all(), starts.sum(), (live & ~sees).sum(), *windows
    return Sequences(starts, sees, torch.stack(summary))
