"""What equalization needs to know about every channel: its range, its variance and its sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qsurgeon.data.statistics import extremes
from qsurgeon.fitting.balance import WEIGHT_SHARPNESS, Activations, Balance, Weights
from qsurgeon.fitting.channels import Channels
from qsurgeon.fitting.rescaling import carry_offsets, shiftable
from qsurgeon.fitting.saturation import needed
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.fitting.sharing import joined, rounded
from qsurgeon.graph.ir import Array, Shape
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import is_depthwise
from qsurgeon.graph.runtime import Tensors
import os
P=lambda k,d: float(os.environ.get(k,d))
PROBES = int(P("PROBES",16))
FEW_POSITIONS = 16  # with fewer in a sample, a channel's own range is a poor guess at its next value
WEIGHT_DISCOUNT = P("WD",0.5)  # error feedback removes part of the weights' rounding error


@dataclass
class Survey:
    """Arrays have the shapes of the tensors' variables. Values are those left after the offsets."""

    observed: dict[str, tuple[Array, Array]]
    """The span each channel needs to hold every value that matters."""
    usual: dict[str, tuple[Array, Array]]
    """The same without the rarest values, which say little about the next sample."""
    sensitivity: Tensors
    variance: Tensors
    offsets: Tensors


def survey(model: Model, channels: Channels, samples: Sequence[Tensors]) -> Survey:
    body = model.body
    shapes = {name: channels.variables[name].shape for name in rounded(body)}
    inputs = list(dict.fromkeys(layer.node.inputs[0] for layer in channels.layers))
    inside = {node.output for gate in channels.gates for node in gate.nodes}
    outputs = {layer.node.output: channels.variables[layer.node.output].shape for layer in channels.layers}
    probed = {name: shape for name, shape in shapes.items() if name not in inside} | outputs
    probe = Probe(model, [*probed, *inputs])
    sensitivity, variance = _moments(probe, probed, inputs, samples)
    heads = {head.name: head for head in probe.heads}
    shapes |= {n: (1, body.shape(n)[1], *(1,) * (len(body.shape(n)) - 2)) for n in heads if n in shapes}
    observed, usual = {}, {}
    for name, (lows, highs) in extremes(body, shapes, samples, keep=1 + len(samples) // int(P("KEEP",24))).items():
        for spans, low, high in ((observed, lows[0], highs[0]), (usual, lows.mean(0), highs.mean(0))):
            if np.prod(body.shape(name)) < FEW_POSITIONS * low.size and name in heads:
                low, high = np.full_like(low, lows.min()), np.full_like(high, highs.max())
            elif name in heads:
                low, high = (end.reshape(low.shape) for end in heads[name].bounds(lows[0].ravel(), highs[0].ravel()))
            least, most = needed(body, name)
            spans[name] = tuple(np.clip(end, least.min(), most.max()) for end in (low, high))
    movable = shiftable(body)
    offsets = carry_offsets(body, {n: sum(usual[n]) / 2 for n in outputs if n in movable and n in usual})
    for spans in (observed, usual):
        spans.update({n: (spans[n][0] - shift, spans[n][1] - shift) for n, shift in offsets.items() if n in spans})
    return Survey(observed, usual, sensitivity, variance, offsets)


def _moments(
    probe: Probe, shapes: dict[str, Shape], inputs: list[str], samples: Sequence[Tensors]
) -> tuple[Tensors, Tensors]:
    def reduce(values: Tensors, gradients: Tensors) -> dict[tuple[str, str], Array]:
        sums = {("slope", n): _sum_squares(g, shapes[n]) for n, g in gradients.items() if n in shapes}
        for name in inputs:
            x = values[name].reshape(*values[name].shape[:2], -1)
            count = x.size / x.shape[1]
            sums["mean", name] = x.sum((0, 2)) / count
            sums["square", name] = _sum_squares(x, (1, x.shape[1], 1)).ravel() / count
        return sums

    total: dict[tuple[str, str], Array] = {}
    for sums in probe.map(reduce, samples, PROBES, "Weighing channels"):
        total = {key: total.get(key, 0) + value.astype(np.float64) / PROBES for key, value in sums.items()}
    slopes = {name: np.nan_to_num(value, posinf=0) for (kind, name), value in total.items() if kind == "slope"}
    # A little of the mean stays, since bias correction is not perfect and padding sees it.
    return slopes, {name: total["square", name] - 0.9 * total["mean", name] ** 2 for name in inputs}


def _sum_squares(values: Array, shape: Shape) -> Array:
    if values.ndim > 2 and max(shape[2:]) == 1:
        values = values.reshape(*values.shape[:2], -1)
        squares = np.vecdot(values, values).reshape(values.shape[:2] + (1,) * (len(shape) - 2))
    else:
        squares = np.square(values)
    return squares.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def pose(model: Model, channels: Channels, found: Survey, per_channel: bool) -> Balance:
    """The problem whose solution is the best scales."""
    groups, numbers, columns = joined(model.body), dict[str, int](), []
    for name, (low, high) in found.usual.items():
        if name in found.sensitivity:
            grid = numbers.setdefault(groups.root(name), len(numbers))
            parts = np.broadcast_arrays(channels.variables[name], grid, -low, high, found.sensitivity[name])
            variable, grids, below, above, sensitivity = (part.ravel() for part in parts)
            columns.append((variable, grids, *_steadied(below.clip(0), above.clip(0), sensitivity)))
    weights = []
    for layer in channels.layers:
        x, y = layer.node.inputs[0], layer.node.output
        if y in found.sensitivity and not (per_channel and is_depthwise(model.body, layer.node)):
            peaks = np.abs(layer.weight).max(2).astype(np.float64)
            variance = found.variance[x] * layer.weight.shape[2] * WEIGHT_DISCOUNT
            inputs, outputs, variance, sensitivity = (
                part.reshape(layer.groups, -1)
                for part in (channels.of_input(layer), channels.variables[y], variance, found.sensitivity[y])
            )
            powers = peaks.reshape(*outputs.shape, -1) ** WEIGHT_SHARPNESS
            weights.append(Weights(inputs, outputs, powers, variance, sensitivity))
    return Balance(channels.count, Activations(*map(np.concatenate, zip(*columns, strict=True))), weights, per_channel)


def _steadied(below: Array, above: Array, sensitivity: Array) -> tuple[Array, Array, Array]:
    """Allow that a channel which was silent or idle during calibration may not always be."""
    span, slope = below + above, np.sqrt(sensitivity)
    least = 0.1 * np.minimum(np.mean(span * slope) / (slope + 1e-30), span.mean())
    above = np.maximum(above, least - below)
    idle = 0.02 * np.mean((span * slope) ** 2) / ((below + above) ** 2 + 1e-60)
    return below, above, sensitivity + idle
