"""Operators that take or give indices. Only constant indices can be in a full-integer body."""

from math import prod

import numpy as np

from qsurgeon.graph.ir import Node
from qsurgeon.tflite.builder import Builder, Unsupported, int32, lowers
from qsurgeon.tflite.layout import Frame, Layout
from qsurgeon.tflite.operators.activations import real
from qsurgeon.tflite.operators.reductions import with_last
from qsurgeon.tflite.program import Tensor


def _from_start(builder: Builder, indices: Tensor, sizes: object) -> Tensor:
    """ONNX counts a negative index from the end, and TFLite fails on it."""
    return builder.emit("FLOOR_MOD", [builder.cast(indices, np.int32), int32(sizes)], indices.shape)


@lowers("Gather")
def gather(builder: Builder, node: Node) -> None:
    """GATHER, or SLICE for a run of indices. Computed indices in float only."""
    value, indices = map(builder.value, node.inputs)
    axis = node.attrs.get("axis", 0) % len(value.shape)
    frame, count = builder.frame(value, [axis]), prod(indices.shape)
    tensor, flat = builder.get(value, frame), builder.get(indices.reshaped((count,)))
    shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])
    if flat.data is not None:
        result = builder.take(tensor, frame.axis(axis), flat.data % value.shape[axis])
    else:
        flat = _from_start(builder, flat, value.shape[axis])
        result = builder.emit("GATHER", [tensor, flat], frame.shape(shape), axis=frame.axis(axis))
    builder.define(result, Layout.of(shape, frame.order))


@lowers("GatherElements", integer=False)
def gather_elements(builder: Builder, node: Node) -> None:
    """GATHER with batch axes."""
    value, indices = map(builder.value, node.inputs)
    rank = len(value.shape)
    axis = node.attrs.get("axis", 0) % rank
    frame = Frame.of((*(a for a in range(rank) if a != axis), axis))
    picks = _from_start(builder, builder.get(indices, frame), value.shape[axis])
    tensor = builder.crop(builder.get(value, frame), {a: (0, picks.shape[a]) for a in range(rank - 1)})
    builder.define(
        builder.emit("GATHER", [tensor, picks], picks.shape, axis=rank - 1, batchDims=rank - 1), frame
    )


@lowers("GatherND", integer=False)
def gather_nd(builder: Builder, node: Node) -> None:
    """GATHER_ND, without `batch_dims`."""
    if node.attrs.get("batch_dims"):
        raise Unsupported("TFLite's GATHER_ND has no batch axes")
    tensor, indices = (builder.get(builder.value(name)) for name in node.inputs)
    indices = _from_start(builder, indices, tensor.shape[: indices.shape[-1]])
    builder.define(builder.emit("GATHER_ND", [tensor, indices], builder.graph.shape(node.output)))


@lowers("ArgMax", "ArgMin", integer=False)
def arg_extreme(builder: Builder, node: Node) -> None:
    """ARG_MAX or ARG_MIN, without `select_last_index`."""
    if node.attrs.get("select_last_index"):
        raise Unsupported("TFLite picks the first of equal values")
    value = real(builder, node.inputs[0])
    axis = node.attrs.get("axis", 0) % len(value.shape)
    frame = builder.frame(value, [axis])
    tensor, at = builder.get(value, frame), frame.axis(axis)
    shape = (*tensor.shape[:at], *tensor.shape[at + 1 :])
    result = builder.emit(f"ARG_{node.op[3:].upper()}", [tensor, int32([at])], shape, np.int64, outputType=4)
    builder.define(result, Layout.of((*value.shape[:axis], 1, *value.shape[axis + 1 :]), frame.order))


@lowers("TopK", integer=False)
def top_k(builder: Builder, node: Node) -> None:
    """TOPK_V2, for the largest values and a constant k."""
    if not node.attrs.get("largest", 1):
        raise Unsupported("TFLite finds only the largest values")
    value, count = builder.value(node.inputs[0]), builder.fixed(node, 1, "k").item()
    frame = with_last(builder, value, node.attrs.get("axis", -1))
    tensor = builder.get(value, frame)
    best = builder.emit("TOPK_V2", [tensor, int32(count)], (*tensor.shape[:-1], count))
    places = Tensor(f"{node.outputs[1]}/int32", best.shape, np.dtype(np.int32))
    builder.program.operators[-1].outputs.append(places)
    builder.define(best, frame)
    builder.define(builder.cast(places, np.int64), frame, node.outputs[1])
