"""Where a tensor's elements were computed, and how to fetch some of them from there."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from qsurgeon.graph.elements import REARRANGING, rearrange
from qsurgeon.graph.ir import Array, Graph, Node, Shape, ints

Box = tuple[Array, ...]
"""A part of a tensor: the ascending indices that it takes along each axis."""
MOST_SLICES = 32


def moved(node: Node) -> tuple[str, ...]:
    """The inputs whose elements a rearranging node copies."""
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def mover(graph: Graph, tensor: str) -> Node | None:
    """The tensor's producer, if that only moves elements, in a way that does not depend on the data."""
    node = graph.producer(tensor, *REARRANGING)
    return node if node and set(graph.variables(node)) <= set(moved(node)) else None


def origins(graph: Graph, tensor: str, given: Iterable[str] = ()) -> list[str]:
    """The tensors that `tensor` is put together from by moving elements, going no further than `given`."""
    found, seen, pending, stops = [], set(), [tensor], set(given)
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name not in stops and (node := mover(graph, name)):
                pending += moved(node)[::-1]
            else:
                found.append(name)
    return found


def carry(graph: Graph, tensor: str, arrays: Mapping[str, Array]) -> Array:
    """What `tensor` holds when its origins hold `arrays`."""
    values = dict(arrays)
    for node in graph.ancestors([tensor], arrays):
        values.update(zip(node.outputs, rearrange(graph, node, values) or (), strict=True))
    return np.broadcast_to(values[tensor], graph.shape(tensor))


def origin_map(graph: Graph, tensor: str) -> tuple[list[str], Array]:
    """The tensor's origins, and for each element the index of the one it comes from."""
    names = origins(graph, tensor)
    return names, carry(graph, tensor, {name: np.array(i, np.int16) for i, name in enumerate(names)})


def numbered(shape: Shape) -> Array:
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


def other_axes(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(a for a in range(array.ndim) if a != axis)


def whole(shape: Shape) -> Box:
    return tuple(np.arange(size) for size in shape)


def runs(indices: Array) -> list[Array]:
    """Ascending indices, divided wherever they skip one."""
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)


def join(graph: Graph, parts: Sequence[str], axis: int, hint: str) -> str:
    if all(part in graph.constants for part in parts):
        return graph.add_constant(hint, np.concatenate([graph.constants[part] for part in parts], axis))
    return parts[0] if len(parts) == 1 else graph.add("Concat", parts, hint, axis=axis)


def cut_out(graph: Graph, tensor: str, box: Box) -> str:
    """A part of a tensor, by Slices where a few will do, since accelerators lack Gather."""
    hint = f"{tensor}/part"
    if tensor in graph.constants:
        return graph.add_constant(hint, graph.constants[tensor][np.ix_(*box)])
    for axis, indices in enumerate(box):
        if len(indices) < graph.shape(tensor)[axis]:
            steps = np.unique(np.diff(indices))
            step, pieces = (steps[0], [indices]) if len(steps) == 1 else (1, runs(indices))
            if len(pieces) > MOST_SLICES:
                tensor = graph.add("Gather", [tensor, indices.astype(np.int64)], hint, axis=axis)
            else:
                bounds = [map(ints, (piece[0], piece[-1] + 1, axis, step)) for piece in pieces]
                tensor = join(graph, [graph.add("Slice", [tensor, *b], hint) for b in bounds], axis, hint)
    return tensor


def passengers(graph: Graph, tensor: str) -> list[str]:
    """Origins that share a Concat, and so a scale, with the tensor's elements without supplying any."""
    names, source = origin_map(graph, tensor)
    return [name for index, name in enumerate(names) if not (source == index).any()]


def fetch(graph: Graph, tensor: str, box: Box) -> str:
    """A part of a tensor, taken from before the Concats that join it to the rest, where shapes allow."""
    node, shape = mover(graph, tensor), tuple(map(len, box))
    if node is None or len(origins(graph, tensor)) == 1:
        return cut_out(graph, tensor, box)
    if shape == graph.shape(tensor) and not passengers(graph, tensor):
        return tensor
    hint = f"{tensor}/part"
    if node.op == "Concat":
        axis, start, parts = node.attrs["axis"], 0, []
        for name in node.inputs:
            end = start + graph.shape(name)[axis]
            if len(own := box[axis][(box[axis] >= start) & (box[axis] < end)] - start):
                parts.append(fetch(graph, name, (*box[:axis], own, *box[axis + 1 :])))
            start = end
        return join(graph, parts, axis, hint)
    source = node.inputs[0]
    wanted = carry(graph, tensor, {source: numbered(graph.shape(source))})[np.ix_(*box)].ravel()
    mask = np.zeros(graph.shape(source), bool)
    mask.flat[wanted] = True
    inner = tuple(np.flatnonzero(mask.any(other_axes(mask, axis))) for axis in range(mask.ndim))
    in_order = node.op == "Transpose" or (np.diff(wanted) > 0).all()
    if prod(map(len, inner)) != len(wanted) or not in_order:
        return cut_out(graph, tensor, box)
    part = fetch(graph, source, inner)
    if node.op == "Transpose":
        return graph.add("Transpose", [part], hint, **node.attrs)
    return part if graph.shape(part) == shape else graph.add("Reshape", [part, ints(*shape)], hint)


def free_from_split(graph: Graph, tensor: str) -> None:
    """If a Split computes `tensor`, respell it as Slices, so that one output can be replaced alone."""
    if split := graph.producer(tensor, "Split"):
        axis, start = split.attrs.get("axis", 0), 0
        for name in split.outputs:
            end = start + graph.shape(name)[axis]
            graph.define(name, "Slice", [split.inputs[0], *map(ints, (start, end, axis, 1))])
            start = end
