"""What kind of thing each operator is, and the patterns that several passes look for.

Intake gives every body one spelling, at opset 20 or later, with static shapes and float32 values:

- Conv and ConvTranspose are 2-D where the original was 1-D or 2-D, have a bias, and state
  `kernel_shape`, `strides`, `dilations`, `pads` and `group` (ConvTranspose also `output_padding`).
- MaxPool and AveragePool are 2-D in the same way and state `kernel_shape`, `strides`, `dilations`,
  `pads` and `ceil_mode`; AveragePool also `count_include_pad`.
- A product with a constant matrix is `Gemm(x, weight, bias, transB=1)` on a 2-D `x`.
- Flatten, Squeeze and Unsqueeze are Reshape, with every size given. Global pools are reductions.
- Slice has all five inputs, for the axes it cuts only. Split has its sizes. Reductions have their
  axes as an input. Clip has both bounds, infinite where there is none. Axes are not negative.
- Per-channel Mul and Add after a learned layer, BatchNormalization among them, are folded into it.
- Sub of a constant is Add, Div by a constant is Mul, and Pow by a small integer is Mul.
- SiLU is `Mul(z, Sigmoid(z))`, HardSigmoid is `Clip(z * alpha + beta, 0, 1)` and HardSwish is `z` times
  that. Mish is `z` times a gate made of Sigmoid, Mul, Add, Sqrt and Reciprocal. GELU is Gelu.
- Normalisations are spelled out in ReduceMean, Sub, Mul, Add, and Reciprocal of Sqrt.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node

LEARNED = ("Conv", "ConvTranspose", "Gemm")
MOVES = (
    "Identity", "Reshape", "Transpose", "Slice", "Split", "Gather", "Expand", "Tile", "DepthToSpace",
    "SpaceToDepth",
)  # fmt: skip
"""Each output element is a copy of an element of the first input."""
POOLS = ("MaxPool", "AveragePool")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
UNARY = (
    "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "Gelu", "Elu", "Exp", "Log", "Sqrt", "Reciprocal", "Abs",
    "Neg",
)  # fmt: skip
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
ELEMENTWISE = (*UNARY, *ARITHMETIC, "Min", "Max", "PRelu")
TO_LAST = [0, 2, 3, 1]


def is_learned(graph: Graph, node: Node) -> bool:
    """Whether the node is a layer with trained weights.

    A 1x1 Conv whose weights are evenly spaced bin positions is not: it takes the mean of a
    distribution, as in the decode of YOLOv8. Nor is a half-empty 4x4 matrix, with which YOLOv7 turns a
    box's centre and size into corners.
    """
    weight = graph.value(node, 1) if node.op in LEARNED else None
    if node.op == "MatMul" and graph.types[node.output].static and (pair := graph.with_constant(node)):
        # Weights on the left, or a stack of matrices, which intake cannot make a Gemm of.
        weight = pair[1].squeeze() if pair[1].squeeze().ndim > 1 else None
    if weight is None:
        return False
    if weight.size == weight.shape[1] > 2:
        steps = np.diff(weight.ravel())
        return not (steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3))
    return weight.shape != (4, 4) or np.count_nonzero(weight) != 8


def is_depthwise(graph: Graph, node: Node) -> bool:
    return node.op == "Conv" and node.attrs["group"] > 1 and graph.shape(node.inputs[1])[1] == 1


def keeps_channels(graph: Graph, node: Node) -> bool:
    """Whether each output channel depends only on the same channel of the node's variables.

    An elementwise node may also read a variable of one channel, which serves them all.
    """
    after, shapes = graph.shape(node.output), [graph.shape(name) for name in graph.variables(node)]
    if node.op in ELEMENTWISE:
        return all(len(s) == len(after) > 1 for s in shapes) and max(s[1] for s in shapes) == after[1]
    if graph.variables(node) != [node.inputs[0]] or len(after) < 2 or shapes[0][:2] != after[:2]:
        return False
    if node.op in REDUCTIONS:
        return bool(graph.constants[node.inputs[1]].min() > 1)
    return node.op in (*POOLS, "Identity", "Reshape") or (node.op == "Resize" and "axes" not in node.attrs)


def edit_channels(graph: Graph, node: Node, edit: Callable[[Array, int], Array]) -> dict[int, Array]:
    """The result of `edit(constant, channel axis)` for each per-channel operand of an elementwise node."""
    axis = 1 - len(graph.shape(node.output))
    constants = {index: graph.constants[n] for index, n in enumerate(node.inputs) if n in graph.constants}
    return {
        index: edit(value, axis)
        for index, value in constants.items()
        if node.op in ELEMENTWISE and value.ndim >= -axis and value.shape[axis] > 1
    }


def hands_out(graph: Graph, node: Node) -> bool:
    """Whether the node only makes a channels-last output."""
    last = node.op == "Transpose" and node.attrs["perm"] == TO_LAST
    return last and node.output in graph.outputs and not graph.consumers(node.output)


def clamp_bounds(graph: Graph, node: Node) -> tuple[float, float] | None:
    """The bounds of a Relu or a constant Clip."""
    if node.op == "Relu":
        return 0.0, np.inf
    low, high = graph.value(node, 1), graph.value(node, 2)
    if node.op == "Clip" and low is not None and high is not None:
        return low.item(), high.item()
    return None


def per_channel(value: Array, shape: tuple[int, ...]) -> Array | None:
    """A constant as one number per channel of a tensor of `shape`, if it varies along no other axis."""
    if len(shape) < 2 or value.ndim > len(shape):
        return None
    value = value.reshape((1,) * (len(shape) - value.ndim) + value.shape)
    if value.size != value.shape[1] or value.shape[1] not in (1, shape[1]):
        return None
    return np.broadcast_to(value.ravel(), shape[1])


def channel_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one number per channel of a tensor of `shape`."""
    return (1, shape[1], *(1,) * (len(shape) - 2))


def along_channels(values: Array, rank: int) -> Array:
    """One number per channel, shaped to broadcast over a tensor of that rank."""
    return values.reshape((1, -1) + (1,) * (rank - 2))


@dataclass(frozen=True)
class Gate:
    """An activation `z * g(z)`: SiLU, HardSwish, Mish, or one of them with a per-channel scale in `g`."""

    source: str
    """`z`."""
    nodes: tuple[Node, ...]
    """The elementwise nodes of `g`, in running order. Nothing else reads them."""
    product: Node

    @property
    def kind(self) -> str:
        ops = [node.op for node in self.nodes]
        if "Reciprocal" in ops:
            return "mish"
        return {"Sigmoid": "silu", "Clip": "hardswish"}.get(ops[-1], "other")


def match_gate(graph: Graph, product: Node) -> Gate | None:
    """The gated activation that ends in this node, if there is one."""
    if product.op != "Mul" or len(set(graph.variables(product))) != 2:
        return None
    for source, gate in (product.inputs, product.inputs[::-1]):
        if graph.shape(source) == graph.shape(product.output) and _is_function_of(graph, gate, source):
            nodes = tuple(graph.ancestors([gate], [source]))
            inside = {*nodes, product}
            if all(n.output not in graph.outputs and inside >= set(graph.consumers(n.output)) for n in nodes):
                return Gate(source, nodes, product)
    return None


def _is_function_of(graph: Graph, tensor: str, source: str, limit: int = 16) -> bool:
    pending, seen = [tensor], {source}
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            node = graph.producer(name, *UNARY, *ARITHMETIC)
            if node is None or len(seen) > limit:
                return False
            pending += graph.variables(node)
    return True


def gates(graph: Graph) -> list[Gate]:
    return [gate for node in graph.nodes("Mul") if (gate := match_gate(graph, node))]
