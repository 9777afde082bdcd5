"""From a survey of the channels to the problem whose solution is their scales."""

from collections.abc import Mapping

import numpy as np

from qsurgeon.fitting.balance import WEIGHT_SHARPNESS, Activations, Balance, Weights
from qsurgeon.fitting.channels import Channels
from qsurgeon.fitting.sharing import joined
from qsurgeon.fitting.survey import Survey
from qsurgeon.fitting.tails import Spread
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import is_depthwise

WEIGHT_DISCOUNT = 0.5  # error feedback removes part of the weights' rounding error


def pose(
    body: Graph, channels: Channels, spreads: Mapping[str, Spread], found: Survey, per_channel: bool
) -> Balance:
    groups, numbers, columns = joined(body), dict[str, int](), []
    for name, spread in spreads.items():
        if spread.sensitivity is not None:
            grid, (low, high) = numbers.setdefault(groups.root(name), len(numbers)), spread.limits()
            parts = np.broadcast_arrays(channels.variables[name], grid, -low, high, spread.sensitivity)
            variable, grids, below, above, sensitivity = (part.ravel() for part in parts)
            columns.append((variable, grids, *_steadied(below.clip(0), above.clip(0), sensitivity)))
    # With a step for each channel, a depthwise layer's rounding does not depend on any scale.
    weights = [
        _weights(layer, channels, found)
        for layer in channels.layers
        if layer.node.output in found.sensitivity and not (per_channel and is_depthwise(body, layer.node))
    ]
    activations = Activations(*map(np.concatenate, zip(*columns, strict=True)))
    return Balance(channels.count, activations, weights, per_channel)


def _steadied(below: Array, above: Array, sensitivity: Array) -> tuple[Array, Array, Array]:
    """Allow that a channel which was silent or idle during calibration may not always be."""
    span, slope = below + above, np.sqrt(sensitivity)
    least = 0.1 * np.minimum(np.mean(span * slope) / (slope + 1e-30), span.mean())
    above = np.maximum(above, least - below)
    idle = 0.02 * np.mean((span * slope) ** 2) / ((below + above) ** 2 + 1e-60)
    return below, above, sensitivity + idle


def _weights(layer: Layer, channels: Channels, found: Survey) -> Weights:
    x, y = layer.node.inputs[0], layer.node.output
    variance = found.variance[x] * layer.weight.shape[2] * WEIGHT_DISCOUNT
    inputs, outputs, variance, sensitivity = (
        part.reshape(layer.groups, -1)
        for part in (channels.of_input(layer), channels.variables[y], variance, found.sensitivity[y])
    )
    peaks = np.abs(layer.weight).max(2).astype(np.float64).reshape(*outputs.shape, -1)
    return Weights(inputs, outputs, peaks**WEIGHT_SHARPNESS, variance, sensitivity)
