"""MaxPool and AveragePool."""

from collections.abc import Sequence

import numpy as np

from qsurgeon.graph.ir import Array, Node
from qsurgeon.tflite.builder import Builder, Unsupported, lowers
from qsurgeon.tflite.layout import CHANNELS_LAST
from qsurgeon.tflite.operators.convolutions import convolve
from qsurgeon.tflite.operators.windows import (
    Window,
    builtin_padding,
    pad_image,
    padded,
    require_2d,
    windows,
)
from qsurgeon.tflite.program import VALID, Tensor

LOWEST = float(np.finfo(np.float32).min)
FAST_TAPS = 25
"""The largest depthwise kernel that XNNPACK has a dedicated routine for."""


def _operands(builder: Builder, node: Node) -> tuple[Tensor, list[Window]]:
    require_2d(builder, node)
    if any(node.outputs[1:]):
        raise Unsupported("TFLite's pools give no indices")
    if tuple(node.attrs["dilations"]) != (1, 1):
        raise Unsupported("TFLite's pools have no dilation")
    image = builder.get(builder.value(node.inputs[0]), CHANNELS_LAST)
    return image, windows(node, image.shape[1:3], builder.graph.shape(node.output)[2:], node.attrs["pads"])


def pool(builder: Builder, code: str, image: Tensor, padding: int, paths: Sequence[Window]) -> Tensor:
    down, across = paths
    return builder.emit(
        code,
        [image],
        (image.shape[0], down.steps, across.steps, image.shape[3]),
        padding=padding,
        strideH=down.stride,
        strideW=across.stride,
        filterHeight=down.extent,
        filterWidth=across.extent,
    )


@lowers("MaxPool")
def max_pool(builder: Builder, node: Node) -> None:
    """MAX_POOL_2D: any padding and `ceil_mode`, no dilation or indices. Padding that is not SAME holds the
    lowest value of the input's grid."""
    image, paths = _operands(builder, node)
    builder.define(pool(builder, "MAX_POOL_2D", *padded(builder, image, paths, LOWEST), paths), CHANNELS_LAST)


@lowers("AveragePool")
def average_pool(builder: Builder, node: Node) -> None:
    """AVERAGE_POOL_2D, or the equal depthwise convolution for XNNPACK: any padding,
    `ceil_mode` and `count_include_pad`, no dilation. One over the whole image becomes ReduceMean."""
    image, paths = _operands(builder, node)
    pads = node.attrs["pads"] if node.attrs["count_include_pad"] else (0, 0, 0, 0)
    cells = np.outer(*(_counts(path, pads[a], pads[a + 2]) for a, path in enumerate(paths)))
    inside = np.outer(*(_counts(path, 0, 0) for path in paths))
    kernel, padding = (paths[0].extent, paths[1].extent), builtin_padding(paths)
    area, channels = kernel[0] * kernel[1], image.shape[3]
    fast = not builder.likes("AVERAGE_POOL_2D")
    if fast and area <= FAST_TAPS and (cells == area).all():
        weight = np.full((channels, 1, *kernel), 1 / area, np.float32)
        result = convolve(builder, image, weight, np.zeros(channels, np.float32), paths)
    elif padding is not None and (cells == inside).all():
        result = pool(builder, "AVERAGE_POOL_2D", image, padding, paths)
    else:
        result = pool(builder, "AVERAGE_POOL_2D", pad_image(builder, image, paths), VALID, paths)
        if (cells != area).any():
            correction = (area / cells).astype(np.float32)[None, :, :, None]
            result = builder.emit("MUL", [result, correction], result.shape)
    builder.define(result, CHANNELS_LAST)


def _counts(path: Window, before: int, after: int) -> Array:
    """How many cells each step of the window averages, if so much padding counts."""
    starts = np.arange(path.steps) * path.stride - path.before
    return np.maximum(np.minimum(starts + path.extent, path.size + after) - np.maximum(starts, -before), 1)
