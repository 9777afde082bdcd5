"""The body's operators in TensorFlow, so that gradients can flow through a graph.

Every computed 4-D tensor is held channels-last, as TensorFlow's CPU kernels require. Others, and
constants, keep ONNX's layout.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node, TensorType, ints
from qsurgeon.graph.ops import is_depthwise
from qsurgeon.graph.runtime import Session
from qsurgeon.training.backend import Tensor, tf

Operator = Callable[..., Tensor]
"""Called with the graph, the node and its inputs. A constant is an array, an omitted input is None, and a
layer's weight is shaped as in `Layer`."""


def channels_last(x: Tensor) -> Tensor:
    return tf.transpose(x, (0, 2, 3, 1)) if len(x.shape) == 4 else x


def channels_first(x: Tensor) -> Tensor:
    return tf.transpose(x, (0, 3, 1, 2)) if len(x.shape) == 4 else x


def _held_axis(axis: int, x: Tensor) -> int:
    return (0, 3, 1, 2)[axis] if len(x.shape) == 4 else axis


def _as_onnx(operands: Sequence[Tensor]) -> list[Tensor]:
    return [channels_first(x) if tf.is_tensor(x) else x for x in operands]


def _aligned(graph: Graph, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands in the layout of the node's output, ready to broadcast."""
    if len(graph.shape(node.output)) != 4:
        return _as_onnx(operands)
    return [
        x
        if x.ndim == 0 or (x.ndim == 4 and tf.is_tensor(x))
        else channels_last(tf.reshape(x, (1,) * (4 - x.ndim) + tuple(x.shape)))
        for x in operands
    ]


def _elementwise(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda graph, node, *operands: reduce(function, _aligned(graph, node, operands))


def _unary(function: Callable[[Tensor], Tensor]) -> Operator:
    return lambda graph, node, x: function(x)


def _in_onnx_layout(operator: Operator) -> Operator:
    return lambda graph, node, *operands: channels_last(operator(graph, node, *_as_onnx(operands)))


# Windows


def _padding(graph: Graph, node: Node) -> list[list[int]]:
    """The padding that a window reaches: with what `ceil_mode` adds, without what a stride skips."""
    attrs, sizes = node.attrs, graph.shape(node.inputs[0])[2:]
    sides = []
    for axis, count in enumerate(graph.shape(node.output)[2:]):
        window = (attrs["kernel_shape"][axis] - 1) * attrs["dilations"][axis] + 1
        before = attrs["pads"][axis]
        sides.append([before, max((count - 1) * attrs["strides"][axis] + window - sizes[axis] - before, 0)])
    return [[0, 0], *sides, [0, 0]]


def _padded(graph: Graph, node: Node, x: Tensor, fill: float = 0) -> tuple[Tensor, str]:
    """A window's input and TensorFlow's padding mode. Its EXPLICIT mode crashes under oneDNN."""
    sides = _padding(graph, node)
    if all(stride == 1 for stride in node.attrs["strides"]) and all(a == b for a, b in sides):
        same = graph.shape(node.output)[2:] == graph.shape(node.inputs[0])[2:]
        if same:
            return x, "SAME"
    return tf.pad(x, sides, constant_values=fill), "VALID"


def _kernel(node: Node, weight: Tensor, order: Sequence[int]) -> Tensor:
    turned = tf.transpose(weight, order)
    return tf.reshape(turned, (*node.attrs["kernel_shape"], *turned.shape[1:]))


def _conv(graph: Graph, node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (down, across), groups = node.attrs["strides"], node.attrs["group"]
    x, mode = _padded(graph, node, x)
    if (weight.shape[2], down, across, groups) == (1, 1, 1, 1):
        # A matrix product has a much faster gradient.
        y = _gemm(graph, node, tf.reshape(x, (-1, x.shape[3])), weight, bias)
        return tf.reshape(y, (*x.shape[:3], -1))
    kernel = _kernel(node, weight, (2, 1, 0))

    def convolve(x: Tensor, stride: int, mode: str) -> Tensor:
        if is_depthwise(graph, node):
            each = tf.reshape(kernel, (*kernel.shape[:2], groups, -1))
            return tf.nn.depthwise_conv2d(x, each, (1, stride, stride, 1), mode)
        parts = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
        return tf.concat([tf.nn.conv2d(*part, stride, mode) for part in parts], 3)

    # On a CPU, TensorFlow has no gradient for groups or dilations, and wants depthwise strides equal.
    if down == across and max(node.attrs["dilations"]) == 1:
        return tf.nn.bias_add(convolve(x, down, mode), bias)
    y = tf.nn.with_space_to_batch(
        x, node.attrs["dilations"], mode, lambda x, _, mode: convolve(x, 1, mode), kernel.shape[:2]
    )
    return tf.nn.bias_add(y[:, ::down, ::across], bias)


def _conv_transpose(graph: Graph, node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    attrs, groups = node.attrs, node.attrs["group"]
    if max(attrs["dilations"]) > 1:
        raise NotImplementedError("it is dilated")
    sizes = (np.array(x.shape[1:3]) - 1) * attrs["strides"] + attrs["kernel_shape"]
    whole = (x.shape[0], *sizes.tolist(), weight.shape[0] // groups)
    parts = zip(tf.split(x, groups, 3), tf.split(_kernel(node, weight, (2, 0, 1)), groups, 2), strict=True)
    y = tf.concat([tf.nn.conv2d_transpose(*part, whole, attrs["strides"], "VALID") for part in parts], 3)
    y = tf.pad(y, [[0, 0], *([0, extra] for extra in attrs["output_padding"]), [0, 0]])
    (top, left), (height, width) = attrs["pads"][:2], graph.shape(node.output)[2:]
    return tf.nn.bias_add(y[:, top : top + height, left : left + width], bias)


def _gemm(graph: Graph, node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return tf.nn.bias_add(tf.matmul(x, tf.squeeze(weight, 2), transpose_b=True), bias)


def _pool(function: Callable[..., Tensor], graph: Graph, node: Node, x: Tensor, mode: str) -> Tensor:
    if max(node.attrs["dilations"]) > 1:
        raise NotImplementedError("it is dilated")
    return function(x, node.attrs["kernel_shape"], node.attrs["strides"], mode)


def _max_pool(graph: Graph, node: Node, x: Tensor) -> Tensor:
    return _pool(tf.nn.max_pool2d, graph, node, *_padded(graph, node, x, -np.inf))


def _average_pool(graph: Graph, node: Node, x: Tensor) -> Tensor:
    def pooled(values: Tensor) -> Tensor:
        return _pool(tf.nn.avg_pool2d, graph, node, tf.pad(values, _padding(graph, node)), "VALID")

    # What ONNX Runtime makes of ones shows which cells it counts at the borders.
    ones = np.ones((1, 1, *x.shape[1:3]), np.float32)
    return pooled(x) * (channels_last(_probe(node, ones)) / pooled(channels_last(ones)))


def _probe(node: Node, x: Array, *operands: str | Array) -> Array:
    """The node's result for another input, from ONNX Runtime."""
    probe = Graph()
    probe.add_input("x", TensorType(x.shape, x.dtype))
    probe.outputs = [probe.define("y", node.op, ["x", *operands], **node.attrs)]
    return Session(probe)({"x": x})["y"]


def _resize(graph: Graph, node: Node, x: Tensor, *_: Array) -> Tensor:
    """Every mode is a linear map along each axis, which resizing an identity matrix reveals."""
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    if len(before) != 4 or before[:2] != after[:2] or "axes" in node.attrs:
        raise NotImplementedError("it resizes more than height and width")
    scales = graph.value(node, 2)
    for axis in (2, 3):
        size, wanted = before[axis], after[axis]
        amount: list[str | Array] = ["", ints(1, 1, wanted, size)]
        if scales is not None and scales.size:
            amount = [np.array([1, 1, scales[axis], 1], np.float32)]
        matrix = _probe(node, np.eye(size, dtype=np.float32)[None, None], "", *amount)[0, 0]
        if np.array_equal(matrix, np.eye(size).repeat(wanted // size, 0)):
            shape = list(x.shape)
            shape[axis - 1] = wanted
            x = tf.reshape(tf.stack([x] * (wanted // size), axis), shape)
        else:
            x = tf.einsum("oh,nhwc->nowc" if axis == 2 else "ow,nhwc->nhoc", matrix, x)
    return x


# Moving and reducing


def _slice(graph: Graph, node: Node, x: Tensor, *operands: Array) -> Tensor:
    cuts = [slice(None)] * x.ndim
    for start, end, axis, step in np.clip(operands, -(2**30), 2**30).T.tolist():
        cuts[_held_axis(axis, x)] = slice(start, end, step)
    return x[tuple(cuts)]


def _concat(graph: Graph, node: Node, *parts: Tensor) -> Tensor:
    return tf.concat(_aligned(graph, node, parts), _held_axis(node.attrs["axis"], parts[0]))


def _split(graph: Graph, node: Node, x: Tensor, sizes: Array) -> Tensor:
    return tf.split(x, sizes.tolist(), _held_axis(node.attrs.get("axis", 0), x))


def _pad(graph: Graph, node: Node, x: Tensor, pads: Array, fill: Array | None = None) -> Tensor:
    mode = node.attrs.get("mode", "constant")
    if mode == "constant" and pads.min() >= 0:
        return tf.pad(x, pads.reshape(2, -1).T, constant_values=0 if fill is None else fill.item())
    if pads.min() < 0:
        raise NotImplementedError("its pads are negative")
    for axis, sides in enumerate(pads.reshape(2, -1).T):
        x = tf.gather(x, np.pad(np.arange(x.shape[axis]), sides, mode), axis=axis) if sides.any() else x
    return x


def _depth_to_space(graph: Graph, node: Node, x: Tensor) -> Tensor:
    block = node.attrs["blocksize"]
    if node.attrs.get("mode") == "CRD":
        x = tf.gather(x, np.arange(x.shape[3]).reshape(-1, block * block).T.ravel(), axis=3)
    return tf.nn.depth_to_space(x, block)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(graph: Graph, node: Node, x: Tensor, axes: Array) -> Tensor:
        y = function(x, [_held_axis(axis, x) for axis in axes.tolist()], keepdims=True)
        return y if node.attrs.get("keepdims", 1) else tf.reshape(channels_first(y), graph.shape(node.output))

    return run


OPERATORS: dict[str, Operator] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _in_onnx_layout(lambda graph, node, a, b: tf.matmul(a, b)),
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Resize": _resize,
    "Add": _elementwise(tf.add),
    "Sub": _elementwise(tf.subtract),
    "Mul": _elementwise(tf.multiply),
    "Div": _elementwise(tf.divide),
    "Max": _elementwise(tf.maximum),
    "Min": _elementwise(tf.minimum),
    "Identity": _unary(tf.identity),
    "Cast": _unary(tf.identity),  # integer inputs are fed as floats
    "Relu": _unary(tf.nn.relu),
    "Sigmoid": _unary(tf.sigmoid),
    "Tanh": _unary(tf.tanh),
    "Exp": _unary(tf.exp),
    "Log": _unary(tf.math.log),
    "Sqrt": _unary(tf.sqrt),
    "Reciprocal": _unary(tf.math.reciprocal),
    "Abs": _unary(tf.abs),
    "Neg": _unary(tf.negative),
    "Clip": lambda graph, node, x, low, high: tf.clip_by_value(x, low, high),
    "LeakyRelu": lambda graph, node, x: tf.nn.leaky_relu(x, node.attrs.get("alpha", 0.01)),
    "PRelu": _elementwise(lambda x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x)),
    "Elu": lambda graph, node, x: tf.where(x > 0, x, node.attrs.get("alpha", 1.0) * tf.nn.elu(x)),
    "Gelu": lambda graph, node, x: tf.nn.gelu(x, node.attrs.get("approximate") == "tanh"),
    "Softmax": lambda graph, node, x: tf.nn.softmax(x, _held_axis(node.attrs.get("axis", -1), x)),
    "ReduceMean": _reduction(tf.reduce_mean),
    "ReduceSum": _reduction(tf.reduce_sum),
    "ReduceMax": _reduction(tf.reduce_max),
    "ReduceMin": _reduction(tf.reduce_min),
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _in_onnx_layout(_pad),
    "Reshape": _in_onnx_layout(lambda graph, node, x, _: tf.reshape(x, graph.shape(node.output))),
    "Expand": _in_onnx_layout(lambda graph, node, x, _: tf.broadcast_to(x, graph.shape(node.output))),
    "Tile": _in_onnx_layout(lambda graph, node, x, repeats: tf.tile(x, repeats)),
    "Transpose": _in_onnx_layout(lambda graph, node, x: tf.transpose(x, node.attrs.get("perm"))),
    "Gather": _in_onnx_layout(
        lambda graph, node, x, at: tf.gather(
            x, at % x.shape[node.attrs.get("axis", 0)], axis=node.attrs.get("axis", 0)
        )
    ),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": lambda graph, node, x: tf.nn.space_to_depth(x, node.attrs["blocksize"]),
}
