"""Folding constant arithmetic into layers, and dropping nodes that do nothing."""

from dataclasses import replace

import numpy as np

from qsurgeon.graph.elements import pad_fill, pad_widths, slices
from qsurgeon.graph.grids import KEEP_GRID, PIXEL_GRID, Grid, fixed_grid
from qsurgeon.graph.ir import Array, Graph, Node, Operand, ints, scalar
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import LEARNED, clamp_bounds, per_channel
from qsurgeon.graph.spelling.arithmetic import hard_sigmoid

NEVER_WINS = -1e4
"""Exporters write this, -1e9 or the lowest float where they mean minus infinity."""
MASKED = -40.0
"""Enough to take a logit out of a Softmax, and near enough to leave steps for the others."""


def _bypass(graph: Graph, node: Node, source: str | None = None) -> None:
    """Remove a node whose output equals `source`, by default its first input."""
    source = source or node.inputs[0]
    maker = graph.producer(source)
    if node.output in graph.outputs and maker and graph.sole_consumer(source) is node:
        graph.put(replace(maker, outputs=tuple(node.output if n == source else n for n in maker.outputs)))
    else:
        graph.redirect(node.output, source)


def _reshape(graph: Graph, node: Node) -> None:
    if earlier := graph.producer(node.inputs[0], "Reshape"):
        node = graph.update(node, {0: earlier.inputs[0]})
        graph.prune()
    _unchanged(graph, node)


def _unchanged(graph: Graph, node: Node) -> None:
    if graph.types[node.inputs[0]] == graph.types[node.output]:
        _bypass(graph, node)


def _transpose(graph: Graph, node: Node) -> None:
    if earlier := graph.producer(node.inputs[0], "Transpose"):
        perm = [earlier.attrs["perm"][axis] for axis in node.attrs["perm"]]
        node = graph.update(node, {0: earlier.inputs[0]}, perm=perm)
        graph.prune()
    if node.attrs["perm"] == sorted(node.attrs["perm"]):
        _bypass(graph, node)


def _slice(graph: Graph, node: Node) -> None:
    """Look through the Concats that in-place assignments leave, so that no stale value is carried along."""
    if graph.variables(node) != [node.inputs[0]]:
        return
    cuts = [(axis, part) for axis, part in enumerate(slices(graph, node)) if part != slice(None)]
    if len(cuts) != 1 or cuts[0][1].step != 1:
        return
    (axis, part), source = cuts[0], node.inputs[0]
    start, size = part.indices(graph.shape(source)[axis])[0], graph.shape(node.output)[axis]
    while inner := _holder(graph, source, axis, start, size):
        source, start = inner
    if graph.shape(source) == graph.shape(node.output):
        _bypass(graph, node, source)
    elif source != node.inputs[0]:
        graph.define(node.output, "Slice", [source, ints(start), ints(start + size), ints(axis), ints(1)])


def _holder(graph: Graph, tensor: str, axis: int, start: int, size: int) -> tuple[str, int] | None:
    """An earlier tensor that holds this stretch of `tensor`, and where it starts there."""
    maker = graph.producer(tensor, "Concat", "Slice")
    if maker and maker.op == "Concat" and maker.attrs["axis"] == axis:
        for name in maker.inputs:
            if 0 <= start <= graph.shape(name)[axis] - size and name not in graph.constants:
                return name, start
            start -= graph.shape(name)[axis]
    elif maker and maker.op == "Slice" and graph.variables(maker) == [maker.inputs[0]]:
        index = slices(graph, maker)
        if index[axis].step == 1 and index.count(slice(None)) == len(index) - 1:
            return maker.inputs[0], start + index[axis].indices(graph.shape(maker.inputs[0])[axis])[0]
    return None


def _arithmetic(graph: Graph, node: Node) -> None:
    pair = graph.with_constant(node)
    if pair is None or graph.types[pair[0]] != graph.types[node.output] or pair[1].dtype != np.float32:
        return
    x, value = pair
    if (value == (node.op == "Mul")).all():
        _bypass(graph, node, x)
    elif node.op == "Mul" and value.size == 1 and abs(6 * value.item() - 1) < 3e-4 and _sixth(graph, node, x):
        return
    elif (maker := graph.producer(x)) and graph.sole_consumer(x):
        _fold(graph, node, maker, value)


def _fold(graph: Graph, node: Node, maker: Node, value: Array) -> None:
    x = maker.output
    rows = graph.producer(maker.inputs[0], "Gemm") if maker.op == "Reshape" else None
    if maker.op == node.op and (inner := graph.with_constant(maker)):
        merged = inner[1] * value if node.op == "Mul" else inner[1] + value
        graph.define(node.output, node.op, [inner[0], np.asarray(merged)])
        return
    if maker.op in LEARNED:
        target, values = maker, per_channel(value, graph.shape(x))
    elif rows and graph.sole_consumer(rows.output) and graph.shape(x)[-1:] == graph.shape(rows.output)[-1:]:
        flat = value.reshape(-1, value.shape[-1] if value.ndim else 1)
        target, values = rows, per_channel(flat, graph.shape(rows.output))
    else:
        return
    if values is not None and (layer := Layer.of(graph, target)):
        scale, shift = (values, 0) if node.op == "Mul" else (np.ones_like(values), values)
        folded = layer.with_values(layer.weight * scale.reshape(-1, 1, 1), layer.bias * scale + shift)
        if target is maker:
            graph.put(replace(folded.store(graph), outputs=node.outputs))
        else:  # the values change, so the names must
            result = graph.put(replace(folded.store(graph), outputs=(graph.fresh(f"{node.output}/rows"),)))
            graph.define(node.output, "Reshape", [result.output, maker.inputs[1]])


def _sixth(graph: Graph, node: Node, x: str) -> bool:
    """Respell `relu6(z + 3) / 6`, alone or with a factor in between, as HardSigmoid."""
    product = graph.producer(x, "Mul")
    pairs = [product.inputs, product.inputs[::-1]] if product else [(x, "")]
    for gate, factor in pairs:
        clip = graph.producer(gate, "Clip")
        add = graph.producer(clip.inputs[0], "Add") if clip and clamp_bounds(graph, clip) == (0, 6) else None
        pair = graph.with_constant(add) if add else None
        if pair and pair[1].size == 1 and pair[1].item() == 3:
            result = hard_sigmoid(
                graph, pair[0], graph.fresh(f"{node.output}/gate") if factor else node.output
            )
            if factor:
                graph.define(node.output, "Mul", [factor, result])
            return True
    return False


def _padding(graph: Graph, node: Node) -> tuple[Node, Array, float] | None:
    """The Pad that puts a constant round the node's input image, its widths, and that constant."""
    pad = graph.producer(node.inputs[0], "Pad")
    if not pad or graph.variables(pad) != [pad.inputs[0]] or pad.attrs.get("mode", "constant") != "constant":
        return None
    sides = np.array([pad_widths(graph, pad).get(axis, (0, 0)) for axis in range(4)]).T
    if len(graph.shape(pad.output)) != 4 or sides[:, :2].any() or (sides < 0).any():
        return None
    return pad, sides[:, 2:].ravel(), pad_fill(graph, pad)


def _conv(graph: Graph, node: Node) -> None:
    """Zeros put round a Conv's input are its own padding."""
    if Layer.of(graph, node) and (found := _padding(graph, node)) and found[2] == 0:
        graph.update(node, {0: found[0].inputs[0]}, pads=(found[1] + node.attrs["pads"]).tolist())


def _max_pool(graph: Graph, node: Node) -> None:
    """So is minus infinity round a MaxPool's, where it is narrower than the kernel."""
    if len(node.outputs) == 1 and (found := _padding(graph, node)) and found[2] == -np.inf:
        pads = found[1] + node.attrs["pads"]
        if (pads < node.attrs["kernel_shape"] * 2).all() and not node.attrs["ceil_mode"]:
            graph.update(node, {0: found[0].inputs[0]}, pads=pads.tolist())


def _pad(graph: Graph, node: Node) -> None:
    """A Pad shares its input's grid, which its value must neither stretch for nothing nor lie outside."""
    x = node.inputs[0]
    if graph.variables(node) != [x] or not (fill := pad_fill(graph, node)) or not np.isfinite(fill):
        return
    if fill <= NEVER_WINS and _only_read_by(graph, node.output, "MaxPool"):
        graph.update(node, {2: scalar(-np.inf)})
    elif (grid := _fixed_grid_of(graph, x)) and not grid.span.low <= fill <= grid.span.high + grid.scale:
        shifted = graph.add("Add", [x, scalar(-fill)], f"{node.output}/shifted")
        inputs: list[Operand] = [shifted, node.inputs[1], scalar(0), *node.inputs[3:]]
        graph.define(node.output, "Add", [graph.add("Pad", inputs, f"{node.output}/padded"), scalar(fill)])


def _only_read_by(graph: Graph, tensor: str, op: str) -> bool:
    while move := graph.sole_consumer(tensor, "Reshape", "Transpose"):
        tensor = move.output
    alone = all(user.op == op for user in graph.consumers(tensor))
    return alone and tensor not in graph.outputs and graph.types[tensor].dtype == np.float32


def _softmax(graph: Graph, node: Node) -> None:
    """A constant mask must not stretch the grid of the logits that it is added to."""
    move = graph.producer(node.inputs[0], "Reshape")
    add = graph.producer((move or node).inputs[0], "Add")
    if add and (pair := graph.with_constant(add)) and _only_read_by(graph, add.output, "Softmax"):
        masked = pair[1] <= NEVER_WINS
        rows = np.broadcast_to(masked, graph.shape(add.output)).reshape(graph.shape(node.output))
        if masked.any() and not rows.all(node.attrs["axis"]).any():
            graph.define(add.output, "Add", [pair[0], np.where(masked, MASKED, pair[1])])


def _fixed_grid_of(graph: Graph, tensor: str) -> Grid | None:
    source = tensor
    while maker := graph.producer(source, *KEEP_GRID):
        source = maker.inputs[0]
    if graph.types[source].dtype == np.uint8 != graph.types[tensor].dtype:
        return PIXEL_GRID
    return fixed_grid(maker.op) if (maker := graph.producer(source)) else None


RULES = {
    "Add": _arithmetic,
    "Concat": _unchanged,
    "Conv": _conv,
    "Expand": _unchanged,
    "Identity": _bypass,
    "MaxPool": _max_pool,
    "Mul": _arithmetic,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": _softmax,
    "Transpose": _transpose,
}
