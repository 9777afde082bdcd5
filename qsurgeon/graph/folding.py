"""Static shapes, float32 and folded constants, in one walk over the graph."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np
import onnx
from onnx import TensorProto

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, Node, Shape, TensorType, ints
from qsurgeon.graph.proto import from_proto
from qsurgeon.graph.reading import check_size
from qsurgeon.graph.runtime import RUNTIME_ERRORS, Session, Tensors
from qsurgeon.graph.sequences import SEQUENCE_MAKERS, Sequences, unrolled

OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
RANDOM = (
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)
INVALID = (
    onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, KeyError,
    TypeError, ValueError, *RUNTIME_ERRORS,
)  # fmt: skip


def fold(source: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph for inputs of these shapes. What the file declares about inner shapes is ignored."""
    graph = Graph(source.opset)
    # Every name is taken from the start, so that none that is made up here meets a later one.
    graph.types = dict.fromkeys(source.activations(), TensorType(None, np.dtype(np.float32))) | source.types
    for name in source.inputs:
        dtype = source.types[name].dtype
        graph.add_input(name, TensorType(shapes[name], np.dtype(np.float32) if dtype.kind == "f" else dtype))
        _check_tensor(graph, name)
    _copy(source, graph, {})
    graph.outputs = source.outputs
    graph.prune()
    check_size("The model in float32", sum(value.nbytes for value in graph.constants.values()))
    return graph


def _copy(source: Graph, graph: Graph, sequences: Sequences) -> None:
    for name, value in source.constants.items():
        graph.set_constant(name, value)
    for node in source.nodes():
        if node.op == "Cast" and node.attrs.get("to") in OTHER_FLOATS:
            node = replace(node, attrs={"to": TensorProto.FLOAT})
        if node.op == "If" and (condition := graph.value(node, 0)) is not None:
            _inline(node, node.attrs["then_branch" if condition.item() else "else_branch"], graph, sequences)
        elif node.op in SEQUENCE_MAKERS or not sequences.keys().isdisjoint(node.reads):
            for part in unrolled(node, graph, sequences):
                _place(part, graph)
        else:
            for part in _exact_pools(node, graph) if node.attrs.get("ceil_mode") else [node]:
                _place(part, graph)
    if lists := sequences.keys() & source.outputs:
        raise Refused(f"Output '{min(lists)}' is a sequence. Export the model with tensors as its outputs.")


def _exact_pools(node: Node, graph: Graph) -> list[Node]:
    """Runtimes drop a last window that starts past the image, but older opsets infer a shape with it.

    Along such an axis rounding down gives the true size. A pool is separable, so axes may differ in that.
    """
    kernel, kind = node.attrs["kernel_shape"], graph.types[node.inputs[0]]
    if not kind.static or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return [node]
    count, sizes = len(kernel), np.array(graph.shape(node.inputs[0])[2:])
    strides, dilations = (np.array(node.attrs.get(key, [1] * count)) for key in ("strides", "dilations"))
    before, after = np.reshape(node.attrs.get("pads", [0, 0] * count), (2, count))
    travel = sizes + before + after - (np.array(kernel) - 1) * dilations - 1
    outside = -(-travel // strides) * strides >= sizes + before
    if not outside.any():
        return [node]
    if (outside | (travel % strides == 0)).all():
        return [replace(node, attrs={**node.attrs, "ceil_mode": 0})]

    def along(axes: Array, source: str, outputs: tuple[str, ...], ceil_mode: int) -> Node:
        window = {
            "kernel_shape": np.where(axes, kernel, 1).tolist(),
            "strides": np.where(axes, strides, 1).tolist(),
            "pads": [*(before * axes).tolist(), *(after * axes).tolist()],
        }
        return replace(
            node, inputs=(source,), outputs=outputs, attrs={**node.attrs, **window, "ceil_mode": ceil_mode}
        )

    partial = graph.fresh(f"{node.output}/partial")
    return [along(outside, node.inputs[0], (partial,), 0), along(~outside, partial, node.outputs, 1)]


def _inline(node: Node, branch: onnx.GraphProto, graph: Graph, sequences: Sequences) -> None:
    model = onnx.helper.make_model(branch, opset_imports=[onnx.helper.make_opsetid("", graph.opset)])
    # Its names are its own, so another branch may have used them too.
    own = [*(t.name for t in branch.initializer), *(name for n in branch.node for name in n.output if name)]
    names = {name: graph.fresh(f"{node.output}/{name}") for name in own if name in graph.types}
    _rename(model.graph, names)
    inner = from_proto(model)
    _copy(inner, graph, sequences)
    for result, name in zip(inner.outputs, node.outputs, strict=True):
        _place(Node("Identity", (result,), (name,), name=node.name), graph)


def _rename(branch: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*branch.initializer, *branch.input, *branch.output):
        value.name = names.get(value.name, value.name)
    for node in branch.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _place(node: Node, graph: Graph) -> None:
    if node.op in ("Shape", "Size") and graph.types[node.inputs[0]].static:
        sizes = ints(*graph.shape(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")])
        graph.set_constant(node.output, sizes if node.op == "Shape" else np.array(sizes.prod()))
        return
    if node.op == "Identity" and (value := graph.value(node, 0)) is not None:
        graph.set_constant(node.output, value)
        return
    values = {}
    try:
        graph.put(node)
        for name in filter(None, node.outputs):
            _check_tensor(graph, name)
        if node.op not in RANDOM and all(name in graph.constants for name in node.reads):
            values = _evaluate(node, graph)
            graph.remove(node)
    except INVALID as error:
        given = ", ".join(f"'{name}' {list(graph.shape(name))}" for name in graph.inputs)
        raise Refused(
            f"{node} is not valid for the input {given}: {error}. "
            "If the model needs another size, give --input-shape."
        ) from None
    for name, value in values.items():
        graph.set_constant(name, value)


def _check_tensor(graph: Graph, name: str) -> None:
    """Before anything tries to hold it in memory."""
    if (kind := graph.types[name]).static:
        shape = graph.shape(name)
        if min(shape, default=0) < 0:
            raise ValueError(f"it would have the shape {list(shape)}")
        size = prod(shape) * kind.dtype.itemsize
        check_size(f"Tensor '{name}' {list(shape)}", size, "Give a smaller --input-shape.")


def _evaluate(node: Node, graph: Graph) -> Tensors:
    return Session(graph.extract(filter(None, node.outputs), inputs=[]), optimize=False)({})
