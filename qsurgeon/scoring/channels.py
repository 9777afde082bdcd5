"""Sorting an output's channels into kinds, from the values that the float model gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qsurgeon.graph.ir import Array
from qsurgeon.scoring.decoders import Size
from qsurgeon.scoring.metrics import channel_axis

Kind = Literal["confidence", "scores", "boxes", "points", "values", "ranking", "indices"]


class Group(NamedTuple):
    kind: Kind
    channels: Array

    def __str__(self) -> str:
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        spans = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"[{','.join(spans if len(spans) <= 4 else [*spans[:2], '...', spans[-1]])}] {self.kind}"


@dataclass(frozen=True)
class Layout:
    """An output seen as a table, with a row for each cell and a column for each channel."""

    axis: int
    groups: tuple[Group, ...]
    logits: Array
    """For each channel, whether it is a score before its sigmoid."""
    centre: Array
    """Each channel's mean: knowing only that earns nothing."""
    corners: bool = False
    """Whether boxes are two corners rather than a centre and a size."""

    def confidence(self, table: Array) -> Array | None:
        """How sure the model is that each cell holds something."""
        for kind, channels in self.groups:
            if kind == "confidence":
                whole = channels[-1] - channels[0] + 1 == len(channels)  # a slice saves a copy
                best = table[:, slice(channels[0], channels[-1] + 1) if whole else channels].max(1)
                return sigmoid(best) if self.logits[channels[0]] else best
        return None


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def as_table(value: Array, axis: int) -> Array:
    value = np.atleast_1d(value)
    return np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis])


def find_layout(values: Sequence[Array], size: Size) -> Layout:
    """From one float output on a few samples."""
    axis = _axis(values[0], size)
    tables = [np.nan_to_num(as_table(value, axis), posinf=0, neginf=0) for value in values]
    low, high = np.min([t.min(0) for t in tables], 0), np.max([t.max(0) for t in tables], 0)
    some = np.vstack([table[:: len(table) // 1024 | 1] for table in tables]).astype(np.float64)
    median, dense = np.median(some, 0), len(tables[0]) >= 16
    free = np.ones(len(low), bool)
    groups: list[Group] = []

    def claim(kind: Kind, wanted: Array) -> None:
        if (channels := np.flatnonzero(wanted & free)).size:
            groups.append(Group(kind, channels))
            free[channels] = False

    boxes = dense and _starts_with_boxes(some)
    claim("boxes", (np.arange(len(low)) < 4) & boxes)
    if boxes:  # keypoints follow their box across the image
        with np.errstate(invalid="ignore", divide="ignore"):
            standard = (some - some.mean(0)) / some.std(0)
        claim("points", (standard.T @ standard[:, :2]).max(1) > 0.9 * len(some))
    unit = free & (low >= 0) & (high <= 1)
    if not dense and unit.mean() > 0.5 and not unit.all():  # too few values to tell logits by their range
        unit &= high.max() > 30
    logits = free & dense & ~unit.any() & (median < -3) & (np.quantile(some, 0.9, axis=0) < 0) & (low > -100)
    scores = unit | logits
    if dense and scores.any():
        odds = np.where(logits, sigmoid(some), some)
        channels = _confidence(odds, np.flatnonzero(scores))
        groups += [Group("confidence", channels)] * bool(len(channels))
        if len(channels) == 1:  # the best of several says nothing of the rest, so those are judged again
            free[channels] = False
    claim("scores", scores)
    # Channels are alike unless an eightfold gap in size parts them.
    peak = np.maximum(np.maximum(-low, high), 1e-30)
    sizes = np.sort(peak[free])
    for top in sizes[np.append(sizes[1:] > 8 * sizes[:-1], True)] if len(sizes) else ():
        claim("values", peak <= top)
    if not dense and len(groups) == 1 and groups[0].kind == "values" and len(low) >= 10 and high.max() < 50:
        groups.append(Group("ranking", groups[0].channels))
    # With few cells a channel's own mean would be little but the samples themselves.
    centre = some.mean(0) if len(some) >= 8 else np.zeros(len(low))
    return Layout(axis, tuple(groups), logits, centre, boxes and (some[:, 2:4] >= some[:, :2]).mean() > 0.98)


def _axis(value: Array, size: Size) -> int:
    if value.ndim == 4:
        return 1 if value.shape[2:] == (1, 1) else channel_axis(value.shape, size)
    if value.ndim != 3:
        return -1
    if value.shape[2] == 1 and value.shape[1] >= 16:
        return 2
    # Channels differ from each other more than cells do.
    return 1 if value.shape[1] == 1 or value.mean((0, 2)).var() > value.mean((0, 1)).var() else 2


def _starts_with_boxes(table: Array) -> bool:
    """Whether the first two channels are positions, spread evenly, and the next two are mostly positive."""
    if table.shape[1] < 4:
        return False
    low, middle, high = np.quantile(table[:, :2], [0.05, 0.5, 0.95], axis=0)
    even = (np.abs(low) < 0.2 * high) & (np.abs(middle - high / 2) < 0.15 * high)
    pixels_or_fractions = (high > 12) | ((high > 0.7) & (table[:, :2].max(0) < 1.2))
    return bool((even & pixels_or_fractions).all() and (table[:, 2:4] > 0).mean() > 0.98)


def _confidence(odds: Array, scores: Array) -> Array:
    """The scores that are near zero on the background: an objectness if there is one, else the classes."""
    quiet = np.median(odds[:, scores], 0)
    if len(scores) > 1 and np.median(odds[:, scores[1:]].max(1)) > max(0.05, 10 * quiet[0]):
        return scores[:1]
    return scores[quiet < 0.1]
