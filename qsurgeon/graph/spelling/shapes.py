"""Operators that move elements, with their sizes and axes stated."""

import numpy as np

from qsurgeon.graph.elements import slices
from qsurgeon.graph.ir import Array, Graph, Node, ints
from qsurgeon.graph.ops import REDUCTIONS


def extras_used(graph: Graph, node: Node) -> bool:
    """Whether anything reads the outputs after the first, such as a mask or indices."""
    return any(graph.consumers(name) or name in graph.outputs for name in node.outputs[1:])


def _reshape(graph: Graph, node: Node) -> None:
    if 0 not in graph.shape(node.output):
        graph.define(node.output, "Reshape", [node.inputs[0], ints(*graph.shape(node.output))])


def _transpose(graph: Graph, node: Node) -> None:
    graph.update(node, perm=node.attrs.get("perm", list(range(len(graph.shape(node.output))))[::-1]))


def _axis(graph: Graph, node: Node) -> Node:
    axis = node.attrs.get("axis", -1 if node.op.endswith("Softmax") else 0)
    return graph.update(node, axis=axis % len(graph.shape(node.inputs[0])))


def _split(graph: Graph, node: Node) -> None:
    axis = node.attrs.get("axis", 0) % len(graph.shape(node.output))
    sizes = graph.add_constant(
        f"{node.output}:sizes", ints(*(graph.shape(name)[axis] for name in node.outputs))
    )
    graph.put(Node("Split", (node.inputs[0], sizes), node.outputs, {"axis": axis}, node.name))


def _slice(graph: Graph, node: Node) -> None:
    if graph.variables(node) != [node.inputs[0]]:
        return
    cuts = []
    for axis, (part, size) in enumerate(zip(slices(graph, node), graph.shape(node.inputs[0]), strict=True)):
        start, end, step = part.indices(size)
        if (start, end, step) != (0, size, 1):
            cuts.append((start, end if end >= 0 else -size - 1, axis, step))
    if cuts:
        graph.define(node.output, "Slice", [node.inputs[0], *np.array(cuts, np.int64).T])
    else:
        graph.define(node.output, "Identity", node.inputs[:1])


def _reduce(graph: Graph, node: Node) -> None:
    if graph.variables(node) != [node.inputs[0]]:
        return
    rank, axes = len(graph.shape(node.inputs[0])), graph.value(node, 1)
    if axes is None or not axes.size:
        axes = ints(*(() if node.attrs.get("noop_with_empty_axes") else range(rank)))
    if axes.size:
        graph.define(
            node.output,
            node.op,
            [node.inputs[0], np.sort(axes % rank)],
            keepdims=node.attrs.get("keepdims", 1),
        )
    else:
        graph.define(node.output, "Identity", node.inputs[:1])


def _cast(graph: Graph, node: Node) -> None:
    if graph.types[node.inputs[0]].dtype == graph.types[node.output].dtype:
        graph.define(node.output, "Identity", node.inputs[:1])


def _dropout(graph: Graph, node: Node) -> None:
    training = graph.value(node, 2)
    if graph.variables(node) == [node.inputs[0]] and not training and not extras_used(graph, node):
        graph.define(node.output, "Identity", node.inputs[:1])


def _scatter(graph: Graph, node: Node) -> None:
    """`x[..., a:b] = y` is exported as ScatterND. It is a Concat of `y` with the rest of `x`."""
    x, _, updates = node.inputs
    indices, shape = graph.value(node, 1), graph.shape(x)
    if indices is None or not indices.size or node.attrs.get("reduction", "none") != "none":
        return
    rows = indices.reshape(-1, indices.shape[-1]) % shape[: indices.shape[-1]]
    first, last = rows.min(0), rows.max(0) + 1
    partial = np.flatnonzero(last - first != shape[: len(first)])
    if len(partial) > 1 or not _fills(rows - first, last - first):
        return
    axis = int(partial[0]) if len(partial) else 0
    block = graph.add("Reshape", [updates, ints(*(last - first), *shape[len(first) :])], f"{updates}/block")
    before, after = (
        [graph.add("Slice", [x, ints(a), ints(b), ints(axis), ints(1)], f"{node.output}/kept")]
        if a < b
        else []
        for a, b in ((0, first[axis]), (last[axis], shape[axis]))
    )
    graph.define(node.output, "Concat", [*before, block, *after], axis=axis)


def _fills(rows: Array, box: Array) -> bool:
    """Whether the rows list each cell of the box once, in order."""
    return np.array_equal(np.ravel_multi_index(tuple(rows.T), tuple(box)), np.arange(np.prod(box)))


RULES = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Concat", "Gather", "LogSoftmax", "Softmax"), _axis),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
