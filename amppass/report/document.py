"""Sections of sentences and tables, written out for a terminal or as HTML."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold numbers, which are aligned to the right.
    numeric: Sequence[int] = ()

    def text(self) -> list[str]:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{'>' if i in self.numeric else '<'}{width}" for i, width in enumerate(widths)]
        return ["  ".join(map(format, row, specs)).rstrip() for row in rows]

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if i in self.numeric else "left" for i in range(len(cells)))
            written = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(written)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"


@dataclasses.dataclass(frozen=True)
class Figure:
    """A picture of our own making, which a terminal does not show."""

    svg: str

    def text(self) -> list[str]:
        return []

    def html(self) -> str:
        return self.svg


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Figure]


def as_text(sections: Iterable[Section]) -> str:
    def text(section: Section) -> str:
        parts = (p.splitlines() if isinstance(p, str) else p.text() for p in section.parts)
        return "\n  ".join([section.title, *(line for lines in parts for line in lines)])

    return "\n\n".join(map(text, sections))


def as_html(sections: Iterable[Section]) -> str:
    written = []
    for section in sections:
        written.append(f"<h4>{html.escape(section.title)}</h4>")
        written += [
            f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.html()
            for part in section.parts
        ]
    # The classes keep a notebook from typesetting what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(written)}</div>'


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
