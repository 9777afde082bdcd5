"""The same graph on inputs of another size."""

from collections.abc import Mapping

import numpy as np

from qsurgeon.graph.ir import Graph, Shape, TensorType


def with_input_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Raises ONNX's `InferenceError` where an operator cannot take the new size."""
    other = graph.copy()
    for name, shape in shapes.items():
        other.types[name] = TensorType(shape, graph.types[name].dtype)
    for node in graph.nodes():
        if node.op == "Resize" and graph.value(node, 3) is not None:
            ratios = np.divide(graph.shape(node.output), graph.shape(node.inputs[0]))
            other.update(node, {3: np.rint(ratios * other.shape(node.inputs[0])).astype(np.int64)})
        else:
            other.put(node)
    return other
