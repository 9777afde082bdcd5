"""Conv and ConvTranspose."""

from collections.abc import Sequence

import numpy as np

from qsurgeon.graph.ir import Array, Node
from qsurgeon.tflite.builder import Builder, int32, lowers
from qsurgeon.tflite.layout import CHANNELS_LAST, Frame
from qsurgeon.tflite.operators.windows import Window, padded, require_2d, windows
from qsurgeon.tflite.program import SAME, VALID, Tensor

NWHC = (0, 3, 2, 1)
LANES = 8


@lowers("Conv")
def conv(builder: Builder, node: Node) -> None:
    """CONV_2D or DEPTHWISE_CONV_2D: 1-D or 2-D, any groups and dilation, constant weights. A PAD comes
    first only where neither SAME nor VALID agrees."""
    require_2d(builder, node)
    weight, bias = builder.fixed(node, 1, "weights"), builder.fixed(node, 2, "bias")
    value = builder.value(node.inputs[0])
    paths = windows(node, value.shape[2:], builder.graph.shape(node.output)[2:], node.attrs["pads"])
    frame = CHANNELS_LAST
    if all(p.extent == p.stride == 1 and p.pads == (0, 0) for p in paths) and builder.order(value) == NWHC:
        frame, paths = Frame.of(NWHC), paths[::-1]  # a 1x1 kernel cannot tell height from width
    image = builder.get(value, frame)
    dense = node.attrs["group"] == 1 and node.attrs["dilations"][1] == 1
    if dense and builder.bits == 8 and builder.target.xnnpack:
        image, weight, paths[1] = _fill_lanes(builder, image, weight, paths[1])
    builder.define(convolve(builder, image, weight, bias, paths, node.attrs["dilations"]), frame)


def _fill_lanes(builder: Builder, image: Tensor, weight: Array, path: Window) -> tuple[Tensor, Array, Window]:
    """The same products, with the pixels of one stride along a row seen as one pixel with more channels.

    XNNPACK rounds channels up to whole lanes, so a stem on 3 channels spends most of its time on padding.
    """
    (batch, height, width, channels), stride = image.shape, path.stride
    lead = -path.before % stride
    taps = -(-(lead + path.extent) // stride)
    lanes = taps * -(-stride * channels // LANES)
    if channels >= LANES or width % stride or lanes >= path.extent:
        return image, weight, path
    kernel = np.pad(
        weight.transpose(0, 2, 3, 1), [(0, 0), (0, 0), (lead, taps * stride - lead - path.extent), (0, 0)]
    )
    return (
        builder.reshape(image, (batch, height, width // stride, stride * channels)),
        kernel.reshape(*kernel.shape[:2], taps, -1).transpose(0, 3, 1, 2),
        Window(width // stride, path.steps, taps, 1, (path.before + lead) // stride),
    )


def convolve(
    builder: Builder,
    image: Tensor,
    weight: Array,
    bias: Array,
    paths: Sequence[Window],
    dilations: Sequence[int] = (1, 1),
) -> Tensor:
    """A convolution of an NHWC image with weights in ONNX's layout."""
    image, padding = padded(builder, image, paths)
    options = {
        "padding": padding,
        "strideH": paths[0].stride,
        "strideW": paths[1].stride,
        "dilationHFactor": dilations[0],
        "dilationWFactor": dilations[1],
    }
    size, width = (image.shape[0], paths[0].steps, paths[1].steps), weight.shape[1]
    groups = image.shape[3] // width
    if groups > 1 and width == 1:
        options["depthMultiplier"] = len(weight) // groups
        inputs: list[Tensor | Array] = [image, weight.transpose(1, 2, 3, 0), bias]
        return builder.emit("DEPTHWISE_CONV_2D", inputs, (*size, len(bias)), None, builder.clamp, **options)
    count, parts = 1 if builder.target.xnnpack else groups, []
    for index, (kernel, offset) in enumerate(
        zip(np.split(weight, count), np.split(bias, count), strict=True)
    ):
        part = image if count == 1 else builder.crop(image, {3: (index * width, width)})
        inputs = [part, kernel.transpose(0, 2, 3, 1), offset]
        parts.append(builder.emit("CONV_2D", inputs, (*size, len(offset)), None, builder.clamp, **options))
    return builder.concat(parts, 3)


@lowers("ConvTranspose")
def conv_transpose(builder: Builder, node: Node) -> None:
    """TRANSPOSE_CONV, then a SLICE for padding that is not SAME. With groups or dilation, a PAD that
    spreads the pixels out and an ordinary convolution."""
    require_2d(builder, node)
    weight, bias = builder.fixed(node, 1, "weights"), builder.fixed(node, 2, "bias")
    groups = node.attrs["group"]
    weight = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight, groups)])
    image = builder.get(builder.value(node.inputs[0]), CHANNELS_LAST)
    # The paths of the Conv that this node is the transpose of.
    paths = windows(node, builder.graph.shape(node.output)[2:], image.shape[1:3], node.attrs["pads"])
    plain = groups == 1 and tuple(node.attrs["dilations"]) == (1, 1) and all(p.before >= 0 for p in paths)
    result = _transpose_conv(builder, image, weight, bias, paths) if plain else None
    if result is None:
        image = _spread(builder, image, paths[0].stride, paths[1].stride)
        paths = [Window(p.steps * p.stride, p.size, p.extent, 1, p.extent - 1 - p.before) for p in paths]
        result = convolve(builder, image, weight[..., ::-1, ::-1], bias, paths, node.attrs["dilations"])
    builder.define(result, CHANNELS_LAST)


def _transpose_conv(
    builder: Builder, image: Tensor, weight: Array, bias: Array, paths: list[Window]
) -> Tensor | None:
    """None if the target would not run it."""
    same = all(p.same and p.size == p.steps * p.stride and p.extent >= p.stride for p in paths)
    size = [p.size for p in paths]
    if not same:
        # Zeros at the kernel's end reach the cells that only output_padding adds.
        extra = [max(-p.pads[1], p.stride - p.extent, 0) for p in paths]
        weight = np.pad(weight, [(0, 0), (0, 0), (0, extra[0]), (0, extra[1])])
        size = [p.size + sum(p.pads) + more for p, more in zip(paths, extra, strict=True)]
    shape = (image.shape[0], *size, len(bias))
    result = builder.emit(
        "TRANSPOSE_CONV",
        [int32(shape), weight.transpose(0, 2, 3, 1), image, bias],
        shape,
        clamp=builder.clamp,
        padding=SAME if same else VALID,
        strideH=paths[0].stride,
        strideW=paths[1].stride,
    )
    if any(builder.target.limits(builder.program.operators[-1])):
        return None
    return result if same else builder.crop(result, {a: (p.before, p.size) for a, p in enumerate(paths, 1)})


def _spread(builder: Builder, image: Tensor, down: int, across: int) -> Tensor:
    """The image with zeros after each row and column, so that pixels are `down` and `across` apart."""
    if down == across == 1:
        return image
    batch, height, width, channels = image.shape
    rows = builder.reshape(image, (batch * height, 1, width, channels))
    rows = builder.pad(rows, {1: (0, down - 1), 3: (0, (across - 1) * channels)})
    return builder.reshape(rows, (batch, height * down, width * across, channels))
