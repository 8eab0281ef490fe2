"""Boils a tensor down to about a thousand numbers, from which a distance can be estimated.

The tensor is folded into rows, which are summed with random signs. That is linear and keeps the
norm on average, so the distance between two sketches is about that between their tensors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# The width is a prime, so that a column does not line up with a dimension of the tensor.
SUMS, WIDTH = 8, 127
# A mask may hold the lowest number there is, and a sum of those would be infinite.
_LARGEST = 1e30


class Sketch(NamedTuple):
    numbers: Tensor
    size: int
    norm: float
    # The largest finite magnitude, and how many elements are not finite.
    peak: float
    non_finite: int

    @property
    def typical(self) -> float:
        """The root of the mean square."""
        return self.norm / math.sqrt(self.size or 1)

    def divided_by(self, factor: float) -> Sketch:
        return self._replace(
            numbers=self.numbers / factor, norm=self.norm / factor, peak=self.peak / factor
        )


def sketch(tensor: Tensor) -> Sketch:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat, non_finite = real.reshape(-1).float(), 0
    if not (peak := _peak(flat)) <= _LARGEST:
        non_finite = len(flat) - int(flat.isfinite().sum())
        flat = flat.nan_to_num(0, 0, 0)
        peak, flat = _peak(flat), flat.clamp_(-_LARGEST, _LARGEST)
    unit = peak if peak and not 1e-12 < peak < 1e12 else 1  # squares must fit into fp32
    norm = unit * torch.linalg.vector_norm(flat if unit == 1 else flat / unit).item()
    numbers, rows = flat, len(flat) // WIDTH
    if rows > SUMS:
        signs = _signs(1 << rows.bit_length(), flat.device)[:rows]
        sums = signs.T @ flat[: rows * WIDTH].view(rows, WIDTH)
        numbers = torch.cat([sums.flatten(), flat[rows * WIDTH :]])
    return Sketch(numbers.to("cpu", copy=True), len(flat), norm, peak, non_finite)


def relative_error(pairs: Iterable[tuple[Sketch, Sketch]]) -> float:
    """By norm, of several tensors taken as one. Each pair is the exact and the rounded value."""
    norms, distances = [], []
    for exact, rounded in pairs:
        if rounded.non_finite > exact.non_finite:
            return math.inf
        norms.append(exact.norm)
        is_alike = exact.size == rounded.size
        distances.append(_norm(rounded.numbers - exact.numbers) if is_alike else norms[-1])
    norm, distance = math.hypot(*norms), math.hypot(*distances)
    return distance / norm if norm else float(distance > 0)


def _peak(flat: Tensor) -> float:
    return torch.stack(flat.aminmax()).abs().max().item() if len(flat) else 0.0


def _norm(numbers: Tensor) -> float:
    return torch.linalg.vector_norm(numbers, dtype=torch.float64).item()


@functools.cache
def _signs(rows: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (rows, SUMS), generator=generator, dtype=torch.float32, device="cpu")
    return ((2 * bits - 1) / math.sqrt(SUMS)).to(device)


release_memory = _signs.cache_clear
