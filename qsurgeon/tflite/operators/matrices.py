"""Matrix products."""

import numpy as np

from qsurgeon.graph.ir import Array, Node
from qsurgeon.tflite.builder import Builder, Unsupported, lowers
from qsurgeon.tflite.layout import Frame, Layout
from qsurgeon.tflite.operators.convolutions import convolve
from qsurgeon.tflite.operators.windows import Window
from qsurgeon.tflite.program import FLOAT, Tensor, Value


@lowers("Gemm")
def gemm(builder: Builder, node: Node) -> None:
    """FULLY_CONNECTED, or a 1x1 CONV_2D for older toolchains. After a Flatten the weights are reordered,
    not the image."""
    weight, bias = builder.fixed(node, 1, "weights"), builder.fixed(node, 2, "bias")
    given = [node.attrs.get(key, default) for key, default in (("transA", 0), ("alpha", 1), ("beta", 1))]
    if given != [0, 1, 1] or not node.attrs.get("transB") or bias.shape != weight.shape[:1]:
        raise Unsupported("it is not a plain product with weights plus a bias")
    value = builder.value(node.inputs[0])
    if value.shape[0] == 1 and not value.layout.plain:
        weight = weight[:, np.argsort(value.layout.read(np.arange(value.shape[1]))[0])]
        value = Value(value.tensor, Layout.of(value.shape))
    if builder.likes("FULLY_CONNECTED"):
        inputs: list[Tensor | Array] = [builder.get(value), weight, bias]
        shape = builder.graph.shape(node.output)
        builder.define(builder.emit("FULLY_CONNECTED", inputs, shape, clamp=builder.clamp))
    else:
        rows = builder.get(value.reshaped((1, 1, *value.shape)))
        paths = [Window(size, size, 1, 1, 0) for size in rows.shape[1:3]]
        builder.define(convolve(builder, rows, weight[:, :, None, None], bias, paths))


@lowers("MatMul")
def matmul(builder: Builder, node: Node) -> None:
    """BATCH_MATMUL, with broadcasting. A product with a constant matrix becomes Gemm."""
    if builder.dtype(node.output) != FLOAT:
        raise Unsupported("TFLite multiplies only matrices of real numbers")
    left, right = map(builder.value, node.inputs)
    right = right.reshaped((*right.shape, 1)) if len(right.shape) == 1 else right
    rank = max(len(left.shape), len(right.shape))
    left, right = (value.reshaped((1,) * (rank - len(value.shape)) + value.shape) for value in (left, right))
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    roles = {a: (left.shape[a] > 1, right.shape[a] > 1) for a in range(rank - 2) if shape[a] > 1}
    frame = Frame.of(tuple(range(rank)), {**roles, rank - 2: "rows", rank - 1: "columns"})
    other, flipped = _maybe_flipped(builder, right, frame)
    builder.define(
        builder.emit("BATCH_MATMUL", [builder.get(left, frame), other], frame.shape(shape), adjY=flipped)
    )


def _maybe_flipped(builder: Builder, value: Value, frame: Frame) -> tuple[Tensor, bool]:
    """The matrices, left transposed if that is how they lie, as the keys of attention do."""
    *batch, rows, columns = frame.order
    order = builder.order(value)
    if min(value.shape[-2:]) > 1 and order[-1] == rows:
        return builder.get(builder.transposed(value, (*batch, columns, rows)), frame), True
    return builder.get(value, frame), False
