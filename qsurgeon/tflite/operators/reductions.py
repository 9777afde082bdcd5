"""Operators that combine the elements along some axes."""

from typing import Any

from qsurgeon.graph.ir import Node
from qsurgeon.tflite.builder import Builder, int32, lowers
from qsurgeon.tflite.layout import Frame, Layout
from qsurgeon.tflite.operators.activations import real
from qsurgeon.tflite.program import Value

CODES = {"ReduceMean": "MEAN", "ReduceSum": "SUM", "ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN"}


@lowers(*CODES)
def reduce(builder: Builder, node: Node) -> None:
    """MEAN, SUM, REDUCE_MAX or REDUCE_MIN, over constant axes. Global pools become these."""
    value = real(builder, node.inputs[0])
    axes = builder.fixed(node, 1, "axes").tolist()
    frame = builder.frame(value, axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
    along = int32(sorted(map(frame.axis, axes)))
    result = builder.emit(
        CODES[node.op], [builder.get(value, frame), along], frame.shape(shape), keepDims=True
    )
    builder.define(result, Layout.of(shape, frame.order))


def with_last(builder: Builder, value: Value, axis: int) -> Frame:
    """A frame for a kernel that works only along the last axis."""
    axis %= len(value.shape)
    return builder.frame(value, [axis], (*(a for a in builder.order(value) if a != axis), axis))


def _along_axis(builder: Builder, node: Node, code: str, **options: Any) -> None:
    value = builder.value(node.inputs[0])
    frame = with_last(builder, value, node.attrs.get("axis", -1))
    tensor = builder.get(value, frame)
    builder.define(builder.emit(code, [tensor], tensor.shape, **options), frame)


@lowers("Softmax")
def softmax(builder: Builder, node: Node) -> None:
    """SOFTMAX, on any axis. A constant mask of -10000 or less before it becomes -40."""
    _along_axis(builder, node, "SOFTMAX", beta=1.0)


@lowers("LogSoftmax", integer=False)
def log_softmax(builder: Builder, node: Node) -> None:
    """LOG_SOFTMAX, on any axis."""
    _along_axis(builder, node, "LOG_SOFTMAX")
