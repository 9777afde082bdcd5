"""An editable ONNX graph in which tensors are names, and nodes and weights are immutable.

Immutability makes a copy cheap and safe: an edit replaces a node or adds a constant, so it never
reaches a graph that shares them, nor another user of a shared weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Shape = tuple[int, ...]
Operand = str | Array
"""A tensor's name, or an array that is to become a constant."""

OPSET = 20
UNKNOWN = -1
"""A size that depends on the data, as after NonMaxSuppression. It never occurs in a body."""


class TensorType(NamedTuple):
    shape: Shape | None  # None if even the rank depends on the data
    dtype: np.dtype[Any]

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> TensorType:
        tensor = proto.tensor_type
        sizes = tuple(d.dim_value if d.HasField("dim_value") else UNKNOWN for d in tensor.shape.dim)
        return cls(
            sizes if tensor.HasField("shape") else None, helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )

    def to_proto(self) -> onnx.TypeProto:
        sizes = None if self.shape is None else [None if n == UNKNOWN else n for n in self.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(self.dtype), sizes)

    @property
    def static(self) -> bool:
        return self.shape is not None and UNKNOWN not in self.shape


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[str, ...]  # "" stands for an omitted optional input
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # strings are str, tensors are arrays
    name: str = ""
    domain: str = ""

    @property
    def output(self) -> str:
        return self.outputs[0]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every tensor the node needs, including those that an If or Loop takes from outside."""
        inner = [n for a in self.attrs.values() if isinstance(a, onnx.GraphProto) for n in _captured(a)]
        return tuple(dict.fromkeys(name for name in (*self.inputs, *inner) if name))

    def __str__(self) -> str:
        return f"{self.op} '{self.name or self.output}'"

    def to_proto(self) -> onnx.NodeProto:
        proto = helper.make_node(self.op, self.inputs, self.outputs, self.name, domain=self.domain or None)
        for key, value in sorted(self.attrs.items()):
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            kind = onnx.AttributeProto.INTS if isinstance(value, list | tuple) and not value else None
            proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        return proto


def _captured(graph: onnx.GraphProto) -> list[str]:
    own = {v.name for v in graph.input} | {t.name for t in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in node.input] + [v.name for v in graph.output]
    used += [n for node in graph.node for a in node.attribute if a.HasField("g") for n in _captured(a.g)]
    return [name for name in used if name not in own]


class Graph:
    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self.inputs: list[str] = []
        self.constants: dict[str, Array] = {}
        self.types: dict[str, TensorType] = {}  # never shrinks, so that a name is never reused
        self._outputs: tuple[str, ...] = ()
        self._producers: dict[str, Node] = {}
        self._consumers: dict[str, tuple[Node, ...]] = {}
        self._loose: list[str] = []  # tensors that may have lost their last consumer

    def copy(self) -> Graph:
        other = Graph(self.opset)
        for key, value in vars(self).items():
            setattr(other, key, value.copy() if isinstance(value, list | dict) else value)
        return other

    # Looking

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._outputs

    @outputs.setter
    def outputs(self, names: Iterable[str]) -> None:
        self._loose.extend(self._outputs)
        self._outputs = tuple(names)

    def nodes(self, *ops: str) -> list[Node]:
        """The nodes that the outputs need, in running order; only those of the types `ops`, if given."""
        return [node for node in self.ancestors(self.outputs) if not ops or node.op in ops]

    def ancestors(self, tensors: Iterable[str], given: Iterable[str] = ()) -> list[Node]:
        """The nodes that compute `tensors` from the inputs and the tensors `given`, in running order."""
        order: dict[Node, None] = {}
        seen = set(given)
        stack: list[str | Node] = list(tensors)[::-1]  # type: ignore[assignment]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order[item] = None
            elif item not in seen and (node := self._producers.get(item)):
                seen.update(node.outputs)
                stack += [node, *node.reads[::-1]]
        return list(order)

    def activations(self) -> list[str]:
        """The inputs and every computed tensor, in running order."""
        return [*self.inputs, *(name for node in self.nodes() for name in node.outputs if name)]

    def producer(self, tensor: str, *ops: str) -> Node | None:
        """The node that computes `tensor`, provided that it is one of `ops`, if any are given."""
        node = self._producers.get(tensor)
        return node if node and (not ops or node.op in ops) else None

    def consumers(self, tensor: str) -> tuple[Node, ...]:
        return self._consumers.get(tensor, ())

    def sole_consumer(self, tensor: str, *ops: str) -> Node | None:
        """The one node that reads `tensor`; None if there are others or the tensor is an output."""
        users = self.consumers(tensor)
        alone = len(users) == 1 and tensor not in self._outputs
        return users[0] if alone and (not ops or users[0].op in ops) else None

    def shape(self, tensor: str) -> Shape:
        shape = self.types[tensor].shape
        if shape is None:
            raise ValueError(f"the rank of '{tensor}' depends on the data")
        return shape

    def value(self, node: Node, index: int) -> Array | None:
        """The node's input `index` if it is a constant; None if it is computed or omitted."""
        return self.constants.get(node.inputs[index]) if index < len(node.inputs) else None

    def variables(self, node: Node) -> list[str]:
        """The node's inputs that are not constants."""
        return [name for name in node.inputs if name and name not in self.constants]

    def with_constant(self, node: Node) -> tuple[str, Array] | None:
        """The variable and the constant of a binary node, whichever side each is on."""
        variables = self.variables(node)
        if len(node.inputs) != 2 or len(variables) != 1:
            return None
        return variables[0], self.constants[node.inputs[node.inputs[0] == variables[0]]]

    # Editing

    def fresh(self, hint: str) -> str:
        name, count = hint, 1
        while name in self.types:
            count += 1
            name = f"{hint}_{count}"
        return name

    def add_input(self, name: str, kind: TensorType) -> str:
        self.inputs.append(name)
        self.types[name] = kind
        return name

    def add_constant(self, hint: str, value: Array) -> str:
        return self.set_constant(self.fresh(hint), value)

    def set_constant(self, name: str, value: Array) -> str:
        value = np.array(
            value, np.float32 if value.dtype.kind == "f" else value.dtype, order="C", copy=None
        ).view()
        value.flags.writeable = False
        self.constants[name] = value
        self.types[name] = TensorType(value.shape, value.dtype)
        self._loose.append(name)
        return name

    def add(self, op: str, inputs: Sequence[Operand], hint: str, **attrs: Any) -> str:
        """Add a node and return its output, which gets an unused name like `hint`."""
        return self.define(self.fresh(hint), op, inputs, **attrs)

    def define(self, output: str, op: str, inputs: Sequence[Operand], **attrs: Any) -> str:
        """Make `output` the result of a new node, in place of the node that computed it so far."""
        old = self.producer(output)
        name = old.name if old and len(old.outputs) == 1 else output
        self.put(Node(op, self._operands(inputs, output), (output,), attrs, name))
        return output

    def update(self, node: Node, inputs: Mapping[int, Operand] | None = None, **attrs: Any) -> Node:
        """Replace a node with one that has other inputs, by position, or other attributes."""
        operands: list[Operand] = list(node.inputs)
        for index, operand in (inputs or {}).items():
            operands += [""] * (index + 1 - len(operands))
            operands[index] = operand
        return self.put(
            replace(node, inputs=self._operands(operands, node.output), attrs={**node.attrs, **attrs})
        )

    def put(self, node: Node, infer: bool = True) -> Node:
        """Add a node, removing any that computes one of its outputs, and infer the outputs' types."""
        if infer:
            self.types.update(self._infer(node))
        for name in filter(None, node.outputs):
            if old := self._producers.get(name):
                self.remove(old)
            self._producers[name] = node
            self._loose.append(name)
        for name in node.reads:
            self._consumers[name] = (*self.consumers(name), node)
        return node

    def remove(self, node: Node) -> None:
        for name in node.outputs:
            self._producers.pop(name, None)
        for name in node.reads:
            self._consumers[name] = tuple(user for user in self.consumers(name) if user is not node)
        self._loose.extend(node.reads)

    def holds(self, node: Node) -> bool:
        """Whether the node is still in the graph, neither replaced nor pruned."""
        return self._producers.get(node.output) is node

    def redirect(self, old: str, new: str) -> None:
        """Make every reader of `old` read `new`, which has the same type. An output keeps its name."""
        for user in self.consumers(old):
            self.put(replace(user, inputs=tuple(new if n == old else n for n in user.inputs)), infer=False)
        if old in self._outputs or self.consumers(old):
            self.put(Node("Identity", (new,), (old,), name=old), infer=False)

    def rename(self, tensor: str, hint: str) -> str:
        """Give a computed tensor a new name. If it was an output, the caller must define that again."""
        new = self.fresh(hint)
        self.types[new] = self.types[tensor]
        for node in (self._producers[tensor], *self.consumers(tensor)):
            self.remove(node)
            inputs, outputs = (
                tuple(new if name == tensor else name for name in names)
                for names in (node.inputs, node.outputs)
            )
            self.put(replace(node, inputs=inputs, outputs=outputs), infer=False)
        return new

    def prune(self) -> None:
        """Drop the nodes and constants that edits left without a reader. Call it after each rewrite."""
        while self._loose:
            name = self._loose.pop()
            node = self._producers.get(name)
            if not any(self.consumers(n) or n in self._outputs for n in (node.outputs if node else [name])):
                self.constants.pop(name, None)
                if node:
                    self.remove(node)

    def extract(self, outputs: Iterable[str], inputs: Iterable[str] | None = None) -> Graph:
        """The part that computes `outputs` from `inputs`, by default from the graph's own."""
        part = Graph(self.opset)
        part.outputs = outputs
        for name in self.inputs if inputs is None else inputs:
            part.add_input(name, self.types[name])
        for node in self.ancestors(part.outputs, part.inputs):
            part.adopt(node, self)
        for name in part.outputs:
            if name in self.constants:
                part.set_constant(name, self.constants[name])
        return part

    def adopt(self, node: Node, source: Graph) -> None:
        """Add a node of another graph, with its constants and types."""
        for name in (*node.reads, *node.outputs):
            if name in source.types:
                self.types[name] = source.types[name]
            if name in source.constants:
                self.constants[name] = source.constants[name]
        self.put(node, infer=False)

    def _operands(self, inputs: Sequence[Operand], owner: str) -> tuple[str, ...]:
        return tuple(
            x if isinstance(x, str) else self.add_constant(f"{owner}:{index}", np.asarray(x))
            for index, x in enumerate(inputs)
        )

    def _infer(self, node: Node) -> dict[str, TensorType]:
        types = {name: self.types[name].to_proto() for name in node.reads}
        # Shapes depend only on short constants: sizes, axes, pads and scales.
        small = {n: c for n in node.reads if (c := self.constants.get(n)) is not None and c.size <= 256}
        data = {name: numpy_helper.from_array(value, name) for name, value in small.items()}
        schema = onnx.defs.get_schema(node.op, self.opset)
        found = onnx.shape_inference.infer_node_outputs(schema, node.to_proto(), types, data)
        return {name: TensorType.from_proto(kind) for name, kind in found.items()}


def ints(*values: int) -> Array:
    """An int64 constant, as Reshape, Slice and Pad take."""
    return np.array(values, np.int64)


def scalar(value: float) -> Array:
    return np.array(value, np.float32)
