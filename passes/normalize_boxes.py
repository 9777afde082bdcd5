"""Pixel coordinates as 0..1, with no new operator in the body.

A positive factor f on a result can be pushed back to where the pixels are made:

    f * (a + b) = f*a + f*b      f * (a * c) = a * (f*c)      f * clip(a, l, h) = clip(f*a, f*l, f*h)

It ends in the stride, grid and anchor constants, or in a layer's weights. The tail multiplies by 1/f.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from qsurgeon.data import extents
from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.elements import compress, rearrange
from qsurgeon.graph.intervals import Interval, after_layers, estimate
from qsurgeon.graph.ir import Array, Graph, Node, Shape, scalar
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import per_channel
from qsurgeon.graph.origins import moved, mover, numbered
from qsurgeon.graph.pixels import Image, find_coordinates, image_of
from qsurgeon.passes.base import Context, Declined, Outcome, Pass

HOMOGENEOUS = ("Add", "Sub", "Max", "Min", "Neg", "Abs", "Relu", "LeakyRelu", "Clip")
"""Scaling all their operands scales the result."""
ONE = scalar(1)


@dataclass(frozen=True)
class NormalizeBoxes(Pass):
    """Make boxes and keypoints 0..1 instead of pixels, so that they can share a scale with scores.

    x is divided by the input's width and y by its height, inside the constants of the decode. A division
    that the model already makes at the end is folded in the same way. The tail restores pixels.

        (offset + grid) * stride  ->  (offset + grid) * (stride / size)
    """

    keeps_ranges = True

    def run(self, model: Model, context: Context) -> Outcome:
        body, outcome = model.body, Outcome()
        if not (image := image_of(body)):
            return Outcome(notes=["The model has no image input, so pixels cannot be recognised."])
        intervals = estimate(body)
        observed = {}
        if context.samples:
            calibrate(model, context.samples)
            observed = {
                n: ends.high for n, ends in extents.intervals(body, body.outputs, model.ranges).items()
            }
        found = {
            name: coordinates
            for name in body.outputs
            if (coordinates := find_coordinates(body, name, image, intervals[name], observed.get(name)))
        }
        divisions = [str(node) for node in after_layers(body) if _divides(body, node, image, intervals)]
        sites = [f"output '{name}'" for name in found] + divisions
        # Where x and y pass through one constant or one channel, they can only share a divisor.
        for height, width in dict.fromkeys([image, (max(image), max(image))] if sites else []):
            factors = {}
            for name, (axis, x, y) in found.items():
                factor = np.ones(body.shape(name)[axis], np.float32)
                factor[x], factor[y] = 1 / width, 1 / height
                factors[name] = compress(factor.reshape(-1, *[1] * (len(body.shape(name)) - axis - 1)))
            trial = body.copy()
            try:
                applied = _Rescaling(trial, image, intervals).apply(factors)
            except Declined as reason:
                outcome.declined = [(site, str(reason)) for site in sites]
            else:
                model.body = trial
                _scale_ranges(model, applied)
                for name, factor in factors.items():
                    _restore_in_tail(model, name, factor)
                return Outcome(sites, notes=[f"x is divided by {width} and y by {height}."] if found else [])
        return outcome


def _scale_ranges(model: Model, factors: Mapping[str, Array]) -> None:
    """Where no reader cares, the factor that an element got is not known, so its tensor is observed again."""
    for name, factor in factors.items():
        if mover(model.body, name) or np.isnan(factor).any():
            model.ranges.pop(name, None)
        elif (factor != 1).any():
            extents.follow(model.body, model.ranges, name, partial(np.multiply, factor))


def _divides(graph: Graph, node: Node, image: Image, intervals: Mapping[str, Interval]) -> bool:
    """Whether the node divides pixels by the image's size."""
    if node.op != "Mul" or not (operands := graph.with_constant(node)):
        return False
    tensor, constant = operands
    pixels = (intervals[tensor].high >= image.pixel_sized) & np.isin(np.rint(1 / constant.clip(1e-9)), image)
    return bool(pixels.any() and constant.min() > 0 and graph.shape(tensor) == graph.shape(node.output))


def _restore_in_tail(model: Model, output: str, factor: Array) -> None:
    body = model.body
    name = model.rename(output, f"{output}/normalized")
    body.define(output, "Mul", [name, np.rint(1 / factor)])
    model.move_to_tail(body.ancestors([output], [name]))


class _Rescaling:
    """Walks the decode backwards with the factor that each tensor's readers need on each of its elements.

    A factor is NaN where no reader cares.
    """

    def __init__(self, graph: Graph, image: Image, intervals: Mapping[str, Interval]) -> None:
        self.graph, self.image, self.intervals = graph, image, intervals
        self.factors: dict[str, Array] = {}

    def apply(self, factors: Mapping[str, Array]) -> dict[str, Array]:
        """Edit the graph so that the outputs are multiplied by `factors`. Returns each tensor's factor."""
        graph = self.graph
        decode = set(after_layers(graph))
        for name in graph.outputs:
            self._ask(name, factors.get(name, ONE))
        for node in reversed(graph.nodes()):
            if node in decode and mover(graph, node.output):
                self._through_move(node)
            elif node in decode and _divides(graph, node, self.image, self.intervals):
                self._drop_division(node)
            elif any(self._changed(name) for name in node.outputs):
                self._through(node, self.factors[node.output])
            else:
                for name in graph.variables(node):
                    self._ask(name, ONE)
        if inputs := [name for name in graph.inputs if self._changed(name)]:
            raise Declined(f"the pixels come from the input '{inputs[0]}'")
        graph.prune()
        return self.factors

    def _changed(self, tensor: str) -> bool:
        return bool((np.abs(self.factors.get(tensor, ONE) - 1) > 1e-6).any())

    def _ask(self, tensor: str, factor: Array) -> None:
        asked = self.factors.get(tensor, factor)
        self.factors[tensor] = _agreed(np.fmin(asked, factor), np.fmax(asked, factor), tensor)

    def _give(self, node: Node, factors: Mapping[int, Array]) -> None:
        """Multiply constant operands by their factor, and ask it of the others."""
        graph, constants = self.graph, {}
        for index, name in enumerate(node.inputs):
            factor = factors.get(index, ONE)
            if name in graph.variables(node):
                self._ask(name, _unbroadcast(factor, graph.shape(name), name))
            elif index in factors and (_filled(factor) != 1).any():
                constants[index] = graph.constants[name] * _filled(factor)
        if constants:
            graph.update(node, constants)

    def _through_move(self, node: Node) -> None:
        graph, ids, start = self.graph, {}, 0
        for name in dict.fromkeys(moved(node)):
            ids[name] = start + numbered(graph.shape(name))
            start += ids[name].size
        low, high = np.full((2, start), np.nan, np.float32)
        for name, sources in zip(node.outputs, rearrange(graph, node, ids) or (), strict=True):
            if name in self.factors:
                factor = np.broadcast_to(self.factors[name], sources.shape).ravel()
                np.fmin.at(low, sources.ravel(), factor)
                np.fmax.at(high, sources.ravel(), factor)
        factor = _agreed(low, high, node.inputs[0])
        self._give(node, {index: compress(factor[ids[name]]) for index, name in enumerate(moved(node))})

    def _drop_division(self, node: Node) -> None:
        tensor, constant = self.graph.with_constant(node) or ("", ONE)
        self._ask(tensor, self.factors[node.output] * constant)
        self.graph.define(node.output, "Identity", [tensor])

    def _through(self, node: Node, factor: Array) -> None:
        graph, operands = self.graph, range(len(node.inputs))
        if node.op in ("Conv", "Gemm") and len(graph.variables(node)) == 1:
            channels = per_channel(_filled(factor), graph.shape(node.output))
            if channels is None:
                raise Declined(f"{node} makes pixels and other values in one channel")
            rank = len(graph.shape(node.inputs[1]))
            self._give(node, {1: channels.reshape(-1, *[1] * (rank - 1)), 2: channels})
        elif node.op == "Clip":
            if _filled(factor).size > 1:
                raise Declined(f"{node} clips pixels and other values to the same bounds")
            self._give(node, {0: factor, **dict.fromkeys(operands[1:], _filled(factor).reshape(()))})
        elif node.op in HOMOGENEOUS:
            self._give(node, dict.fromkeys(operands, factor))
        elif node.op == "Mul" and node.inputs[0] == node.inputs[1]:
            self._give(node, dict.fromkeys(operands, np.sqrt(factor)))
        elif node.op == "Mul":
            self._give(node, {self._bearer(node): factor})
        elif node.op == "Div":
            self._give(node, {0: factor})
        else:
            raise Declined(f"the pixels come from {node}, which has no constant to fold a division into")

    def _bearer(self, product: Node) -> int:
        """The operand that brings pixels into a product: a stride or an anchor, or what is pixels already."""
        peaks = [self.intervals[name].peak for name in product.inputs]
        constants = [index for index, name in enumerate(product.inputs) if name in self.graph.constants]
        if not constants:
            return int(np.argmax(peaks))
        constant = constants[0]
        in_pixels = peaks[1 - constant] >= (2 if peaks[constant] > 1 else 1) * self.image.pixel_sized
        return 1 - constant if in_pixels else constant


def _agreed(low: Array, high: Array, tensor: str) -> Array:
    if (high > low * (1 + 1e-5)).any():
        raise Declined(f"'{tensor}' is needed both in pixels and divided")
    return low


def _unbroadcast(factor: Array, shape: Shape, tensor: str) -> Array:
    """The factor of an operand of `shape`, from that of the result it is broadcast to."""
    factor = factor.reshape((1,) * (len(shape) - factor.ndim) + factor.shape)
    sizes = (1,) * (factor.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    low, high = (end.reduce(factor, axes, keepdims=True) for end in (np.fmin, np.fmax))
    factor = _agreed(low, high, tensor)
    return factor.reshape(factor.shape[factor.ndim - len(shape) :])


def _filled(factor: Array) -> Array:
    """The smallest array without NaN that has the factor's values wherever they matter."""
    for axis in range(factor.ndim):
        low, high = (end.reduce(factor, axis, keepdims=True) for end in (np.fmin, np.fmax))
        if not (high > low).any():
            factor = low
    return np.nan_to_num(factor, nan=1)
