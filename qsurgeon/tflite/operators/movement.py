"""Operators that only copy elements."""

from math import prod

import numpy as np

from qsurgeon.graph.elements import pad_fill, pad_widths
from qsurgeon.graph.ir import Node
from qsurgeon.tflite.builder import Builder, Unsupported, int32, lowers
from qsurgeon.tflite.layout import CHANNELS_LAST, Layout
from qsurgeon.tflite.program import Value

REFLECT = 0


@lowers("Reshape", "Identity")
def reshape(builder: Builder, node: Node) -> None:
    """Nothing, until another operator needs the new shape. Flatten, Squeeze and Unsqueeze become Reshape."""
    builder.alias(builder.value(node.inputs[0]))


@lowers("Transpose")
def transpose(builder: Builder, node: Node) -> None:
    """Nothing, until another operator needs the new order. A chain with Reshapes is at most one TRANSPOSE."""
    value = builder.value(node.inputs[0])
    builder.alias(builder.transposed(value, tuple(node.attrs.get("perm", range(len(value.shape))[::-1]))))


@lowers("Concat")
def concat(builder: Builder, node: Node) -> None:
    """CONCATENATION. An input on another grid is requantized first."""
    values = [value for name in node.inputs if prod((value := builder.value(name)).shape)]
    axis = node.attrs["axis"] % len(values[0].shape)
    frame = builder.frame(values[0], [axis], builder.order(*values))
    builder.define(builder.concat([builder.get(value, frame) for value in values], frame.axis(axis)), frame)


@lowers("Split")
def split(builder: Builder, node: Node) -> None:
    """One SLICE for each part that is used."""
    value, start = builder.value(node.inputs[0]), 0
    axis = node.attrs.get("axis", 0) % len(value.shape)
    frame = builder.frame(value, [axis])
    for name in node.outputs:
        size = builder.graph.shape(name)[axis]
        builder.define(
            builder.crop(builder.get(value, frame), {frame.axis(axis): (start, size)}), frame, name
        )
        start += size


@lowers("Slice")
def slice_(builder: Builder, node: Node) -> None:
    """SLICE, or STRIDED_SLICE for other steps than 1. Constant bounds."""
    value, shape = builder.value(node.inputs[0]), builder.graph.shape(node.output)
    starts, axes, steps = (builder.fixed(node, index, "bounds").tolist() for index in (1, 3, 4))
    first = {
        axis: min(max(start + value.shape[axis] * (start < 0), 0), value.shape[axis] - 1)
        for axis, start in zip(axes, starts, strict=True)
    }
    strides = {axis: step if shape[axis] > 1 else 1 for axis, step in zip(axes, steps, strict=True)}
    frame = builder.frame(value, axes)
    tensor = builder.get(value, frame)
    if set(strides.values()) <= {1}:
        builder.define(builder.crop(tensor, {frame.axis(a): (first[a], shape[a]) for a in axes}), frame)
        return
    begin, stride, sizes = int32(frame.spread(first, 0)), int32(frame.spread(strides, 1)), frame.shape(shape)
    end = begin + (int32(sizes) - 1) * stride + np.sign(stride)
    to_the_start = sum(1 << axis for axis in np.flatnonzero(end < 0).tolist())  # -1 would mean the last
    builder.define(
        builder.emit("STRIDED_SLICE", [tensor, begin, end, stride], sizes, endMask=to_the_start), frame
    )


@lowers("Pad")
def pad(builder: Builder, node: Node) -> None:
    """PAD or PADV2 for a constant, MIRROR_PAD for `reflect`, GATHER for `edge` and `wrap`. Zeros before a
    Conv, and -10000 or less before a MaxPool, join its own padding."""
    if len(builder.graph.variables(node)) > 1:
        raise Unsupported("its widths and value must be constant")
    value, mode = builder.value(node.inputs[0]), node.attrs.get("mode", "constant")
    by_axis = pad_widths(builder.graph, node)
    frame = builder.frame(value, by_axis)
    tensor, widths = builder.get(value, frame), {frame.axis(axis): pair for axis, pair in by_axis.items()}
    if mode == "constant":
        tensor = builder.pad(tensor, widths, pad_fill(builder.graph, node))
    elif any(min(pair) < 0 for pair in widths.values()):
        raise Unsupported(f"it both crops and pads in mode '{mode}'")
    elif mode == "reflect" and widths and all(max(pair) < tensor.shape[a] for a, pair in widths.items()):
        table = int32([widths.get(axis, (0, 0)) for axis in range(len(tensor.shape))])
        shape = frame.shape(builder.graph.shape(node.output))
        tensor = builder.emit("MIRROR_PAD", [tensor, table], shape, mode=REFLECT)
    else:
        for axis, pair in widths.items():
            tensor = builder.take(tensor, axis, np.pad(np.arange(tensor.shape[axis]), pair, mode))
    builder.define(tensor, frame)


@lowers("Expand", "Tile")
def tile(builder: Builder, node: Node) -> None:
    """TILE, or CONCATENATION for a target without it."""
    value, shape = builder.value(node.inputs[0]), builder.graph.shape(node.output)
    value = value.reshaped((1,) * (len(shape) - len(value.shape)) + value.shape)
    repeats = {axis: size // value.shape[axis] for axis, size in enumerate(shape) if size > value.shape[axis]}
    if not repeats:
        builder.alias(value)
        return
    frame = builder.frame(value, repeats)
    tensor = builder.get(value, frame)
    if builder.likes("TILE"):
        tensor = builder.emit("TILE", [tensor, int32(frame.spread(repeats, 1))], frame.shape(shape))
    else:
        for axis, count in repeats.items():
            tensor = builder.concat([tensor] * count, frame.axis(axis))
    builder.define(tensor, frame)


@lowers("DepthToSpace")
def depth_to_space(builder: Builder, node: Node) -> None:
    """DEPTH_TO_SPACE, after reordering the channels for mode CRD. TRANSPOSE for a target without it."""
    value, shape = builder.value(node.inputs[0]), builder.graph.shape(node.output)
    block, (batch, _, height, width) = node.attrs["blocksize"], value.shape
    if node.attrs.get("mode") == "CRD":
        value = _shuffled(builder, value, shape[1])
    if builder.likes("DEPTH_TO_SPACE"):
        image = builder.get(value, CHANNELS_LAST)
        builder.define(
            builder.emit("DEPTH_TO_SPACE", [image], CHANNELS_LAST.shape(shape), blockSize=block),
            CHANNELS_LAST,
        )
    else:
        blocks = value.reshaped((batch, block, block, shape[1], height, width))
        builder.alias(builder.transposed(blocks, (0, 3, 4, 1, 5, 2)))


@lowers("SpaceToDepth")
def space_to_depth(builder: Builder, node: Node) -> None:
    """SPACE_TO_DEPTH, then reordering the channels for mode CRD. TRANSPOSE for a target without it."""
    value, shape = builder.value(node.inputs[0]), builder.graph.shape(node.output)
    block, (batch, _, height, width) = node.attrs["blocksize"], shape
    if builder.likes("SPACE_TO_DEPTH"):
        image = builder.get(value, CHANNELS_LAST)
        moved = builder.emit("SPACE_TO_DEPTH", [image], CHANNELS_LAST.shape(shape), blockSize=block)
        value = Value(moved, Layout.of(shape, CHANNELS_LAST.order))
    else:
        blocks = value.reshaped((batch, value.shape[1], height, block, width, block))
        value = builder.transposed(blocks, (0, 3, 5, 1, 2, 4)).reshaped(shape)
    builder.alias(_shuffled(builder, value, block * block) if node.attrs.get("mode") == "CRD" else value)


def _shuffled(builder: Builder, image: Value, groups: int) -> Value:
    """The image with its channels taken from each of the groups in turn."""
    batch, channels, height, width = image.shape
    grouped = image.reshaped((batch, groups, channels // groups, height, width))
    return builder.transposed(grouped, (0, 2, 1, 3, 4)).reshaped(image.shape)
