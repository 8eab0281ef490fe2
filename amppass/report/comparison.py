"""What `amppass.compare` returns: how far each gradient is from its value in fp32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from amppass.report.document import Section, Table, as_html, as_text, percent
from amppass.report.nodes import dtype_name


class Row(NamedTuple):
    parameter: str
    # By norm. It is inf if the gradient is finite in fp32 alone, and NaN if not even there.
    relative_error: float
    # Of the elements that are not zero in fp32, the share that are zero in mixed precision.
    underflow: float
    # Of the gradient in fp32.
    norm: float


def _badness(row: Row) -> tuple[float, float]:
    return math.inf if math.isnan(row.relative_error) else row.relative_error, row.underflow


class Comparison(Sequence[Row]):
    """A row for each parameter, the worst first. It prints as a table, and so does a slice."""

    def __init__(self, rows: Iterable[Row], dtype: torch.dtype, scale: float | None) -> None:
        self._rows = list(rows)
        self._dtype, self._scale = dtype, scale

    @classmethod
    def worst_first(cls, rows: list[Row], dtype: torch.dtype, scale: float | None) -> Comparison:
        return cls(sorted(rows, key=_badness, reverse=True), dtype, scale)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        found = self._rows[index]
        return Comparison(found, self._dtype, self._scale) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return as_text([self._section()])

    def _repr_html_(self) -> str:
        return as_html([self._section()])

    def _section(self) -> Section:
        rows = [
            (row.parameter, f"{row.relative_error:.1e}", percent(row.underflow), f"{row.norm:.1e}")
            for row in self._rows
        ]
        scale = "no loss scale" if self._scale is None else f"a loss scale of {self._scale:.10g}"
        return Section(
            f"Gradients in {dtype_name(self._dtype)} with {scale}, against float32",
            [Table(("parameter", "relative error", "underflow", "norm"), rows, numeric=[1, 2, 3])],
        )
