"""Resize.

ONNX has many ways to place the samples and TFLite has three. Resizing a ramp shows where this node's
samples lie, rounding and all, so the choice needs no table of which modes happen to agree.
"""

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.runtime import Session
from qsurgeon.tflite.builder import Builder, Unsupported, int32, lowers
from qsurgeon.tflite.layout import Frame
from qsurgeon.tflite.operators.activations import real
from qsurgeon.tflite.operators.pools import pool
from qsurgeon.tflite.operators.windows import Window, pad_image
from qsurgeon.tflite.program import VALID, Tensor

PLACEMENTS = ((False, False), (False, True), (True, False))
"""TFLite's choices of (align_corners, half_pixel_centers)."""


@lowers("Resize")
def resize(builder: Builder, node: Node) -> None:
    """`nearest`: RESIZE_NEAREST_NEIGHBOR where it picks the same pixels, otherwise GATHER. `linear`:
    RESIZE_BILINEAR on up to two axes, where it samples the same places. Not `cubic` or `antialias`."""
    graph, mode = builder.graph, node.attrs.get("mode", "nearest")
    if mode == "cubic" or node.attrs.get("antialias"):
        raise Unsupported("TFLite has no cubic or antialiased resize")
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("TFLite cannot crop while resizing")
    if len(graph.variables(node)) > 1:
        raise Unsupported("its scales or sizes must be constant")
    value, shape = real(builder, node.inputs[0]), graph.shape(node.output)
    places = _places(graph, node)
    if not places:
        builder.alias(value)
        return
    if frame := _image_frame(builder.order(value), list(places)):
        if len(places) == 2 and not builder.target.xnnpack and all(map(_halves, places.values())):
            image = builder.get(value, frame)  # accelerators resize only upward
            paths = [Window(image.shape[a], frame.shape(shape)[a], 2, 2, 0) for a in (1, 2)]
            builder.define(
                pool(builder, "AVERAGE_POOL_2D", pad_image(builder, image, paths), VALID, paths), frame
            )
            return
        nearest = mode == "nearest"
        for corners, centres in PLACEMENTS:
            found = {a: _tflite_places(value.shape[a], shape[a], nearest, corners, centres) for a in places}
            if all(np.allclose(found[a], places[a], rtol=1e-6, atol=1e-4) for a in places):
                code, sizes = "RESIZE_NEAREST_NEIGHBOR" if nearest else "RESIZE_BILINEAR", frame.shape(shape)
                inputs: list[Tensor | Array] = [builder.get(value, frame), int32(sizes[1:3])]
                builder.define(
                    builder.emit(code, inputs, sizes, alignCorners=corners, halfPixelCenters=centres), frame
                )
                return
    if mode != "nearest":
        raise Unsupported("TFLite's bilinear resize cannot sample the same places")
    frame = builder.frame(value, places)
    tensor = builder.get(value, frame)
    for axis, indices in places.items():
        tensor = builder.take(tensor, frame.axis(axis), int32(indices))
    builder.define(tensor, frame)


def _halves(places: Array) -> bool:
    """Whether each sample is the mean of its own pair of cells."""
    return np.array_equal(places, 2 * np.arange(len(places)) + 0.5)


def _places(graph: Graph, node: Node) -> dict[int, Array]:
    """Where in the input each output sample lies, along each axis that the node changes."""
    source, places = node.inputs[0], {}
    session, shape = Session(graph.extract(node.outputs, [source]), optimize=False), graph.shape(source)
    for axis, size in enumerate(shape):
        ramp = np.arange(size, dtype=np.float32)
        image = np.broadcast_to(ramp.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
        resized = session({source: np.ascontiguousarray(image)})[node.output]
        found = resized[tuple(slice(None) if a == axis else 0 for a in range(len(shape)))]
        if found.shape != ramp.shape or not np.allclose(found, ramp, rtol=1e-6, atol=1e-4):
            places[axis] = found.copy()
    return places


def _image_frame(order: tuple[int, ...], axes: list[int]) -> Frame | None:
    """Four axes, with those to resize in the middle."""
    if len(order) == 4 and set(axes) <= set(order[1:3]):
        return Frame.of(order)
    if len(axes) > 2:
        return None
    others = tuple(axis for axis in range(len(order)) if axis not in axes)
    middle = [(), *((axis,) for axis in axes)][-2:]
    return Frame((*others[:1], *axes, *others[1:]), (others[:1], *middle, others[1:]))


def _tflite_places(size: int, count: int, nearest: bool, corners: bool, centres: bool) -> Array:
    step = np.float32((size - 1) / (count - 1) if corners and count > 1 else size / count)
    half = np.float32(0.5 * centres)
    places = (np.arange(count, dtype=np.float32) + half) * step
    return np.clip(np.floor(places + np.float32(0.5 * corners)) if nearest else places - half, 0, size - 1)
