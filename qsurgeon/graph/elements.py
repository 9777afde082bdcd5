"""Following single elements through the operators that only move them."""

from collections.abc import Mapping

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.ops import MOVES

REARRANGING = (*MOVES, "Concat")


def rearrange(graph: Graph, node: Node, arrays: Mapping[str, Array]) -> list[Array] | None:
    """What a `REARRANGING` node outputs when its data inputs hold `arrays`, which may be of any type.

    Each array needs only to broadcast to its tensor's shape. None if the node is of another kind, or
    if the way it moves elements depends on the data.
    """
    if node.op not in REARRANGING:
        return None
    data = node.inputs if node.op == "Concat" else node.inputs[:1]
    if any(name and name not in graph.constants for name in node.inputs[len(data) :]):
        return None
    x, *others = (np.broadcast_to(arrays[name], graph.shape(name)) for name in data)
    shape, axis = graph.shape(node.output), node.attrs.get("axis", 0)
    match node.op:
        case "Concat":
            return [np.concatenate([x, *others], axis)]
        case "Transpose":
            return [x.transpose(node.attrs.get("perm"))]
        case "Slice":
            return [x[slices(graph, node)]]
        case "Split":
            return np.split(
                x, np.cumsum([graph.shape(name)[axis] for name in node.outputs[:-1]], dtype=int), axis
            )
        case "Gather":
            return [np.take(x, graph.constants[node.inputs[1]], axis)]
        case "Expand":
            return [np.broadcast_to(x, shape)]
        case "Tile":
            return [np.tile(x, graph.constants[node.inputs[1]])]
        case "SpaceToDepth":
            (n, c, h, w), k = x.shape, node.attrs["blocksize"]
            return [x.reshape(n, c, h // k, k, w // k, k).transpose(0, 3, 5, 1, 2, 4).reshape(shape)]
        case "DepthToSpace":
            (n, _, h, w), k = x.shape, node.attrs["blocksize"]
            if node.attrs.get("mode") == "CRD":
                return [x.reshape(n, -1, k, k, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(shape)]
            return [x.reshape(n, k, k, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(shape)]
    return [x.reshape(shape)]


def slices(graph: Graph, node: Node) -> tuple[slice, ...]:
    """A Slice with constant bounds as a NumPy index."""
    shape = graph.shape(node.inputs[0])
    starts, ends = (graph.constants[name] for name in node.inputs[1:3])
    axes, steps = graph.value(node, 3), graph.value(node, 4)
    index = [slice(None)] * len(shape)
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Going backwards from before the first element, ONNX takes that element and NumPy takes none.
        start = max(int(starts[i]), -shape[axis])
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return tuple(index)


def pad_widths(graph: Graph, node: Node) -> dict[int, tuple[int, int]]:
    """What a Pad with constant inputs adds before and after each axis that it changes."""
    rank, axes = len(graph.shape(node.inputs[0])), graph.value(node, 3)
    widths = graph.constants[node.inputs[1]].reshape(2, -1).T.tolist()
    pairs = zip(range(rank) if axes is None else (axes % rank).tolist(), widths, strict=True)
    return {axis: (before, after) for axis, (before, after) in pairs if before or after}


def pad_fill(graph: Graph, node: Node) -> float:
    """The constant that a Pad adds; 0 if it adds none."""
    fill = graph.value(node, 2) if node.attrs.get("mode", "constant") == "constant" else None
    return 0.0 if fill is None else float(fill.item())


def compress(array: Array) -> Array:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return np.array(array)
