"""Repeating channels: which ones can be, what it costs, and the rewrite.

A copy of a dense layer's output channel runs beside the original through everything that treats channels
apart, depthwise layers included, until dense layers read each copy with a share of the weight.
"""

from collections.abc import Mapping

import numpy as np

from qsurgeon.fitting.sharing import Partition
from qsurgeon.graph.elements import slices
from qsurgeon.graph.ir import Array, Graph, Node, Operand, ints
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import edit_channels, hands_out, is_depthwise, is_learned, keeps_channels

FIXED = 0


def dense(graph: Graph, node: Node) -> Layer | None:
    layer = Layer.of(graph, node) if is_learned(graph, node) else None
    return layer if layer and layer.groups == 1 else None


def strands(graph: Graph) -> dict[str, Array]:
    """For each tensor's channels, a number that those share which must be repeated together, or `FIXED`."""
    sets, count = Partition[int](), 1
    ids = {name: np.zeros(_width(graph, name), int) for name in graph.activations()}

    def tie(first: Array, second: Array) -> None:
        for pair in np.broadcast(first, second):
            sets.join(*map(int, pair))

    for node in graph.nodes():
        given = [ids.get(name, np.zeros(_width(graph, name), int)) for name in node.inputs if name]
        if dense(graph, node):
            ids[node.output] += np.arange(count, count + len(ids[node.output]))
            count += len(ids[node.output])
        elif node.op == "Concat" and node.attrs["axis"] == 1:
            ids[node.output] = np.concatenate(given)
        elif cuts := _channel_cuts(graph, node):
            ids.update((name, given[0][cut]) for name, cut in zip(node.outputs, cuts, strict=True))
        elif hands_out(graph, node):  # the tail can average the copies
            continue
        elif keeps_channels(graph, node) or _filters_each(graph, node):
            ids[node.output] = max((ids[name] for name in graph.variables(node)), key=len)
            for name in graph.variables(node):
                tie(
                    ids[node.output] if len(ids[name]) == len(ids[node.output]) else np.array(FIXED),
                    ids[name],
                )
        else:
            for name in graph.variables(node):
                tie(np.array(FIXED), ids[name])
    for name in graph.outputs:
        tie(np.array(FIXED), ids.get(name, np.array(FIXED)))
    roots = np.array([sets.root(number) for number in range(count)])
    roots[roots == roots[FIXED]] = FIXED
    return {name: roots[numbers] for name, numbers in ids.items()}


def _filters_each(graph: Graph, node: Node) -> bool:
    """Whether the node is a depthwise layer with one filter for each channel."""
    layer = Layer.of(graph, node)
    return layer is not None and is_depthwise(graph, node) and layer.groups == len(layer.bias)


def _average_in_tail(model: Model, node: Node, counts: Array) -> None:
    body, name, slots = model.body, node.output, np.arange(counts.max())
    wide = body.add("Transpose", node.inputs, f"{name}/copies", **node.attrs)
    sources = (counts.cumsum() - counts)[:, None] + slots % counts[:, None]
    shares = (slots < counts[:, None]) / counts[:, None]
    parts = body.add(
        "Mul", [body.add("Gather", [wide, sources], f"{name}/slots", axis=3), shares], f"{name}/shares"
    )
    body.define(name, "ReduceSum", [parts, ints(4)], keepdims=0)
    model.move_to_tail(body.ancestors([name], [wide]))


def _width(graph: Graph, name: str) -> int:
    return (*graph.shape(name), 1, 1)[1]


def _channel_cuts(graph: Graph, node: Node) -> list[slice]:
    """The stretches of its input's channels that a Split or Slice takes, if it does nothing else."""
    if node.op == "Split" and node.attrs["axis"] == 1:
        ends = np.cumsum([0, *(_width(graph, name) for name in node.outputs)]).tolist()
        return list(map(slice, ends, ends[1:]))
    if (
        node.op == "Slice"
        and len(graph.variables(node)) == 1
        and graph.constants[node.inputs[3]].tolist() == [1]
    ):
        cut = slices(graph, node)[1]
        return [cut] if cut.step == 1 else []
    return []


def strand_costs(graph: Graph, ids: Mapping[str, Array], count: int, costs: Mapping[Node, float]) -> Array:
    """What one more copy of each strand adds, given what each node costs in time or in weights."""
    added = np.zeros(count)
    for node, cost in costs.items():
        for name in (node.output, node.inputs[0]) if dense(graph, node) else (node.output,):
            if name in ids:
                np.add.at(added, ids[name], cost / len(ids[name]))
    return added


def repeat(model: Model, ids: Mapping[str, Array], copies: Array, steps: Mapping[str, float]) -> None:
    """Give each strand that many copies. A dense layer spaces its copies evenly within one of its `steps`."""
    counts = {name: copies[numbers] for name, numbers in ids.items()}
    graph, old = model.body, model.body.copy()
    for node in old.nodes():
        inner, outer = counts.get(old.variables(node)[0], np.ones(1, int)), counts[node.output]
        if all(counts[name].max() == 1 for name in (*old.variables(node), *node.outputs)):
            continue
        if layer := Layer.of(old, node):
            weight, bias = layer.weight.repeat(outer, 0), layer.bias.repeat(outer)
            if layer.groups == 1:
                weight = (weight / inner[:, None].astype(np.float32)).repeat(inner, 1)
                phases = np.concatenate([(np.arange(n) + 0.5) / n - 0.5 for n in outer])
                bias = bias + steps[node.output] * phases
            else:
                node = graph.put(
                    Node(node.op, node.inputs, node.outputs, {**node.attrs, "group": len(bias)}, node.name),
                    infer=False,
                )
            Layer(node, weight, bias, node.attrs.get("group", 1)).store(graph)
        elif hands_out(old, node):
            _average_in_tail(model, node, inner)
        else:
            graph.update(node, _resized(old, node, inner, outer))
    graph.prune()


def _resized(old: Graph, node: Node, inner: Array, outer: Array) -> dict[int, Operand]:
    """The constants of a node that depend on its channels."""
    shape = old.shape(node.output)
    if cuts := _channel_cuts(old, node):
        if node.op == "Split":
            return {1: ints(*(inner[cut].sum() for cut in cuts))}
        return {1: ints(inner[: cuts[0].start].sum()), 2: ints(inner[: cuts[0].stop].sum())}
    wider = ints(shape[0], outer.sum(), *shape[2:])
    if node.op == "Reshape":
        return {1: wider}
    if node.op == "Resize":
        sizes = old.value(node, 3)
        return {3: wider} if sizes is not None and sizes.size else {}
    return {**edit_channels(old, node, lambda value, axis: value.repeat(outer, axis))}
