"""Where the marks of each chart go. The templates draw them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qsurgeon.report.blocks import Json, number

WIDTH = 900
ROW = 30


@dataclass(frozen=True)
class Axis:
    """Maps values from `low`..`high` to pixels from `start`..`end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float, margin: float = 0.04) -> "Axis":
        low, high = min(values), max(values)
        room = (high - low) * margin or 1
        return cls(low - room, high + room, start, end)

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int = 8) -> list[tuple[float, str]]:
        """Round values, as pixel and label."""
        power = 10 ** math.floor(math.log10((self.high - self.low) / most))
        step = next(power * k for k in (1, 2, 5, 10) if (self.high - self.low) / (power * k) <= most)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(count * step), f"{count * step:.12g}") for count in counts]


@dataclass(frozen=True)
class Bar:
    label: str
    start: float
    end: float
    tone: str
    text: str
    interval: Sequence[float] | None = None


def bars(rows: Sequence[Bar], reference: float | None, title: str, caption: str) -> dict[str, Any]:
    """Horizontal bars with whiskers. A bar that starts at minus infinity is a level, not a change."""
    values = [v for row in rows for v in (row.start, row.end, *(row.interval or ())) if math.isfinite(v)]
    values += [] if reference is None else [reference]
    axis = Axis.covering(values, 190, WIDTH - 70, margin=0.1)
    if min(values) >= 0 > axis.low:
        axis = Axis(0, axis.high, axis.start, axis.end)
    marks = [
        {
            "label": row.label,
            "y": index * ROW,
            "x": min(axis(row.start), axis(row.end)),
            "width": max(round(abs(axis(row.end) - axis(row.start)), 1), 1.5),
            "end": axis(row.end),
            "tone": row.tone,
            "text": row.text,
            "whisker": row.interval and [axis(value) for value in row.interval],
        }
        for index, row in enumerate(rows)
    ]
    line = None if reference is None else axis(reference)
    caption += " The axis does not start at zero." if axis.low > 0 else ""
    frame = {"title": title, "caption": caption, "width": WIDTH, "height": len(rows) * ROW}
    return {**frame, "ticks": axis.ticks(), "bars": marks, "reference": line}


def level(label: str, value: float, tone: str = "level", interval: Sequence[float] | None = None) -> Bar:
    return Bar(label, -math.inf, value, tone, number(value), interval)


def error_lines(series: Sequence[Json]) -> dict[str, Any] | None:
    """Relative error against depth, on a log scale. Each series has a `label`, a `tone` and `points`."""
    floor, height = 1e-3, 220
    series = [line for line in series if line["points"]]
    if not series:
        return None
    powers = [[math.log10(min(max(error, floor), 10)) for _, error in line["points"]] for line in series]
    low = math.floor(min(map(min, powers)))
    y = Axis(low, max(math.ceil(max(map(max, powers))), low + 1), height, 8)
    x = Axis(0, 1, 56, WIDTH - 12)
    lines = []
    for line, values in zip(series, powers, strict=True):
        last = max(len(values) - 1, 1)
        points = [
            {"x": x(index / last), "y": y(value), "title": f"{name}: {error:.1%}"}
            for index, (value, (name, error)) in enumerate(zip(values, line["points"], strict=True))
        ]
        lines.append({"label": line["label"], "tone": line["tone"], "points": points})
    ticks = [(y(power), f"{100 * 10.0**power:g}%") for power in range(int(y.low), int(y.high) + 1)]
    return {"width": WIDTH, "height": height, "left": x.start, "right": x.end, "ticks": ticks, "lines": lines}


def channel_bars(entry: Json, most: int = 128) -> dict[str, Any]:
    """Each channel's range as a vertical bar. Of too many channels, a spread of sizes is shown."""
    spans = list(enumerate(zip(entry["low"], entry["high"], strict=True)))
    if len(spans) > most:
        ranked = sorted(spans, key=lambda span: span[1][1] - span[1][0])
        spans = sorted(ranked[round(index * (len(ranked) - 1) / (most - 1))] for index in range(most))
    width, height = 430, 130
    y = Axis.covering([0, *entry["low"], *entry["high"]], height, 4)
    pitch = (width - 48) / len(spans)
    marks = [
        {
            "x": round(46 + place * pitch, 1),
            "y": y(high),
            "height": max(round(y(low) - y(high), 1), 0.8),
            "title": f"channel {channel}: {low:.3g} to {high:.3g}",
        }
        for place, (channel, (low, high)) in enumerate(spans)
    ]
    shape = {"width": width, "height": height, "bar_width": round(pitch * 0.75, 2)}
    return {**entry, **shape, "ticks": y.ticks(4), "bars": marks, "channels": len(entry["low"])}
