"""What the structure alone says about the values after the last learned layers."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.elements import rearrange
from qsurgeon.graph.ir import Array, Graph, Node, scalar
from qsurgeon.graph.ops import clamp_bounds, is_learned
from qsurgeon.graph.origins import moved, mover, origins

TYPICAL = 3.0
"""How far from zero a learned layer's output is taken to reach. It is a guess, not a bound."""


class Interval(NamedTuple):
    """The least and greatest value of each element, as arrays that broadcast to the tensor."""

    low: Array
    high: Array

    @property
    def peak(self) -> float:
        return float(max(-self.low.min(), self.high.max()))


UNKNOWN = Interval(scalar(-TYPICAL), scalar(TYPICAL))
_BOUNDED = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_MONOTONIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Neg": np.negative,
    "Exp": lambda x: np.exp(np.minimum(x, 20)),
    "Sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "Cast": np.asarray,
}


def after_layers(graph: Graph) -> list[Node]:
    """The decode and the activations of the last learned layers, in running order."""
    return graph.ancestors(graph.outputs, (n.output for n in graph.nodes() if is_learned(graph, n)))


def estimate(graph: Graph) -> dict[str, Interval]:
    """An interval for the outputs and for everything that `after_layers` read or compute."""
    found = dict.fromkeys(graph.outputs, UNKNOWN)
    for node in after_layers(graph):
        for name in node.reads:
            value = graph.constants.get(name)
            found.setdefault(name, UNKNOWN if value is None else Interval(value, value))
        if mover(graph, node.output):
            lows, highs = (
                rearrange(graph, node, {n: found[n][i] for n in moved(node)}) or [] for i in (0, 1)
            )
            found.update(zip(node.outputs, map(Interval, lows, highs), strict=True))
        else:
            found.update(dict.fromkeys(node.outputs, _interval(graph, node, found)))
    return found


def _interval(graph: Graph, node: Node, found: dict[str, Interval]) -> Interval:
    operands = [found[name] for name in node.inputs if name]
    if node.op in _BOUNDED:
        return Interval(*map(scalar, _BOUNDED[node.op]))
    if node.op in ("Relu", "Clip") and (bounds := clamp_bounds(graph, node)):
        return Interval(*(np.clip(end, *bounds) for end in operands[0]))
    if (bins := _bins(graph, node)) is not None:
        return Interval(scalar(min(bins.min(), 0)), scalar(bins.max()))
    if (function := _MONOTONIC.get(node.op)) and len(operands) <= 2:
        first, *second = operands
        corners = [function(a, b) for a in first for b in second[0]] if second else map(function, first)
        ends = [np.asarray(corner, np.float32) for corner in corners]
        return Interval(reduce(np.minimum, ends), reduce(np.maximum, ends))
    return UNKNOWN


def _bins(graph: Graph, node: Node) -> Array | None:
    """The bin positions, if the node takes the mean of a Softmax's distribution over them."""
    weighing = graph.producer(node.inputs[0], "Mul") if node.op == "ReduceSum" else node
    if weighing is None or (weighing is node and node.op not in ("Conv", "Gemm", "MatMul")):
        return None
    variables = graph.variables(weighing)
    if len(variables) != 1 or not all(graph.producer(n, "Softmax") for n in origins(graph, variables[0])):
        return None
    return next((graph.constants[name] for name in weighing.inputs if name in graph.constants), None)
