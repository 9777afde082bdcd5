"""The values of a tensor that its readers cannot tell apart."""

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.ops import Gate, clamp_bounds, match_gate

Bounds = tuple[Array, Array]

# Beyond these, the operator's int8 output no longer changes.
FLAT = {"Sigmoid": (-6.3, 5.2), "Tanh": (-3.2, 2.7), "Gelu": (-4.0, np.inf), "Elu": (-6.3, np.inf)}
EVERYTHING: Bounds = (np.array(-np.inf), np.array(np.inf))


def needed(graph: Graph, tensor: str, depth: int = 6) -> Bounds:
    """Bounds, broadcastable to the tensor, to which it can be clipped without changing what follows."""
    users = graph.consumers(tensor)
    if tensor in graph.outputs or not users or not depth:
        return EVERYTHING
    if gate := next(filter(None, (match_gate(graph, user) for user in users)), None):
        if gate.source != tensor or not _vanishes_below(graph, gate):
            return EVERYTHING
        users = tuple(user for user in users if user is not gate.product)
    lows, highs = zip(*(_needed_by(graph, user, tensor, depth) for user in users), strict=True)
    low, high = np.min(np.broadcast_arrays(*lows), 0), np.max(np.broadcast_arrays(*highs), 0)
    # The grid's end may be rounded inwards, and a gate that is left ajar leaks at every flat element.
    return (low * 1.03, EVERYTHING[1]) if gate else (low, high)


def possible(graph: Graph, tensor: str) -> tuple[float, float]:
    """Bounds that the tensor cannot pass, whatever the input."""
    node = graph.producer(tensor)
    return (clamp_bounds(graph, node) if node else None) or (-np.inf, np.inf)


def _needed_by(graph: Graph, node: Node, tensor: str, depth: int) -> Bounds:
    if bounds := FLAT.get(node.op) or clamp_bounds(graph, node):
        return np.array(bounds[0]), np.array(bounds[1])
    if node.op in ("MaxPool", "Reshape", "Transpose"):
        low, high = needed(graph, node.output, depth - 1)
        return np.array(low.min()), np.array(high.max())
    pair = graph.with_constant(node) if node.op in ("Add", "Mul") else None
    if (
        not pair
        or graph.shape(tensor) != graph.shape(node.output)
        or (node.op == "Mul" and not pair[1].all())
    ):
        return EVERYTHING
    ends = [
        end - pair[1] if node.op == "Add" else end / pair[1] for end in needed(graph, node.output, depth - 1)
    ]
    return np.minimum(*ends), np.maximum(*ends)


def _vanishes_below(graph: Graph, gate: Gate) -> bool:
    """Whether the gate shuts for negative inputs, so that their size no longer matters."""
    pairs = [graph.with_constant(node) for node in gate.nodes if node.op == "Mul"]
    negative = [bool((pair[1] < 0).all()) for pair in pairs if pair and (pair[1] <= 0).any()]
    *steps, last = gate.nodes
    if gate.kind == "mish":
        return negative == [True]
    linear = all(node.op in ("Mul", "Add") and graph.with_constant(node) for node in steps)
    shuts = last.op == "Sigmoid" or (clamp_bounds(graph, last) or (1,))[0] == 0
    return linear and shuts and not negative
