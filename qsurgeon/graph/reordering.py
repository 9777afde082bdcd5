"""Storing a tensor's channels in another order, which the layers that read it make up for."""

from collections.abc import Collection

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.ops import edit_channels, is_depthwise, keeps_channels

Orders = dict[str, Array]
"""The new order of each tensor whose channels were permuted."""


class FixedOrder(Exception):
    """Something depends on the order of the channels. The message says what."""


def reorder(graph: Graph, tensor: str, order: Array, ignored: Collection[str] = ()) -> Orders:
    """Adapt what follows `tensor` to its holding the old channel `order[i]` as channel `i`.

    The readers that compute the tensors `ignored` are the caller's to adapt. After `FixedOrder` the
    graph is half edited, so work on a copy.
    """
    return _spread(graph, {tensor: order}, tensor, ignored)


def reorder_at_source(graph: Graph, tensor: str, order: Array, ignored: Collection[str] = ()) -> Orders:
    """The same, and make the Conv that `tensor` comes from produce that order."""
    conv = graph.producer(tensor)
    while conv and keeps_channels(graph, conv):
        conv = graph.producer(max(graph.variables(conv), key=lambda name: graph.shape(name)[1]))
    if not conv or conv.op != "Conv" or conv.attrs["group"] > 1 or len(graph.variables(conv)) > 1:
        raise FixedOrder(f"'{tensor}' does not come from a dense Conv")
    graph.update(conv, {i: graph.constants[conv.inputs[i]][order] for i in (1, 2)})
    return _spread(graph, {conv.output: order}, tensor, ignored)


def _spread(graph: Graph, orders: Orders, handed_over: str, ignored: Collection[str]) -> Orders:
    for node in graph.nodes():
        changed = [name for name in node.reads if name in orders]
        if node.output in ignored:
            if set(changed) - {handed_over}:
                raise FixedOrder(f"{node} needs its channels in their old order")
        elif changed and (order := _adapt(graph, node, orders)) is not None:
            orders[node.output] = order
    if outputs := [name for name in graph.outputs if name in orders]:
        raise FixedOrder(f"the output '{outputs[0]}' needs its channels in their old order")
    return orders


def _adapt(graph: Graph, node: Node, orders: Orders) -> Array | None:
    """Edit the node's constants to suit. Returns the order of its output, if that changes too."""
    variables = graph.variables(node)
    if node.op == "Concat" and node.attrs["axis"] == 1:
        parts, start = [], 0
        for name in node.inputs:
            parts.append(start + orders.get(name, np.arange(graph.shape(name)[1])))
            start += len(parts[-1])
        return np.concatenate(parts)
    order = orders.get(variables[0])
    if order is not None and all(np.array_equal(orders.get(name, ()), order) for name in variables):
        if node.op in ("Conv", "ConvTranspose", "Gemm") and variables == [node.inputs[0]]:
            weight, bias = (graph.constants[name] for name in node.inputs[1:])
            if node.attrs.get("group", 1) == 1:
                graph.update(node, {1: weight[order] if node.op == "ConvTranspose" else weight[:, order]})
                return None
            if is_depthwise(graph, node):
                order = np.arange(len(weight)).reshape(len(order), -1)[order].ravel()
                graph.update(node, {1: weight[order], 2: bias[order]})
                return order
        elif keeps_channels(graph, node):
            if constants := edit_channels(graph, node, lambda value, axis: value.take(order, axis)):
                graph.update(node, constants)
            return order
    raise FixedOrder(f"{node} needs its channels in their old order")
