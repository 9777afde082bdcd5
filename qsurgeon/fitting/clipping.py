"""Where to cut a range: a narrower one has a finer step, but flattens the values beyond it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Range
from qsurgeon.graph.runtime import Tensors
from qsurgeon.fitting.survey import P

PROBES = int(P("CPROBES",24))
CUTS = np.linspace(0.3, 1, 29)
"""The fractions of each end of a range that are tried."""
CAUTION = P("CAUTION",2.0)  # the probed samples do not show the rarest large values


class Harm(NamedTuple):
    sensitivity: float
    """The harm of an independent error of variance 1 in every element."""
    below: Array
    above: Array
    """The harm of each of the `CUTS` at that end."""


def measure(
    probe: Probe, spans: Mapping[str, Range], one_sided: set[str], samples: Sequence[Tensors]
) -> dict[str, Harm]:
    """The harms of the tensors that have a gradient. The low end of the `one_sided` is never cut."""

    def reduce(values: Tensors, gradients: Tensors) -> dict[str, Array]:
        rows = {}
        for name, g in gradients.items():
            low, high = spans[name]
            cuts = [_cut_harm(values[name], g, end) for end in (0 if name in one_sided else min(low, 0), max(high, 0))]
            rows[name] = np.concatenate([[np.vdot(g, g)], *cuts])
        return rows

    total: dict[str, Array] = {}
    for rows in probe.map(reduce, samples, PROBES, "Weighing ranges"):
        total = {name: total.get(name, 0) + row / PROBES for name, row in rows.items()}
    return {name: Harm(row[0], *np.split(row[1:], 2)) for name, row in total.items() if np.isfinite(row).all()}


def _cut_harm(values: Array, gradient: Array, end: float) -> Array:
    """Clipping errors come in blobs of one sign, so within a channel they are summed before squaring."""
    if not end:
        return np.where(CUTS < 1, 1e30, 0)
    channels, positions = (*values.shape, 1, 1)[1], int(np.prod(values.shape[2:]))
    first = np.float32(CUTS[0] * end)
    where = np.flatnonzero(values > first if end > 0 else values < first)
    x, g = values.ravel()[where] / np.float32(end), gradient.ravel()[where]
    passed = ((x - CUTS[0]) / (CUTS[1] - CUTS[0])).clip(0, len(CUTS) - 1).astype(np.intp)
    cells = where // positions % channels * len(CUTS) + passed
    slope, moment = (
        np.bincount(cells, weights, channels * len(CUTS)).reshape(channels, -1)[:, ::-1].cumsum(1)[:, ::-1]
        for weights in (g, g * x)
    )
    return np.square((moment - slope * CUTS) * end).sum(0)


def best_range(span: Range, harms: Sequence[Harm]) -> Range:
    """The range that does the least harm to tensors that share a grid."""
    sensitivity, below, above = (sum(part) for part in zip(*harms, strict=True))
    lows, highs = CUTS * min(span.low, 0), CUTS * max(span.high, 0)
    rounding = sensitivity * ((highs - lows[:, None]) / 255) ** 2 / 12
    total = (rounding + CAUTION * (np.asarray(below)[:, None] + above))[::-1, ::-1]  # a tie keeps the wider
    low, high = np.unravel_index(total.argmin(), total.shape)
    return Range(float(lows[::-1][low]), float(highs[::-1][high]))


def pixel_range(images: Sequence[Array], span: Range) -> Range | None:
    """The range on whose grid these values are exact, if they are 8-bit pixels times a constant."""
    levels = np.unique(np.concatenate([np.unique(image) for image in images]))
    if not 16 < len(levels) <= 256:
        return None
    peak = float(np.abs(levels).max())
    step = peak / round(peak / float(np.diff(levels).min()))
    low = round(min(span.low, 0) / step)
    exact = np.allclose(levels / step, np.rint(levels / step), atol=0.02, rtol=0) and span.high / step - low < 255.1
    return Range(low * step, (low + 255) * step) if exact else None
