"""Static shapes, float32 and folded constants, in one walk over the graph."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, Node, Shape, TensorType
from qsurgeon.graph.proto import from_proto
from qsurgeon.graph.runtime import Session, Tensors

OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
RANDOM = (
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)


def fold(source: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph for inputs of these shapes. What the file declares about inner shapes is ignored."""
    graph = Graph(source.opset)
    graph.types = dict(source.types)
    for name in source.inputs:
        dtype = source.types[name].dtype
        graph.add_input(name, TensorType(shapes[name], np.dtype(np.float32) if dtype.kind == "f" else dtype))
    _copy(source, graph)
    graph.outputs = source.outputs
    graph.prune()
    return graph


def _copy(source: Graph, graph: Graph) -> None:
    for name, value in source.constants.items():
        graph.set_constant(name, value)
    for node in source.nodes():
        if node.op == "Cast" and node.attrs["to"] in OTHER_FLOATS:
            node = replace(node, attrs={"to": TensorProto.FLOAT})
        if node.op == "If" and (condition := graph.value(node, 0)) is not None:
            _inline(node, node.attrs["then_branch" if condition.item() else "else_branch"], graph)
        else:
            for part in _exact_pools(node, graph) if node.attrs.get("ceil_mode") else [node]:
                _place(part, graph)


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


def _inline(node: Node, branch: onnx.GraphProto, graph: Graph) -> None:
    inner = from_proto(
        onnx.helper.make_model(branch, opset_imports=[onnx.helper.make_opsetid("", graph.opset)])
    )
    _copy(inner, graph)
    for result, name in zip(inner.outputs, node.outputs, strict=True):
        _place(Node("Identity", (result,), (name,), name=node.name), graph)


def _place(node: Node, graph: Graph) -> None:
    if node.op == "Shape" and (sizes := _known_sizes(node, graph)) is not None:
        graph.set_constant(node.output, sizes)
        return
    if node.op == "Identity" and (value := graph.value(node, 0)) is not None:
        graph.set_constant(node.output, value)
        return
    try:
        graph.put(node)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError) as error:
        given = ", ".join(f"'{name}' {list(graph.shape(name))}" for name in graph.inputs)
        raise Refused(
            f"{node} is not valid for the input {given}: {error}. "
            "If the model needs another size, give --input-shape."
        ) from None
    if node.op not in RANDOM and all(name in graph.constants for name in node.reads):
        values = _evaluate(node, graph)
        graph.remove(node)
        for name, value in values.items():
            graph.set_constant(name, value)


def _known_sizes(node: Node, graph: Graph) -> Array | None:
    kind = graph.types[node.inputs[0]]
    if not kind.static:
        return None
    return np.array(graph.shape(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")], np.int64)


def _evaluate(node: Node, graph: Graph) -> Tensors:
    return Session(graph.extract(filter(None, node.outputs), inputs=[]), optimize=False)({})
