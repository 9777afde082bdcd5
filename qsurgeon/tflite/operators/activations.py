"""Functions of one tensor, element by element. They leave it in whatever layout it has."""

from typing import Any

import numpy as np

from qsurgeon.graph.ir import Array, Node, scalar
from qsurgeon.graph.ops import clamp_bounds
from qsurgeon.tflite.builder import Builder, Unsupported, lowers
from qsurgeon.tflite.program import FLOAT, Tensor, Value

CODES = {"Sigmoid": "LOGISTIC", "Not": "LOGICAL_NOT"}
"""Where TFLite's name is not ONNX's in capitals."""


def apply(builder: Builder, code: str, value: Value, *constants: float, **options: Any) -> None:
    tensor = value.tensor
    operands = [np.array(constant, tensor.dtype) for constant in constants]
    builder.define(builder.emit(code, [tensor, *operands], tensor.shape, **options), value.layout)


def real(builder: Builder, name: str) -> Value:
    if builder.dtype(name) != FLOAT:
        raise Unsupported(f"'{name}' is {builder.dtype(name)}, and TFLite's kernel takes real numbers")
    return builder.value(name)


@lowers("Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Abs")
def function(builder: Builder, node: Node) -> None:
    """The operator of the same meaning."""
    apply(builder, CODES.get(node.op, node.op.upper()), real(builder, node.inputs[0]))


@lowers("Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Not", integer=False)
def float_function(builder: Builder, node: Node) -> None:
    """The operator of the same meaning."""
    value = builder.value(node.inputs[0]) if node.op == "Not" else real(builder, node.inputs[0])
    apply(builder, CODES.get(node.op, node.op.upper()), value)


@lowers("Relu", "Clip")
def clamp(builder: Builder, node: Node) -> None:
    """Nothing after a convolution, Gemm, Add, Sub or Mul: it is their fused activation, or their output
    grid saturates. Elsewhere a requantization, RELU, or MAXIMUM and MINIMUM. Constant bounds."""
    if (bounds := clamp_bounds(builder.graph, node)) is None:
        raise Unsupported("its bounds must be constant")
    apply(builder, "CLAMP", builder.value(node.inputs[0]), clamp=bounds)


@lowers("LeakyRelu")
def leaky_relu(builder: Builder, node: Node) -> None:
    """LEAKY_RELU, or MUL and MAXIMUM for a target without it."""
    value, slope = builder.value(node.inputs[0]), node.attrs.get("alpha", 0.01)
    if builder.likes("LEAKY_RELU") or slope > 1:
        apply(builder, "LEAKY_RELU", value, alpha=slope)
    else:
        builder.define(leaky_by_maximum(builder, value.tensor, scalar(slope)), value.layout)


def leaky_by_maximum(builder: Builder, tensor: Tensor, slopes: Tensor | Array) -> Tensor:
    """For slopes of at most 1. Both candidates are on the result's grid, so it is rounded once."""
    return builder.emit(
        "MAXIMUM", [tensor, builder.emit("MUL", [tensor, slopes], tensor.shape)], tensor.shape
    )


@lowers("Gelu")
def gelu(builder: Builder, node: Node) -> None:
    """GELU, exact or by tanh."""
    apply(builder, "GELU", builder.value(node.inputs[0]), approximate=node.attrs.get("approximate") == "tanh")


@lowers("Elu")
def elu(builder: Builder, node: Node) -> None:
    """ELU. Another `alpha` than 1 adds Relu, Mul and Add."""
    apply(builder, "ELU", builder.value(node.inputs[0]))


@lowers("Neg")
def neg(builder: Builder, node: Node) -> None:
    """MUL by -1."""
    apply(builder, "MUL", builder.value(node.inputs[0]), -1)


@lowers("Reciprocal")
def reciprocal(builder: Builder, node: Node) -> None:
    """RSQRT after a Sqrt; otherwise DIV."""
    if root := builder.graph.producer(node.inputs[0], "Sqrt"):
        apply(builder, "RSQRT", builder.value(root.inputs[0]))
    else:
        tensor, layout = builder.value(node.inputs[0])
        builder.define(builder.emit("DIV", [scalar(1), tensor], tensor.shape), layout)


@lowers("Cast")
def cast(builder: Builder, node: Node) -> None:
    """Nothing from uint8 to float: the pixels' grid says it. Other casts are CAST, in float only."""
    source = node.inputs[0]
    if builder.graph.types[node.output].dtype == np.uint8 != builder.graph.types[source].dtype:
        raise Unsupported("it rounds to uint8")
    tensor, layout = builder.value(source)
    builder.alias(Value(builder.cast(tensor, builder.dtype(node.output)), layout))
