"""Functions of several tensors that broadcast against each other."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.ops import clamp_bounds, match_gate
from qsurgeon.tflite.builder import Builder, Unsupported, lowers
from qsurgeon.tflite.layout import Frame, Layout
from qsurgeon.tflite.operators.activations import apply, leaky_by_maximum, real
from qsurgeon.tflite.program import FLOAT, Tensor, Value

TESTS = {
    "Equal": "EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}


def aligned(builder: Builder, values: Sequence[Value]) -> tuple[list[Tensor], Layout]:
    """The operands as tensors that broadcast as the values do, and the layout of the result."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    values = [value.reshaped((1,) * (len(shape) - len(value.shape)) + value.shape) for value in values]
    wide = [value for value in values if prod(value.shape) > 1 or value.tensor.data is None]
    if wide and all(v.layout == wide[0].layout and v.tensor.data is None for v in wide):
        stored = wide[0].tensor.shape
        if len(stored) <= 4:
            tensors = [
                builder.reshape(v.tensor, stored) if v in wide else builder.get(v.reshaped(()))
                for v in values
            ]
            return tensors, wide[0].layout
    roles = {a: tuple(value.shape[a] > 1 for value in values) for a, size in enumerate(shape) if size > 1}
    frame = Frame.of(builder.order(*values), roles)
    return [builder.get(value, frame) for value in values], Layout.of(shape, frame.order)


def combine(builder: Builder, code: str, tensors: Sequence[Tensor], **options: Any) -> Tensor:
    return builder.emit(code, tensors, np.broadcast_shapes(*(tensor.shape for tensor in tensors)), **options)


def _operands(builder: Builder, node: Node) -> tuple[list[Tensor], Layout]:
    return aligned(builder, [builder.value(name) for name in node.inputs])


@lowers("Add", "Sub", "Mul")
def arithmetic(builder: Builder, node: Node) -> None:
    """ADD, SUB or MUL, with broadcasting. A whole HardSwish is HARD_SWISH where that is fast."""
    native = builder.likes("HARD_SWISH") and not builder.clamp
    if native and (source := _hard_swish_input(builder.graph, node)):
        apply(builder, "HARD_SWISH", builder.value(source))
        return
    tensors, layout = _operands(builder, node)
    if node.op != "Sub" and tensors[0].data is not None:
        tensors.reverse()
    builder.define(combine(builder, node.op.upper(), tensors, clamp=builder.clamp), layout)


def _hard_swish_input(graph: Graph, product: Node) -> str | None:
    """`z`, if the node is `z * clip(z / 6 + 0.5, 0, 1)`."""
    gate = match_gate(graph, product)
    if not gate or [node.op for node in gate.nodes] != ["Mul", "Add", "Clip"]:
        return None
    pairs = zip(map(graph.with_constant, gate.nodes[:2]), (1 / 6, 0.5), strict=True)
    plain = all(pair and np.allclose(pair[1], value, rtol=1e-6, atol=0) for pair, value in pairs)
    return gate.source if plain and clamp_bounds(graph, gate.nodes[2]) == (0, 1) else None


@lowers("Div")
def div(builder: Builder, node: Node) -> None:
    """DIV, with broadcasting. Division by a constant becomes Mul."""
    tensors, layout = _operands(builder, node)
    dtype = builder.dtype(node.output)
    if dtype != FLOAT:
        tensors = [builder.cast(tensor, np.int32) for tensor in tensors]
    builder.define(builder.cast(combine(builder, "DIV", tensors), dtype), layout)


@lowers("Max", "Min")
def extreme(builder: Builder, node: Node) -> None:
    """MAXIMUM or MINIMUM, with broadcasting."""
    tensors, layout = _operands(builder, node)
    result, *others = sorted(tensors, key=lambda tensor: tensor.data is not None)
    for other in others or [result]:
        result = combine(builder, f"{node.op.upper()}IMUM", [result, other])
    builder.define(result, layout)


@lowers("PRelu")
def prelu(builder: Builder, node: Node) -> None:
    """MUL and MAXIMUM, which XNNPACK runs, if no slope exceeds 1; otherwise PRELU. Constant slopes."""
    real(builder, node.inputs[0])
    slopes = builder.fixed(node, 1, "slopes")
    tensors, layout = _operands(builder, node)
    if slopes.max() <= 1 and not builder.likes("PRELU"):
        builder.define(leaky_by_maximum(builder, *tensors), layout)
    elif len(tensors[0].shape) > 4:
        raise Unsupported("TFLite's PRELU takes 4 axes")
    else:
        builder.define(combine(builder, "PRELU", tensors), layout)


@lowers("Pow", integer=False)
def power(builder: Builder, node: Node) -> None:
    """POW. An exponent of 1 to 4, -1, -2, 0.5 or -0.5 becomes operators that can be int8."""
    tensors, layout = aligned(builder, [real(builder, node.inputs[0]), builder.value(node.inputs[1])])
    builder.define(combine(builder, "POW", [builder.cast(tensor, FLOAT) for tensor in tensors]), layout)


@lowers("Mod", integer=False)
def mod(builder: Builder, node: Node) -> None:
    """FLOOR_MOD; not with `fmod`."""
    if node.attrs.get("fmod"):
        raise Unsupported("TFLite's remainder has the sign of the divisor")
    tensors, layout = _operands(builder, node)
    builder.define(combine(builder, "FLOOR_MOD", tensors), layout)


@lowers(*TESTS, integer=False)
def compare(builder: Builder, node: Node) -> None:
    """The comparison or logical operator of the same meaning."""
    tensors, layout = _operands(builder, node)
    if len(tensors[0].shape) > 4:
        raise Unsupported("TFLite's comparisons take 4 axes")
    builder.define(combine(builder, TESTS[node.op], tensors, dtype=bool), layout)


@lowers("Where", integer=False)
def where(builder: Builder, node: Node) -> None:
    """SELECT_V2."""
    tensors, layout = _operands(builder, node)
    builder.define(combine(builder, "SELECT_V2", tensors, dtype=tensors[1].dtype), layout)
