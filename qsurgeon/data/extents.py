"""Ranges that remember where in a tensor they were reached.

A rewrite that cuts, joins, permutes or scales tensors then gets their new ranges without another run
over the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from math import prod

from qsurgeon.graph.decode import decode_nodes
from qsurgeon.graph.elements import rearrange
from qsurgeon.graph.intervals import Interval
from qsurgeon.graph.ir import Array, Graph, Shape, scalar
from qsurgeon.graph.model import Range
from qsurgeon.graph.ops import channel_shape
from qsurgeon.graph.origins import mover, origins

MOST_ELEMENTS = 8 << 20
"""How many elements of the decode get a range each. Beyond that, its channels do."""


class Extent(Range):
    """An observed range, with that of each channel or element."""

    parts: Interval

    @classmethod
    def of(cls, low: Array, high: Array) -> Extent:
        extent = cls(float(low.min()), float(high.max()))
        extent.parts = Interval(low, high)
        return extent


def resolutions(graph: Graph, names: Iterable[str]) -> dict[str, Shape]:
    """How finely to observe each tensor: by channel, but by element in the decode, which mixes the axes."""
    fine, room = set(), MOST_ELEMENTS
    for node in decode_nodes(graph):
        if not mover(graph, node.output) and (size := prod(graph.shape(node.output))) <= room:
            fine.add(node.output)
            room -= size
    shapes = {name: graph.shape(name) for name in names}
    return {n: shape if n in fine or len(shape) < 2 else channel_shape(shape) for n, shape in shapes.items()}


def sources(graph: Graph, names: Iterable[str]) -> list[str]:
    """The tensors that must have a range for `intervals` to tell those of `names`."""
    found = (origin for name in names for origin in origins(graph, name))
    return [name for name in dict.fromkeys(found) if name not in graph.constants]


def intervals(graph: Graph, names: Iterable[str], ranges: Mapping[str, Range]) -> dict[str, Interval]:
    """The ends of each element of these tensors, from the ranges of their `sources`."""
    names = list(names)
    given = {name: _parts(graph, name, ranges[name]) for name in sources(graph, names)}
    sides = [graph.constants | {name: ends[side] for name, ends in given.items()} for side in (0, 1)]
    for node in graph.ancestors(names, given):
        for values in sides:
            values.update(zip(node.outputs, rearrange(graph, node, values) or (), strict=True))
    return {name: Interval(*(values[name] for values in sides)) for name in names}


def follow(graph: Graph, ranges: dict[str, Range], name: str, change: Callable[[Array], Array]) -> None:
    """Update the tensor's range, if it has one, for a `change` that moves or stretches its elements."""
    if name in ranges:
        ranges[name] = Extent.of(*map(change, _parts(graph, name, ranges[name])))


def _parts(graph: Graph, name: str, span: Range) -> Interval:
    """The range's own ends for every element, if a pass chose it or has changed the tensor's shape since."""
    shape = graph.shape(name)
    if isinstance(span, Extent):
        sizes = span.parts.low.shape
        if len(sizes) == len(shape) and all(size in (1, shape[axis]) for axis, size in enumerate(sizes)):
            return span.parts
    return Interval(*(scalar(end).reshape((1,) * len(shape)) for end in span))
