"""What choosing scales and ranges needs to know of every channel: its tails, variance and sensitivity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qsurgeon.data.statistics import extremes
from qsurgeon.fitting.attention import Attention, Glance, glance
from qsurgeon.fitting.latency import total_time
from qsurgeon.fitting.channels import Channels, trace
from qsurgeon.fitting.heads import HEADROOM, Head
from qsurgeon.fitting.saturation import needed, possible
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.fitting.sharing import rounded
from qsurgeon.fitting.tails import Tail
from qsurgeon.graph.ir import Array, Graph, Shape
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.runtime import Tensors
import os
P=lambda k,d: float(os.environ.get(k,d))
PROBING_TIME = P("PROBING",5e8)  # in the units of `latency`: a small model gets more probes
FEWEST_PROBES, MOST_PROBES = 12, 64
FEW_POSITIONS = 16  # with fewer in a sample, a head channel's own range is a poor guess at its next value
RARITY = P("RARITY",0.15)  # a metric loses at most the one sample, so a rare large error counts for less than its square


@dataclass(frozen=True)
class Spread:
    """A rounded tensor. Arrays have the shape of its variables."""

    low: Tail
    high: Tail
    sensitivity: Array | None = None
    """The harm of an independent error of variance 1 in a channel; None in a gate or the decode."""
    exposure: float = 0
    """The harm of a unit of `Tail.excess`, relative to `sensitivity`."""

    def mapped(self, offset: Array | float, scale: Array | float) -> Spread:
        sensitivity = None if self.sensitivity is None else self.sensitivity * scale**2
        low, high = self.low.mapped(-offset, scale), self.high.mapped(offset, scale)
        return replace(self, low=low, high=high, sensitivity=sensitivity)

    def limits(self) -> tuple[Array, Array]:
        """The low and high that each channel would choose if it had a grid to itself."""
        if self.sensitivity is None:
            return -self.low.peak, self.high.peak
        span = self.high.start.clip(0) + self.low.start.clip(0)
        return -self.low.best_limit(span, self.exposure), self.high.best_limit(span, self.exposure)

    def whole(self) -> Range:
        """A range that holds what was seen and what is to be expected."""
        low, high = self.limits()
        return Range(float(min(low.min(), -self.low.peak.max())), float(max(high.max(), self.high.peak.max())))


@dataclass(frozen=True)
class Survey:
    spreads: dict[str, Spread]
    sensitivity: Tensors
    """Of each layer's output channels."""
    variance: Tensors
    """Of each layer's input channels."""
    attention: Attention


def current_spreads(model: Model, samples: Sequence[Tensors], cache: dict[str, Any]) -> dict[str, Spread]:
    """The spreads that an earlier pass left in the cache if the graph is still the same, or new ones."""
    if cache.get("spreads", [None])[0] != model.body.nodes():
        found = survey(model, trace(model.body), samples)
        cache.update(spreads=(model.body.nodes(), found.spreads), attention=found.attention)
    return cache["spreads"][1]


def survey(model: Model, channels: Channels, samples: Sequence[Tensors]) -> Survey:
    body = model.body
    inside = {node.output for gate in channels.gates for node in gate.nodes}
    inputs = list(dict.fromkeys(layer.node.inputs[0] for layer in channels.layers))
    shapes = {name: _kept(body.shape(name), channels.variables[name]) for name in rounded(body)}
    probed = {name: shape for name, shape in shapes.items() if name not in inside}
    probed |= {layer.node.output: channels.variables[layer.node.output].shape for layer in channels.layers}
    probe = Probe(model, [*probed, *inputs])
    heads = {head.name: head for head in probe.heads if head.name in shapes}
    shapes |= {name: (1, len(head.gain), *(1,) * (len(shapes[name]) - 2)) for name, head in heads.items()}
    probed |= {name: shapes[name] for name in heads}
    keep = int(np.clip(len(samples) // 12, 3, 24))
    glances: dict[int, Glance] = {}
    watch = [head.name for head in probe.heads], lambda i, values: glances.update({i: glance(probe.heads, values)})
    tails = {
        name: _head_tails(body, heads[name], lows[0], highs[0]) if name in heads else _tails(body, name, lows, highs)
        for name, (lows, highs) in extremes(body, shapes, samples, keep + 1, watch).items()
    }
    marks = {name: high.start - high.length for name, (_, high) in tails.items() if name in probed}
    attention = Attention.of([glances[index] for index in range(len(samples))])
    chosen = attention.draw(int(np.clip(PROBING_TIME / (total_time(body) + 1), FEWEST_PROBES, MOST_PROBES)))
    sums = _probe(probe, probed, marks, inputs, samples, chosen)
    share = min(keep / (len(samples) + 1), 1)
    spreads = {}
    for name, (low, high) in tails.items():
        slope = sums.get(("slope", name))
        exposure = 0 if slope is None else RARITY * share * _reach(body.shape(name), slope, sums["blobs", name])
        spreads[name] = Spread(low, high, slope, exposure)
    slopes = {name: value for (kind, name), value in sums.items() if kind == "slope"}
    # A little of the mean stays, since bias correction is not perfect and padding sees it.
    return Survey(spreads, slopes, {name: sums["square", name] - 0.9 * sums["mean", name] ** 2 for name in inputs}, attention)


def _kept(shape: Shape, variables: Array) -> Shape:
    """The axes that are measured apart: those of the variables, or else the channels."""
    if variables.size > 1 or len(shape) not in (2, 4):
        return variables.shape
    return (1, shape[1], *(1,) * (len(shape) - 2))


def _tails(body: Graph, name: str, lows: Array, highs: Array) -> tuple[Tail, Tail]:
    (least, most), (floor, ceiling) = needed(body, name), possible(body, name)
    if name in body.inputs:  # pixels have bounds, and calibration meets them
        floor, ceiling = lows.min(), highs.max()
    least, most = np.maximum(least.min(), floor), np.minimum(most.max(), ceiling)
    span = highs[0] - lows[0]
    return Tail.fit(-lows, span, -least), Tail.fit(highs, span, most)


def _head_tails(body: Graph, head: Head, low: Array, high: Array) -> tuple[Tail, Tail]:
    if np.prod(body.shape(head.name)) < FEW_POSITIONS * low.size:
        ends = np.full(low.size, low.min()), np.full(low.size, high.max() + HEADROOM * abs(high.max()))
    else:
        ends = head.bounds(low.ravel(), high.ravel())
    low, high = (end.reshape(low.shape).clip(*possible(body, head.name)) for end in ends)
    return Tail.ending(-low), Tail.ending(high)


def _probe(
    probe: Probe, shapes: dict[str, Shape], marks: Tensors, inputs: list[str], samples: Sequence[Tensors], chosen: list[int]
) -> dict[tuple[str, str], Array]:
    def reduce(values: Tensors, gradients: Tensors) -> dict[tuple[str, str], Array]:
        sums = {}
        for name in shapes.keys() & gradients.keys():
            shape, g = shapes[name], _rows(gradients[name], shapes[name])
            sums["slope", name] = np.vecdot(g, g).reshape(shape)
            if name in marks:
                x, mark = _rows(values[name], shape), marks[name].reshape(-1, 1)
                peak = (x.max(1, keepdims=True) - mark).clip(0)
                passing = np.flatnonzero(peak)
                effect = np.zeros(len(x))
                effect[passing] = np.vecdot((x[passing] - mark[passing]).clip(0), g[passing])
                sums["blobs", name] = np.stack([effect, peak.ravel()]) ** 2
        for name in inputs:
            x = _rows(values[name], (1, values[name].shape[1], *(1,) * (values[name].ndim - 2)))
            sums["mean", name], sums["square", name] = x.mean(1), np.vecdot(x, x) / x.shape[1]
        return sums

    total: dict[tuple[str, str], Array] = {}
    for sums in probe.map(reduce, samples, chosen, "Weighing channels"):
        for key, value in sums.items():
            total[key] = total.get(key, 0) + np.nan_to_num(value.astype(np.float64), posinf=0) / len(chosen)
    return total


def _rows(values: Array, shape: Shape) -> Array:
    """One row for each entry of an array of `shape` that broadcasts to the values."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    return np.moveaxis(values, kept, range(len(kept))).reshape(np.prod(shape, dtype=int), -1)


def _reach(shape: Shape, slope: Array, blobs: Array) -> float:
    """The harm of clipping a channel's peak by 1, relative to an error of 1 in all its elements.

    Large values come in blobs, often just where the outputs look, so it is more than one element's share.
    """
    positions = np.prod(shape) / slope.size
    usual = positions**-0.6
    measured = blobs[0].sum() / (np.vdot(blobs[1], slope) + 1e-300)
    if os.environ.get("SHOW"): print(shape, round(measured*positions,1), round(usual*positions,1))
    return float(np.sqrt(np.clip(measured, usual / 30, usual * 30) * usual))
