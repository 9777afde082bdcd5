"""Dividing channels by scales, and shifting them, without changing the model's outputs."""

from collections.abc import Mapping

import numpy as np

from qsurgeon.fitting.channels import Channels
from qsurgeon.graph.elements import compress
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import Gate


def rescale(model: Model, channels: Channels, scales: Array, offsets: Mapping[str, Array]) -> dict[str, str]:
    """Make every tensor hold `(value - offset) / scale`, with the scale of its variable.

    Returns, for each tensor that had to be added or renamed, the old tensor that it stands for.
    """
    body, origins = model.body, {}
    for layer in channels.layers:
        x, y = layer.node.inputs[0], layer.node.output
        inner, outer = scales[channels.of_input(layer)], scales[channels.variables[y].ravel()]
        bias = layer.bias - offsets.get(y, np.zeros(1)).ravel()
        if x in offsets:
            bias = bias + (layer.weight * layer.spread(offsets[x])).sum((1, 2))
        if x in offsets or y in offsets or (inner != 1).any() or (outer != 1).any():
            ratio = (layer.spread(inner) / outer[:, None, None]).astype(np.float32)
            layer.with_values(layer.weight * ratio, bias / outer).store(body)
    for gate in channels.gates:
        if ((scale := scales[channels.variables[gate.source]]) != 1).any():
            origins.update(_unscale_gate(body, gate, scale))
    for clip in channels.ceilings:
        if ((scale := scales[channels.variables[clip.output]]) != 1).any():
            positive = body.add("Relu", clip.inputs[:1], f"{clip.output}/relu")
            body.define(clip.output, "Min", [positive, 6 / scale])
            origins[positive] = clip.output
    body.prune()
    for name in body.outputs:
        if ((scale := scales[channels.variables[name]]) != 1).any() or name in offsets:
            origins[_undo_in_tail(model, name, scale, offsets.get(name))] = name
    return origins


def costs_a_node(graph: Graph, gate: Gate) -> bool:
    return _leading_factor(graph, gate) is None


def _leading_factor(graph: Graph, gate: Gate) -> tuple[Node, Array] | None:
    """The gate's own multiplication by a constant, if that is all it does with its input."""
    readers = [node for node in gate.nodes if gate.source in node.inputs]
    pair = graph.with_constant(readers[0]) if len(readers) == 1 and readers[0].op == "Mul" else None
    return (readers[0], pair[1]) if pair and pair[1].size == 1 else None


def _unscale_gate(body: Graph, gate: Gate, scale: Array) -> dict[str, str]:
    if leading := _leading_factor(body, gate):
        body.define(leading[0].output, "Mul", [gate.source, compress(leading[1] * scale)])
        return {}
    plain = body.add("Mul", [gate.source, compress(scale)], f"{gate.source}/gate")
    for node in gate.nodes:
        if gate.source in node.inputs:
            body.update(node, {i: plain for i, name in enumerate(node.inputs) if name == gate.source})
    return {plain: gate.source}


def _undo_in_tail(model: Model, name: str, scale: Array, offset: Array | None) -> str:
    body = model.body
    scaled = body.rename(name, f"{name}/scaled")
    wide = body.add("Mul", [scaled, scale], f"{name}/wide")
    body.define(name, "Add", [wide, np.zeros(()) if offset is None else offset])
    model.move_to_tail(body.ancestors([name], [scaled]))
    return scaled


def shiftable(graph: Graph) -> set[str]:
    """The tensors from which a per-channel offset could be taken and made good exactly later."""
    found: set[str] = set()
    for node in reversed(graph.nodes()):
        found.update(
            n for n in node.outputs if all(_passes_offset(graph, u, found) for u in graph.consumers(n))
        )
    return found


def _passes_offset(graph: Graph, node: Node, found: set[str]) -> bool:
    if layer := Layer.of(graph, node):
        return not layer.sees_padding
    return node.output in found and _keeps_offset(graph, node)


def _keeps_offset(graph: Graph, node: Node) -> bool:
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    match node.op:
        case "Add":
            return all(graph.shape(name) == after for name in node.inputs) and len(graph.variables(node)) == 2
        case "Transpose":
            return node.output in graph.outputs and not graph.consumers(node.output)
        case "MaxPool":
            return True
        case "ReduceMean":
            return len(before) == len(after) and 1 not in graph.constants[node.inputs[1]]
        case "Resize":
            return before[:2] == after[:2] and graph.value(node, 1) is None
    return False


def carry_offsets(graph: Graph, offsets: Mapping[str, Array]) -> dict[str, Array]:
    """The offset of every tensor, given those of some `shiftable` layer outputs."""
    found = dict(offsets)
    for node in graph.nodes():
        given = [found[name] for name in node.inputs if name in found]
        if given and not Layer.of(graph, node):
            total = np.sum(given, axis=0)
            found[node.output] = total.transpose(node.attrs["perm"]) if node.op == "Transpose" else total
    return found
