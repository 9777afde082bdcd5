"""What a lowering rule has to work with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qsurgeon.graph.grids import fused_clamp
from qsurgeon.graph.ir import Array, Graph, Node, Shape
from qsurgeon.graph.ops import clamp_bounds
from qsurgeon.tflite.layout import Frame, Layout, Order
from qsurgeon.tflite.program import COPYING, FLOAT, Operator, Program, Tensor, Value
from qsurgeon.tflite.targets import Target

MAX_RANK = 5
NO_INT16 = ("DEPTH_TO_SPACE", "ELU", "HARD_SWISH", "PRELU", "SPACE_TO_DEPTH", "TILE")


class Unsupported(Exception):
    """Raised by a rule with the reason why its node cannot be lowered."""


class Rule(NamedTuple):
    lower: Callable[["Builder", Node], None]
    integer: bool
    """Whether it also works in a full-integer body, and not only in float."""


RULES: dict[str, Rule] = {}


def lowers(*ops: str, integer: bool = True) -> Callable[[Callable[["Builder", Node], None]], Any]:
    """Register the rule for some ONNX operators. Its first paragraph is their line in the manual."""

    def register(lower: Callable[["Builder", Node], None]) -> Any:
        RULES.update(dict.fromkeys(ops, Rule(lower, integer)))
        return lower

    return register


def int32(values: Any) -> Array:
    return np.array(values, np.int32)


class Builder:
    def __init__(self, graph: Graph, target: Target, bits: int) -> None:
        self.graph, self.target = graph, target
        self.bits = bits
        """The width that the activations will be quantized to; 0 if they stay in float."""
        self.program = Program()
        self.node: Node | None = None
        self.result = ""
        """The ONNX tensor being computed: the node's output, or that of the Relu fused into it."""
        self.clamp: tuple[float, float] | None = None
        """The bounds of that Relu."""
        self._moved: dict[tuple[Tensor, Any], Tensor] = {}

    def start(self, node: Node) -> None:
        self.node, self.result, self.clamp = node, node.output, None
        if self.dtype(node.output) == FLOAT and (clamp := fused_clamp(self.graph, node)):
            self.result, self.clamp = clamp.output, clamp_bounds(self.graph, clamp)

    def likes(self, code: str) -> bool:
        """Whether to use this operator where there is another spelling."""
        if self.bits == 16 and code in NO_INT16:
            return False
        return self.target.likes(code) if self.bits else self.target.has(code)

    # Reading

    def dtype(self, name: str) -> np.dtype[Any]:
        """Pixels that arrive as uint8 are real numbers from the start."""
        dtype = self.graph.types[name].dtype
        return FLOAT if dtype == np.uint8 else dtype

    def value(self, name: str) -> Value:
        if (data := self.graph.constants.get(name)) is not None:
            data = data.astype(self.dtype(name), copy=False)
            return Value(Tensor.constant(name, data), Layout.of(data.shape))
        return self.program.values[name]

    def fixed(self, node: Node, index: int, what: str) -> Array:
        """An input that TFLite needs to know in advance."""
        if (data := self.graph.value(node, index)) is None:
            raise Unsupported(f"its {what} must be constant")
        return data

    def order(self, *values: Value) -> Order:
        """The order of axes that leaves the largest computed tensor where it is."""
        largest = max(values, key=lambda value: (value.tensor.data is None, prod(value.shape)))
        return largest.layout.cheapest_order(largest.tensor.shape)

    def frame(self, value: Value, axes: Iterable[int], order: Order | None = None) -> Frame:
        """A frame for an operator that works along `axes` and treats all others alike."""
        roles: dict[int, int | None] = {axis: None for axis, size in enumerate(value.shape) if size > 1}
        return Frame.of(self.order(value) if order is None else order, roles | {axis: axis for axis in axes})

    def get(self, value: Value, frame: Frame | None = None) -> Tensor:
        """The value as a tensor in this frame, by default in its ONNX shape."""
        shape = frame.shape(value.shape) if frame else value.shape
        if frame and len(shape) > MAX_RANK:
            raise Unsupported(f"it needs {len(shape)} axes, and TFLite's kernels take {MAX_RANK}")
        tensor, layout = self.transposed(value, frame.order) if frame else value
        if tensor.data is not None:
            return Tensor.constant(tensor.name, layout.read(tensor.data).reshape(shape))
        if not layout.plain:
            key = (tensor, layout.runs)
            if key not in self._moved:
                self._moved[key] = self._rearrange(tensor, layout._replace(shape=shape))
            tensor = self._moved[key]
        return self.reshape(tensor, shape)

    def transposed(self, value: Value, order: Order) -> Value:
        if layout := value.layout.transposed(order):
            return Value(value.tensor, layout)
        return self.transposed(Value(self.get(value), Layout.of(value.shape)), order)

    def _rearrange(self, tensor: Tensor, layout: Layout) -> Tensor:
        if len(tensor.shape) == len(layout.shape) <= 4:
            for order in permutations(range(len(layout.shape))):
                if Layout.of(tensor.shape).transposed(order) == layout:
                    return self.emit("TRANSPOSE", [tensor, int32(order)], layout.shape)
        shape, order = layout.as_transpose()
        if len(shape) > 6:
            raise Unsupported(f"it needs a transpose of {len(shape)} axes, and TFLite's takes 6")
        if len(shape) < 4:
            shape, order = (1, *shape), (0, *(axis + 1 for axis in order))
        return self.emit("TRANSPOSE", [self.reshape(tensor, shape), int32(order)], [shape[a] for a in order])

    # Writing

    def emit(
        self,
        code: str,
        inputs: Sequence[Tensor | Array],
        shape: Sequence[int],
        dtype: Any = None,
        clamp: tuple[float, float] | None = None,
        **options: Any,
    ) -> Tensor:
        """Add an operator. An array among its inputs becomes a constant."""
        if self.bits == 16 and code in NO_INT16:
            raise Unsupported(f"TFLite's {code} has no int16 kernel")
        operands = [
            x if isinstance(x, Tensor) else Tensor.constant(f"{self.result}/{code.lower()}:{index}", x)
            for index, x in enumerate(inputs)
        ]
        op = Operator(code, operands, [], options, self.node, clamp)
        source = (op.activation.source if code in COPYING else "") or self.result
        dtype = op.activation.dtype if dtype is None else np.dtype(dtype)
        op.outputs = [Tensor(f"{source}/{code.lower()}", tuple(map(int, shape)), dtype, source=source)]
        self.program.operators.append(op)
        return op.output

    def define(self, tensor: Tensor, frame: Frame | Layout | None = None, name: str = "") -> None:
        """Say that the tensor holds the node's result, or its output `name`, in this frame or layout."""
        name = name or self.result
        if not isinstance(frame, Layout):
            frame = Layout.of(self.graph.shape(name), frame.order if frame else None)
        made = self.program.operators[-1:]
        if made and made[0].node is self.node and tensor in made[0].outputs:
            tensor.name = name
        self.program.values[name] = Value(tensor, frame).reshaped(self.graph.shape(name))

    def alias(self, value: Value) -> None:
        """Say that the node's result is in memory already."""
        self.program.values[self.result] = value.reshaped(self.graph.shape(self.result))

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        if (tensor, shape) not in self._moved:
            self._moved[tensor, shape] = self.emit("RESHAPE", [tensor, int32(shape)], shape)
        return self._moved[tensor, shape]

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else self.emit("CAST", [tensor], tensor.shape, dtype)

    def crop(self, tensor: Tensor, spans: Mapping[int, tuple[int, int]]) -> Tensor:
        """Keep only (start, size) of some of the tensor's axes."""
        starts, sizes = zip(*(spans.get(a, (0, size)) for a, size in enumerate(tensor.shape)), strict=True)
        if sizes == tensor.shape:
            return tensor
        if self.likes("SLICE"):
            return self.emit("SLICE", [tensor, int32(starts), int32(sizes)], sizes)
        bounds = int32(starts), int32(starts) + int32(sizes), int32([1] * len(sizes))
        return self.emit("STRIDED_SLICE", [tensor, *bounds], sizes, endMask=0)

    def pad(self, tensor: Tensor, pads: Mapping[int, tuple[int, int]], fill: float = 0) -> Tensor:
        """Add (before, after) to some of the tensor's axes. A negative number crops."""
        widths = int32([pads.get(axis, (0, 0)) for axis in range(len(tensor.shape))])
        cut, widths = np.maximum(-widths, 0), np.maximum(widths, 0)
        if widths.any():
            shape = np.add(tensor.shape, widths.sum(1)).tolist()
            value = [np.array(fill, tensor.dtype)] if fill else []
            tensor = self.emit("PADV2" if fill else "PAD", [tensor, widths, *value], shape)
        return self.crop(tensor, {a: (cut[a, 0], tensor.shape[a] - cut[a].sum()) for a in pads})

    def take(self, tensor: Tensor, axis: int, indices: Array) -> Tensor:
        """Pick constant indices along one of the tensor's axes."""
        if (np.diff(indices) == 1).all():
            return self.crop(tensor, {axis: (int(indices[0]), len(indices))})
        shape = (*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :])
        return self.emit("GATHER", [tensor, int32(indices)], shape, axis=axis)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len(tensors) > (most := self.target.concat_inputs):
            parts = [self.concat(tensors[i : i + most], axis) for i in range(0, len(tensors), most)]
            return self.concat(parts, axis)
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        if len(tensors) == 1 and tensors[0].source == self.result:
            return tensors[0]
        return self.emit("CONCATENATION", tensors, shape, axis=axis)
