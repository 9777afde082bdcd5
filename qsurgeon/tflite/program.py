"""A TFLite model in memory. Each tensor and operator remembers what it is in the ONNX graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qsurgeon.graph.grids import Grid
from qsurgeon.graph.ir import Array, Node, Shape
from qsurgeon.graph.runtime import quantize_linear
from qsurgeon.tflite.layout import Layout

FLOAT = np.dtype(np.float32)
SAME, VALID = 0, 1
COPYING = (
    "RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "TILE", "PAD", "PADV2", "MIRROR_PAD",
    "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR", "REDUCE_MAX", "REDUCE_MIN",
)  # fmt: skip
"""Their output is on the grid of their first input."""
JOINING = ("CONCATENATION", "MAXIMUM", "MINIMUM")
"""Their inputs must be on the grid of their output."""
WEIGHTED = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
"""The operators with weights and a bias, and the axis of the weights that counts output channels."""


class Quantization(NamedTuple):
    """A real value is `scale * (integer - zero)`, with one pair in all or one for each index of `axis`."""

    scales: Array
    zeros: Array
    axis: int = 0

    @classmethod
    def of(cls, grid: Grid) -> Quantization:
        return cls(np.array([grid.scale], np.float32), np.array([grid.zero], np.int64))

    def along(self, values: Array, rank: int) -> Array:
        """Scales or zeros, shaped to broadcast over the tensor."""
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    data: Array | None = None
    source: str = ""
    """The ONNX tensor whose values it holds, perhaps rearranged or padded, and so whose grid it takes."""
    quantization: Quantization | None = None

    @classmethod
    def constant(cls, name: str, data: Array) -> Tensor:
        return cls(name, data.shape, data.dtype, data)

    @property
    def scale(self) -> float:
        """The size of one step; 0 if the tensor is not quantized."""
        return float(self.quantization.scales.max()) if self.quantization else 0.0

    @property
    def zero(self) -> int:
        return int(self.quantization.zeros[0]) if self.quantization else 0

    def quantize(self, values: Array) -> Array:
        """Real values as this tensor stores them."""
        if not self.quantization:
            return values.astype(self.dtype, copy=False)
        return quantize_linear(values, self.scale, np.array(self.zero, self.dtype))

    def dequantize(self, stored: Array) -> Array:
        if not (grid := self.quantization):
            return stored
        values = stored.astype(np.float32)
        values -= grid.along(grid.zeros, values.ndim).astype(np.float32)
        values *= grid.along(grid.scales, values.ndim)
        return values


@dataclass(eq=False)
class Operator:
    code: str
    """As in the schema's BuiltinOperator. Before a format is chosen there is also CLAMP."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    """The fields of its options table, named as in LiteRT's generated schema."""
    node: Node | None = None
    clamp: tuple[float, float] | None = None
    """Bounds on the result. The format decides whether they cost an operator."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def activation(self) -> Tensor:
        """The tensor it works on. TRANSPOSE_CONV has its output shape and weights first."""
        return self.inputs[2 if self.code == "TRANSPOSE_CONV" else 0]


class Value(NamedTuple):
    """Where an ONNX tensor is: `layout.read(contents of tensor)`."""

    tensor: Tensor
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def reshaped(self, shape: Shape) -> Value:
        return Value(self.tensor, self.layout._replace(shape=shape))


@dataclass
class Program:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    """Each ONNX tensor that can be read from the program. One that was fused away is absent."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a runner cannot tell from the shapes. It is stored in the file's metadata."""

    def tensors(self) -> list[Tensor]:
        used = (tensor for op in self.operators for tensor in (*op.inputs, *op.outputs))
        return list(dict.fromkeys([*self.inputs.values(), *used, *self.outputs.values()]))

    def prune(self) -> None:
        """Drop what the outputs do not need."""
        needed, kept = {*self.inputs.values(), *self.outputs.values()}, []
        for op in reversed(self.operators):
            if needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.operators = kept[::-1]
        self.values = {name: value for name, value in self.values.items() if value.tensor in needed}

    def bypass(self, idle: list[Operator]) -> None:
        """Drop operators whose output equals their first input. One that makes an output has to stay."""
        same: dict[Tensor, Tensor] = {}
        for op in idle:
            if op.output not in self.outputs.values():
                same[op.output] = same.get(op.inputs[0], op.inputs[0])
        for op in self.operators:
            op.inputs = [same.get(tensor, tensor) for tensor in op.inputs]
        self.values = {name: Value(same.get(t, t), layout) for name, (t, layout) in self.values.items()}
        self.prune()

    def name_tensors(self) -> None:
        """Make names unique. The boundary has first claim to the ONNX names."""
        boundary = {tensor: name for name, tensor in (*self.inputs.items(), *self.outputs.items())}
        taken: set[str] = set()
        for tensor in dict.fromkeys([*boundary, *self.tensors()]):
            tensor.name = wanted = boundary.get(tensor, tensor.name)
            count = 1
            while tensor.name in taken:
                count += 1
                tensor.name = f"{wanted}#{count}"
            taken.add(tensor.name)
