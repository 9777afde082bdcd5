"""The pieces of a report that the terminal and the page both show, and how numbers are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

MOST_ROWS = 10
"""Of a ranking. report.json has the rest."""

Json = Mapping[str, Any]
Tone = Literal["", "good", "bad", "quiet", "strong", "before", "after"]


class Cell(NamedTuple):
    text: str
    tone: Tone = ""


@dataclass
class Table:
    """Columns in which every cell is empty are left out."""

    title: str
    rows: Sequence[Mapping[str, str | Cell]]
    words: Sequence[str] = ()
    """The columns, besides the first, that hold words rather than numbers."""
    caption: str = ""
    header: list[str] = field(init=False)
    cells: list[list[Cell]] = field(init=False)

    def __post_init__(self) -> None:
        rows = [{k: Cell(v) if isinstance(v, str) else v for k, v in row.items()} for row in self.rows]
        names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        self.header = [name for name in names if any(row.get(name, Cell("")).text for row in rows)]
        self.cells = [[row.get(name, Cell("")) for name in self.header] for row in rows]

    def is_numeric(self, column: int) -> bool:
        return column > 0 and self.header[column] not in self.words


@dataclass
class Lines:
    title: str
    lines: Sequence[str]
    tone: Tone = ""


Block = Table | Lines


@dataclass
class Summary:
    headline: str
    blocks: list[Block]
    tiles: Mapping[str, Cell] = field(default_factory=dict)
    """The few numbers at the top of the page."""
    chart: Json | None = None
    """The page's first chart, from `charts.bars`."""
    figures: Json = field(default_factory=dict)
    """Further figures for the page, where report.json holds their data."""


def number(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, f"z{form}")


def signed(value: float | None) -> str:
    return "" if value is None else f"{value:+z.2f}"


def gain(difference: Json | None) -> Cell:
    """Coloured only if the interval excludes zero."""
    if not difference or difference.get("gain") is None:
        return Cell("")
    tone: Tone = "quiet" if not difference["clear"] else "good" if difference["gain"] > 0 else "bad"
    return Cell(signed(difference["gain"]), tone)


def interval(difference: Json | None) -> Cell:
    ends = (difference or {}).get("interval")
    return Cell(f"{signed(ends[0])}..{signed(ends[1])}" if ends else "", "quiet")


def size(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def cost(entry: Json) -> dict[str, str]:
    """The columns for what a file costs to store and to run."""
    return {"Size": size(entry.get("size")), "ms": number(entry.get("latency_ms"))}


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
