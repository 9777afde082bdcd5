"""Telling apart the unlike values, such as boxes and scores, that a tensor holds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.grids import SMALLEST_SPAN, fixed_grid
from qsurgeon.graph.intervals import TYPICAL, after_layers, estimate
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Range, hull
from qsurgeon.graph.origins import mover, origin_map, other_axes

SAME_FORMULA = 8
"""Values computed alike, as on the levels of a head, must differ this many times more to be unlike."""


class Kinds(NamedTuple):
    axis: int
    indices: list[Array]
    """The places of each kind along the axis."""
    ranges: list[Range]


class _Group(NamedTuple):
    indices: Array
    range: Range
    formula: frozenset[str]


def estimated_ranges(graph: Graph) -> dict[str, Range]:
    """Stand-ins for observed ranges, after the last learned layers."""
    return {name: hull(*ends) for name, ends in estimate(graph).items()}


def width(span: Range) -> float:
    """What an int8 grid over the range covers, given that it must hold zero."""
    return max(max(span.high, 0) - min(span.low, 0), SMALLEST_SPAN)


def find_kinds(graph: Graph, tensor: str, ranges: Mapping[str, Range], ratio: float) -> Kinds | None:
    """The best way to divide a joined tensor along one axis; None if no part's step is `ratio` too coarse."""
    names, source = origin_map(graph, tensor)
    spans = [_span(graph, name, ranges) for name in names]
    decode = set(after_layers(graph))
    given = {name for node in decode for name in node.reads} - {n for node in decode for n in node.outputs}
    formulas = [
        frozenset(n.op for n in graph.ancestors([name], given) if n in decode and not mover(graph, n.output))
        for name in names
    ]
    masks = [source == index for index in range(len(names))]
    options = []
    for axis in range(source.ndim):
        supplies = np.stack([mask.any(other_axes(mask, axis)) for mask in masks], 1)
        patterns, which = np.unique(supplies, axis=0, return_inverse=True)
        groups = []
        for index, pattern in enumerate(patterns):
            members = np.flatnonzero(pattern)
            span, formula = (
                hull(*(spans[m] for m in members)),
                frozenset().union(*(formulas[m] for m in members)),
            )
            groups.append(_Group(np.flatnonzero(which == index), span, formula))
        if len(kinds := _cluster(groups, ratio)) > 1:
            bits = sum(len(kind.indices) * np.log2(width(kind.range)) for kind in kinds) / len(supplies)
            options.append((bits, axis, kinds))
    if not options:
        return None
    _, axis, kinds = min(options)
    return Kinds(axis, [kind.indices for kind in kinds], [kind.range for kind in kinds])


def _span(graph: Graph, tensor: str, ranges: Mapping[str, Range]) -> Range:
    if tensor in graph.constants:
        return hull(graph.constants[tensor])
    maker = graph.producer(tensor)
    # A score that stayed low on the samples is on the 0..1 grid all the same.
    if maker and (grid := fixed_grid(maker.op)):
        return Range(grid.span.low, 1.0)
    return ranges.get(tensor, Range(-TYPICAL, TYPICAL))


def _cluster(groups: list[_Group], ratio: float) -> list[_Group]:
    """From the narrowest group up, merge each into the first kind that it does not coarsen too much."""
    kinds: list[list[_Group]] = []
    for group in sorted(groups, key=lambda group: width(group.range)):
        for kind in kinds:
            limit = ratio * (SAME_FORMULA if group.formula == kind[0].formula else 1)
            if width(hull(group.range, *(other.range for other in kind))) < limit * width(kind[0].range):
                kind.append(group)
                break
        else:
            kinds.append([group])
    merged = [
        _Group(
            np.sort(np.concatenate([g.indices for g in kind])), hull(*(g.range for g in kind)), frozenset()
        )
        for kind in kinds
    ]
    return sorted(merged, key=lambda kind: kind.indices[0])
