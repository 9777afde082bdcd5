"""Which integer grid each tensor gets. The converter, the QDQ export and the passes all follow this."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.elements import pad_fill
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.model import Range
from qsurgeon.graph.ops import LEARNED, MOVES, POOLS, clamp_bounds

KEEP_GRID = (*MOVES, *POOLS, "Resize", "Pad", "ReduceMax", "ReduceMin", "Cast")
"""Their kernels copy or compare integers, so the output must be on the grid of the first input."""
JOINS = ("Concat", "Max", "Min")
"""Every input must be on the output's grid. One that is not gets requantized first."""
CLAMPING = (*LEARNED, "Add", "Sub", "Mul")
"""They rescale their result, so a Relu or Clip after them costs nothing."""
SMALLEST_SPAN = 1e-9


class Grid(NamedTuple):
    """A real value is `scale * (integer - zero)`."""

    scale: float
    zero: int
    bits: int = 8

    @classmethod
    def spanning(cls, span: Range, bits: int = 8) -> "Grid":
        """The finest grid that holds zero and the range. TFLite's int16 grids are symmetric."""
        low, high = min(span.low, 0.0), max(span.high, 0.0)
        if bits == 16:
            return cls(float(np.float32(max(-low, high, SMALLEST_SPAN) / 32767)), 0, 16)
        scale = float(np.float32(max(high - low, SMALLEST_SPAN) / 255))
        return cls(scale, round(-low / scale) - 128)

    @property
    def limits(self) -> tuple[int, int]:
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    @property
    def span(self) -> Range:
        return Range(*(self.scale * (limit - self.zero) for limit in self.limits))

    def quantize(self, values: Array) -> Array:
        steps = np.clip(np.rint(values / np.float32(self.scale)) + self.zero, *self.limits)
        return np.asarray(steps).astype(f"int{self.bits}")

    def dequantize(self, integers: Array) -> Array:
        return (integers.astype(np.float32) - self.zero) * np.float32(self.scale)


PIXEL_GRID = Grid(1.0, -128)
"""It holds every uint8 exactly."""


def fixed_grid(op: str, bits: int = 8) -> Grid | None:
    """The output grid that TFLite's kernel for this operator insists on."""
    if op not in ("Sigmoid", "Softmax", "Tanh"):
        return None
    if bits == 16:
        return Grid(1 / 32768, 0, 16)
    return Grid(1 / 128, 0) if op == "Tanh" else Grid(1 / 256, -128)


def constant_grid(values: Array, bits: int = 8) -> Grid:
    """The grid of a constant operand. Positive multiples of one step get that step, and so are exact."""
    finite = values[np.isfinite(values)]
    span = Range(float(finite.min(initial=0)), float(finite.max(initial=0)))
    levels = np.unique(finite)
    if span.low == 0 < span.high and len(levels) <= 256:
        counts = np.arange(255, 0, -1)
        steps = np.outer(counts, levels / span.high)
        exact = counts[np.abs(steps - np.rint(steps)).max(1) < 1e-3]
        if len(exact):
            top = 255 if bits == 8 else 32767
            span = Range(0, span.high * top / (top // exact[0] * exact[0]))
    return Grid.spanning(span, bits)


def fused_clamp(graph: Graph, node: Node) -> Node | None:
    """The Relu or Clip that this node applies to its own result, which is therefore never rounded."""
    clamp = graph.sole_consumer(node.output, "Relu", "Clip") if node.op in CLAMPING else None
    bounds = clamp_bounds(graph, clamp) if clamp else None
    return clamp if bounds and bounds[0] <= 0 < bounds[1] else None


def grid_owners(graph: Graph, merge: bool = True) -> dict[str, str]:
    """For each tensor that exists in the integer model, the tensor whose range decides its grid.

    With `merge`, a tensor that serves only to be joined is made on the join's grid, and so rounded once.
    """
    owners = {name: name for name in graph.inputs}
    readers: dict[str, set[Node | None]] = {}
    nodes = graph.nodes()
    for node in nodes:
        if not fused_clamp(graph, node):
            for name in node.outputs:
                owners[name] = owners.get(node.inputs[0], name) if node.op in KEEP_GRID else name
    if not merge:
        return owners
    for name, owner in owners.items():
        users = readers.setdefault(owner, set())
        users.update(user for user in graph.consumers(name) if user.op not in KEEP_GRID)
        users.update([None] if name in graph.outputs else [])
    merged: dict[str, str] = {}
    for join in reversed([node for node in nodes if node.op in JOINS]):
        for owner in (owners[name] for name in graph.variables(join)):
            maker = graph.producer(owner)
            if (
                readers[owner] == {join}
                and maker
                and not fixed_grid(maker.op)
                and not _saturates(graph, maker)
            ):
                merged[owner] = merged.get(join.output, join.output)
    return {name: merged.get(owner, owner) for name, owner in owners.items()}


def _saturates(graph: Graph, node: Node) -> bool:
    """Whether the node is a Clip that TFLite has no fused activation for, so that its grid must clip."""
    return node.op == "Clip" and clamp_bounds(graph, node) not in ((0, 6), (-1, 1))


def assign_grids(graph: Graph, ranges: Mapping[str, Range], bits: int = 8) -> dict[str, Grid]:
    """The grid of each tensor that exists in the integer model."""
    owners = grid_owners(graph)
    spans = {owner: ranges[owner] for owner in owners.values()}
    for node in graph.nodes("Pad"):
        if np.isfinite(fill := pad_fill(graph, node)):
            low, high = spans[owners[node.output]]
            spans[owners[node.output]] = Range(min(low, fill), max(high, fill))
    grids = {}
    for owner, span in spans.items():
        maker = graph.producer(owner)
        grid = fixed_grid(maker.op, bits) if maker else None
        if graph.types[owner].dtype == np.uint8 and bits == 8:
            grid = PIXEL_GRID
        grids[owner] = grid or Grid.spanning(span, bits)
    return {name: grids[owner] for name, owner in owners.items()}


def weight_scales(
    weight: Array, bias: Array, input_scale: float, per_channel: bool = True, bits: int = 8
) -> Array:
    """One symmetric int8 scale for each output channel, which is axis 0 of `weight`.

    A scale is widened where the bias, stored on the product of the two scales, would overflow.
    `bits` is the width of the activations.
    """
    peaks = np.abs(weight).reshape(len(weight), -1).max(1)
    room = 2.0**30 if bits == 8 else 2.0**38
    scales = np.maximum(peaks / np.float32(127), np.abs(bias) / (input_scale * room))
    scales = np.where(scales > 1e-20, scales, max(scales.max(), 1e-20))
    return (scales if per_channel else np.full_like(scales, scales.max())).astype(np.float32)
