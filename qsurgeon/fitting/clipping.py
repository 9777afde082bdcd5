"""Where to end a range: a narrower one has a finer step, but flattens the values beyond it."""

from collections.abc import Mapping, Sequence

import numpy as np

from qsurgeon.data.statistics import fixed_ranges
from qsurgeon.fitting.tails import ROUNDING, Spread
from qsurgeon.graph.grids import CLAMPING, Grid, fused_clamp, grid_owners
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Range, hull

CUTS = np.geomspace(1, 0.25, 48)
"""The fractions of each end of a range that are tried."""
FEWEST_STEPS = 16
"""Aligning a grid to a shift of fewer steps would widen it too much."""


def best_range(spreads: Sequence[Spread]) -> Range:
    """The range that does the least harm to tensors that share a grid."""
    span = hull(*(spread.whole() for spread in spreads))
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


def completed(graph: Graph, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """The ranges of the rounded tensors, aligned, and those that follow for Concats and for fixed grids."""
    found = {**ranges, **fixed_ranges(graph)}
    own, shared = grid_owners(graph, merge=False), grid_owners(graph)
    for node in graph.nodes("Add", "Concat"):
        if node.op == "Concat":
            found[node.output] = hull(
                *(graph.constants[n] if n in graph.constants else found[own[n]] for n in node.inputs)
            )
        elif pair := graph.with_constant(node):
            # HardSwish adds 0.5 between grids of step 1/255: always a tie, which runtimes break differently.
            source, constant = pair
            if constant.size == 1 and graph.producer(source, *CLAMPING) and graph.sole_consumer(source):
                _align(found, [source, (fused_clamp(graph, node) or node).output], constant.item())
    for node in graph.nodes("ReduceMean"):
        # LiteRT's own kernel rounds the input's zero point to the output's grid, which biases every mean.
        grid = Grid.spanning(found[shared[node.inputs[0]]])
        _align(found, [node.output], grid.zero * grid.scale)
    return found


def _align(ranges: dict[str, Range], names: list[str], shift: float) -> None:
    """Widen the ranges a little, to one step of which `shift` is a whole number."""
    count = int(abs(shift) / max(Grid.spanning(ranges[name]).scale for name in names) + 1e-3)
    if count >= FEWEST_STEPS:
        step = abs(shift) / count
        for name in names:
            top = int(np.clip(np.ceil(ranges[name].high / step - 1e-3), 0, 255))
            ranges[name] = Range((top - 255) * step, top * step)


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
