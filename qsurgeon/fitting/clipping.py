"""Where to end a range: a narrower one has a finer step, but flattens the values beyond it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from qsurgeon.data.statistics import fixed_ranges
from qsurgeon.fitting.tails import ROUNDING, Spread
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Range

CUTS = np.geomspace(1, 0.25, 48)
"""The fractions of each end of a range that are tried."""


def best_range(spreads: Sequence[Spread]) -> Range:
    """The range that does the least harm to tensors that share a grid."""
    span = union(spread.whole() for spread in spreads)
    lows, highs = CUTS * min(span.low, 0), CUTS * max(span.high, 0)
    harm = np.zeros((len(CUTS), len(CUTS)))
    for spread in spreads:
        if spread.sensitivity is None:
            return span
        weight = spread.exposure * spread.sensitivity
        harm += spread.sensitivity.sum() * ROUNDING * (highs - lows[:, None]) ** 2
        harm += spread.low.excess(-lows, weight)[:, None] + spread.high.excess(highs, weight)
    low, high = np.unravel_index(harm.argmin(), harm.shape)
    return Range(float(lows[low]), float(highs[high]))


def union(parts: Iterable[Range | Array]) -> Range:
    ends = [end(part) for part in parts for end in (np.min, np.max)]
    return Range(float(min(ends)), float(max(ends)))


def with_joins(graph: Graph, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """The ranges of the rounded tensors, and those that follow for Concats and for fixed grids."""
    found, owners = {**ranges, **fixed_ranges(graph)}, grid_owners(graph, merge=False)
    for node in graph.nodes("Concat"):
        found[node.output] = union(
            graph.constants[n] if n in graph.constants else found[owners[n]] for n in node.inputs
        )
    return found


def pixel_range(images: Sequence[Array], span: Range) -> Range | None:
    """The range on whose grid these values are exact, if they are 8-bit pixels times a constant."""
    levels = np.unique(np.concatenate([np.unique(image) for image in images]))
    if not 16 < len(levels) <= 256:
        return None
    peak = float(np.abs(levels).max())
    step = peak / round(peak / float(np.diff(levels).min()))
    low = round(min(span.low, 0) / step)
    exact = (
        np.allclose(levels / step, np.rint(levels / step), atol=0.02, rtol=0)
        and span.high / step - low < 255.1
    )
    return Range(low * step, (low + 255) * step) if exact else None
