"""The model as ONNX with QuantizeLinear and DequantizeLinear pairs, on the grids of the .tflite file."""

from dataclasses import replace

import numpy as np
import onnx

from qsurgeon.graph.grids import Grid, constant_grid, weight_scales
from qsurgeon.graph.ir import Array, Graph, Node, Operand, scalar
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import ARITHMETIC
from qsurgeon.graph.proto import to_proto
from qsurgeon.tflite.convert import lower_body
from qsurgeon.tflite.quantize import loadable_grids, round_weights
from qsurgeon.tflite.targets import find_target


def to_qdq(model: Model, *, per_channel: bool = True) -> onnx.ModelProto:
    """The int8 body and then the float tail, with the original inputs and outputs."""
    program = lower_body(model, find_target("litert"), bits=8)
    grids = loadable_grids(program, model.body, model.ranges, 8)
    graph = model.body.copy()
    for node in graph.nodes():
        if layer := Layer.of(graph, node):
            _quantize_layer(graph, layer, grids[node.inputs[0]].scale, per_channel)
        elif node.op in (*ARITHMETIC, "MatMul", "PRelu"):
            _quantize_operands(graph, node)
    for name, grid in grids.items():
        if graph.types[name].dtype == np.float32:
            _round(graph, name, grid)
    graph.prune()
    return to_proto(replace(model, body=graph).whole(), model.metadata)


def _parameters(graph: Graph, name: str, grid: Grid) -> list[str]:
    scale = graph.add_constant(f"{name}/scale", scalar(grid.scale))
    return [scale, graph.add_constant(f"{name}/zero", np.array(grid.zero, np.int8))]


def _round(graph: Graph, name: str, grid: Grid) -> None:
    """Put a pair after the tensor. The rounded one keeps the name, unless that is an input's."""
    parameters = _parameters(graph, name, grid)
    exact, rounded = name, name
    if maker := graph.producer(name):
        exact = graph.fresh(f"{name}/unrounded")
        graph.types[exact] = graph.types[name]
        graph.put(
            replace(maker, outputs=tuple(exact if n == name else n for n in maker.outputs)), infer=False
        )
    else:
        rounded = graph.fresh(f"{name}/rounded")
        graph.types[rounded] = graph.types[name]
        for user in graph.consumers(name):
            graph.put(
                replace(user, inputs=tuple(rounded if n == name else n for n in user.inputs)), infer=False
            )
    integers = graph.add("QuantizeLinear", [exact, *parameters], f"{name}/int8")
    graph.define(rounded, "DequantizeLinear", [integers, *parameters])


def _quantize_operands(graph: Graph, node: Node) -> None:
    operands = {}
    for index, name in enumerate(node.inputs):
        if (values := graph.constants.get(name)) is not None:
            grid = constant_grid(values)
            inputs: list[Operand] = [
                grid.quantize(np.clip(values, *grid.span)),
                *_parameters(graph, name, grid),
            ]
            operands[index] = graph.add("DequantizeLinear", inputs, f"{name}/rounded")
    graph.update(node, operands)


def _quantize_layer(graph: Graph, layer: Layer, input_scale: float, per_channel: bool) -> None:
    node, scales = layer.node, weight_scales(layer.weight, layer.bias, input_scale, per_channel)
    steps = round_weights(layer.weight, scales.reshape(-1, 1, 1))
    if node.op == "ConvTranspose" and node.attrs["group"] > 1:
        # No axis of its weights counts the output channels, so they stay in float, rounded.
        layer.with_values(steps * scales.reshape(-1, 1, 1), layer.bias).store(graph)
        return
    node = layer.with_values(steps.astype(np.float32), layer.bias).store(graph)
    bias_scales = scales * np.float32(input_scale)
    bias = np.rint(layer.bias / bias_scales.astype(np.float64)).astype(np.int32)

    def dequantized(hint: str, integers: Array, scale: Array, axis: int) -> str:
        scale = scale if per_channel else scalar(scale[0])
        inputs = [integers, scale, np.zeros(scale.shape, integers.dtype)]
        return graph.add("DequantizeLinear", inputs, f"{node.output}/{hint}", axis=axis)

    weight = graph.constants[node.inputs[1]].astype(np.int8)
    axis = int(node.op == "ConvTranspose")
    graph.update(
        node, {1: dequantized("weight", weight, scales, axis), 2: dequantized("bias", bias, bias_scales, 0)}
    )
