"""What choosing scales and ranges needs to know of every channel: its tails, variance and sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qsurgeon.data.statistics import extremes
from qsurgeon.fitting.attention import Attention, Glance, glance
from qsurgeon.fitting.channels import Channels, trace
from qsurgeon.fitting.heads import HEADROOM, Head
from qsurgeon.fitting.latency import total_time
from qsurgeon.fitting.probing import LARGE_POWER, measure
from qsurgeon.fitting.saturation import needed, possible
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.fitting.sharing import rounded
from qsurgeon.fitting.tails import Spread, Tail
from qsurgeon.graph.ir import Array, Graph, Shape
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import channel_shape
from qsurgeon.graph.runtime import Tensors

PROBING_TIME = 4e8  # in the units of `latency`, so that a small model gets more probes
FEWEST_PROBES, MOST_PROBES = 12, 48
FEW_POSITIONS = 16  # with fewer in a sample, a head channel's own range is a poor guess at its next value
RARITY = 0.15  # a metric loses at most the one sample, so a rare large error counts for less than its square
IDLE_MARGIN, LEAST_SHARE = 1.8, 0.1  # a first-order view of clipping is trusted only so far


@dataclass(frozen=True)
class Survey:
    spreads: dict[str, Spread]
    sensitivity: Tensors
    """Of each layer's output channels."""
    variance: Tensors
    """Of each layer's input channels."""
    attention: Attention


def remember(cache: dict[str, Any], body: Graph, spreads: dict[str, Spread], attention: Attention) -> None:
    cache.update(spreads=(body.nodes(), spreads), attention=attention)


def current_spreads(model: Model, samples: Sequence[Tensors], cache: dict[str, Any]) -> dict[str, Spread]:
    """The spreads that an earlier pass left in the cache if the graph is still the same, or new ones."""
    if cache.get("spreads", [None])[0] != model.body.nodes():
        found = survey(model, trace(model.body), samples)
        remember(cache, model.body, found.spreads, found.attention)
    return cache["spreads"][1]


def survey(model: Model, channels: Channels, samples: Sequence[Tensors]) -> Survey:
    body = model.body
    names, inside = rounded(body), {node.output for gate in channels.gates for node in gate.nodes}
    inputs = list(dict.fromkeys(layer.node.inputs[0] for layer in channels.layers))
    probed = [*(n for n in names if n not in inside), *(layer.node.output for layer in channels.layers)]
    probe = Probe(model, [*probed, *inputs])
    heads = {head.name: head for head in probe.heads}
    shapes = {
        name: channel_shape(body.shape(name))
        if name in heads
        else _kept(body.shape(name), channels.variables[name])
        for name in (*names, *probed)
    }
    keep, glances = int(np.clip(len(samples) // 12, 3, 24)), dict[int, Glance]()
    watch = list(heads), lambda index, values: glances.update({index: glance(probe.heads, values)})
    tails = {
        name: _head_tails(body, heads[name], lows[0], highs[0])
        if name in heads
        else _tails(body, name, lows, highs)
        for name, (lows, highs) in extremes(
            body, {n: shapes[n] for n in names}, samples, keep + 1, watch
        ).items()
    }
    attention = Attention.of([glances[index] for index in range(len(samples))])
    chosen = attention.draw(int(np.clip(PROBING_TIME / (total_time(body) + 1), FEWEST_PROBES, MOST_PROBES)))
    marks = {name: high.start - high.length for name, (_, high) in tails.items()}
    sums = measure(probe, {name: shapes[name] for name in probed}, marks, inputs, samples, chosen)
    spreads, share = {}, min(keep / (len(samples) + 1), 1)
    for name, (low, high) in tails.items():
        slope = sums.slope.get(name)
        exposure = 0 if slope is None else RARITY * share * _reach(body.shape(name), slope, sums.blobs[name])
        spreads[name] = Spread(low, high, slope, exposure)
        if name in sums.large and name not in heads and name not in body.inputs:
            spreads[name] = _without_idle_peaks(spreads[name], sums.large[name])
    # A little of the mean stays, since bias correction is not perfect and padding sees it.
    variance = {name: square - 0.9 * mean**2 for name, (mean, square) in sums.moments.items()}
    return Survey(spreads, sums.slope, variance, attention)


def _kept(shape: Shape, variables: Array) -> Shape:
    """The axes that are measured apart: those of the variables, or else the channels."""
    return variables.shape if variables.size > 1 or len(shape) != 4 else channel_shape(shape)


def _tails(body: Graph, name: str, lows: Array, highs: Array) -> tuple[Tail, Tail]:
    least, most = needed(body, name)
    # Pixels have bounds, and calibration meets them.
    floor, ceiling = (lows.min(), highs.max()) if name in body.inputs else possible(body, name)
    span = highs[0] - lows[0]
    return Tail.fit(-lows, span, -max(least.min(), floor)), Tail.fit(highs, span, min(most.max(), ceiling))


def _head_tails(body: Graph, head: Head, low: Array, high: Array) -> tuple[Tail, Tail]:
    if np.prod(body.shape(head.name)) < FEW_POSITIONS * low.size:
        ends = np.full(low.size, low.min()), np.full(low.size, high.max() + HEADROOM * abs(high.max()))
    else:
        ends = head.bounds(low.ravel(), high.ravel())
    low, high = (end.reshape(low.shape).clip(*possible(body, head.name)) for end in ends)
    return Tail.ending(-low), Tail.ending(high)


def _reach(shape: Shape, slope: Array, blobs: Array) -> float:
    """The harm of clipping a channel's peak by 1, relative to an error of 1 in all its elements.

    Large values come in blobs, often just where the outputs look, so it is more than one element's share.
    Few probes see a peak, so the measurement is pulled towards what is usual for a map of the size.
    """
    usual = (np.prod(shape) / slope.size) ** -0.6
    measured = blobs[0].sum() / (np.vdot(blobs[1], slope) + 1e-300)
    return float(np.sqrt(np.clip(measured, usual / 30, usual * 30) * usual))


def _without_idle_peaks(spread: Spread, large: Array) -> Spread:
    """Cap the channels whose large values occur only where the outputs are already settled.

    Only the top is judged so, and only where it is open: a value that saturates the next operator has no
    gradient either, yet clipping it would bring it back to life.
    """
    high = spread.high
    count, weight, plain, weighted = large.reshape(4, *high.peak.shape) + 1e-200
    share = np.maximum(IDLE_MARGIN * (weighted / weight / (plain / count)) ** (1 / LARGE_POWER), LEAST_SHARE)
    idle = (share < 1) & (high.start > 0) & np.isinf(high.cap)
    cap = np.where(idle, share * spread.limits()[1], high.cap)
    return replace(spread, high=replace(high, cap=cap, peak=np.minimum(high.peak, cap)))
