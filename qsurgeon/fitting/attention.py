"""Which samples, and where in them, decide the outputs. Most of a detector's input is background."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from qsurgeon.fitting.heads import Head, appraise, find_heads
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

SIDE = 48
BLUR = 1.5  # in cells of the map: a cell of a head depends on its surroundings
EVEN_SHARE = 0.2
MOST_WEIGHT = 4

Glance = tuple[float, Array | None]
"""How much is at stake in a sample, and a square map of where, if the heads are feature maps."""


def glance(heads: list[Head], values: Tensors) -> Glance:
    costs, stake = appraise(heads, values)
    maps = [name for name, cost in costs.items() if cost.ndim == 4 and min(cost.shape[2:]) > 1]
    if not maps:
        return stake, None
    total = np.full((SIDE, SIDE), 1e-20, np.float32)
    for name in maps:
        cost = np.einsum("nchw,c->hw", costs[name], values[name].var((0, 2, 3)))
        total += cv2.resize(cost, (SIDE, SIDE), interpolation=cv2.INTER_AREA) * cost.size
    total = np.sqrt(cv2.GaussianBlur(total, (0, 0), BLUR))
    return stake, (EVEN_SHARE + (1 - EVEN_SHARE) * total / total.mean()).astype(np.float16)


@dataclass(frozen=True)
class Attention:
    weights: Array
    """One for each sample, with mean 1."""
    maps: list[Array | None]

    @classmethod
    def of(cls, glances: Sequence[Glance]) -> Attention:
        stakes = np.nan_to_num([stake for stake, _ in glances]) + 1e-30
        weights = EVEN_SHARE + np.minimum(stakes / stakes.mean(), MOST_WEIGHT)
        return cls(weights / weights.mean(), [where for _, where in glances])

    @classmethod
    def even(cls, count: int) -> Attention:
        return cls(np.ones(count), [None] * count)

    @classmethod
    def measure(cls, model: Model, samples: Sequence[Tensors]) -> Attention:
        heads = find_heads(model)
        if not heads:
            return cls.even(len(samples))
        session = Session(model.body, [head.name for head in heads])
        found = imap(lambda index: glance(heads, session(samples[index])), range(len(samples)))
        return cls.of(list(track(found, "Finding what matters", len(samples))))

    def draw(self, count: int) -> list[int]:
        """Samples in proportion to their weights, so that one may come up twice."""
        return _proportional(self.weights, (np.arange(count) + 0.5) / count).tolist()

    def best(self, count: int) -> list[int]:
        """Distinct samples, weightiest first; of equal ones, some from all over the set."""
        scattered = np.random.default_rng(0).permutation(len(self.weights))
        return scattered[np.argsort(-self.weights[scattered], kind="stable")[:count]].tolist()

    def positions(self, sample: int, grid: tuple[int, ...], count: int) -> Array:
        """Flat positions of a [batch, height, width] grid, spread in proportion to the sample's map."""
        where, random = self.maps[sample], np.random.default_rng([sample, count])
        marks = (np.arange(count) + random.random(count)) / count
        if where is None:
            return (marks * np.prod(grid)).astype(np.intp)
        cells = np.divmod(_proportional(where.ravel(), marks), SIDE)
        inside = random.random((2, count))
        row, column = (
            ((cells[axis] + inside[axis]) * grid[axis + 1]).astype(np.intp) // SIDE for axis in (0, 1)
        )
        return (random.integers(grid[0], size=count) * grid[1] + row) * grid[2] + column


def _proportional(weights: Array, marks: Array) -> Array:
    running = weights.cumsum(dtype=np.float64)
    return np.searchsorted(running, marks * running[-1])
