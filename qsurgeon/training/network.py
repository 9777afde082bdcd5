"""Running a graph in TensorFlow, in float or with its int8 rounding simulated."""

from collections.abc import Mapping

import numpy as np

from qsurgeon.graph.grids import Grid
from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import LEARNED
from qsurgeon.graph.runtime import Tensors
from qsurgeon.training.backend import Tensor, tf
from qsurgeon.training.lesson import Untrainable
from qsurgeon.training.operators import OPERATORS, Operator, channels_last

Values = dict[str, Tensor]
"""Tensors by name; 4-D ones are channels-last."""
Parameters = Mapping[str, tuple[Tensor, Tensor]]
"""The weight and bias of each layer that is being trained, by the name of its output."""


def as_values(tensors: Tensors) -> Values:
    return {name: channels_last(tf.cast(value, tf.float32)) for name, value in tensors.items()}


def forward(
    graph: Graph, feed: Values, parameters: Parameters | None = None, grids: Mapping[str, Grid] | None = None
) -> Values:
    """Every computed tensor. Those in `grids` are rounded to them, with the gradient passed straight on."""
    values: Values = {}

    def keep(name: str, value: Tensor) -> None:
        values[name] = _rounded(value, grids[name]) if grids and name in grids else value

    for name in graph.inputs:
        keep(name, feed[name])
    for node in graph.nodes():
        operands = [values.get(name, graph.constants.get(name)) for name in node.inputs]
        if layer := Layer.of(graph, node):
            operands[1:] = (parameters or {}).get(node.output, (layer.weight, layer.bias))
        try:
            result = _operator(graph, node)(graph, node, *operands)
        except NotImplementedError as reason:
            raise Untrainable(f"{node} cannot be trained through: {reason}") from None
        for name, value in zip(node.outputs, result if node.op == "Split" else [result], strict=True):
            keep(name, value)
    return values


def _operator(graph: Graph, node: Node) -> Operator:
    if node.op not in OPERATORS or any(graph.types[name].dtype != np.float32 for name in node.outputs):
        raise NotImplementedError("it has no gradient here")
    if node.op in LEARNED and not Layer.of(graph, node):
        raise NotImplementedError("it is not a 1-D or 2-D layer with constant weights")
    return OPERATORS[node.op]


def _rounded(x: Tensor, grid: Grid) -> Tensor:
    return tf.quantization.fake_quant_with_min_max_args(x, *grid.span)
