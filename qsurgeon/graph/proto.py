"""Between `Graph` and ONNX's protobuf form."""

from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from qsurgeon.graph.ir import Graph, Node, TensorType


def from_proto(model: onnx.ModelProto) -> Graph:
    """The graph of a model whose shapes have been inferred. Nothing is respelled: that is intake's job."""
    source = model.graph
    graph = Graph(next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")))
    for value in (*source.value_info, *source.output, *source.input):  # an input's own type wins
        if value.type.tensor_type.elem_type:
            graph.types[value.name] = TensorType.from_proto(value.type)
    for tensor in source.initializer:
        graph.set_constant(tensor.name, numpy_helper.to_array(tensor))
    graph.inputs = [value.name for value in source.input if value.name not in graph.constants]
    graph.outputs = [value.name for value in source.output]
    for proto in source.node:
        attrs = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        if proto.op_type == "Constant" and "value" in attrs:
            graph.set_constant(proto.output[0], attrs["value"])
        else:
            node = Node(
                proto.op_type, tuple(proto.input), tuple(proto.output), attrs, proto.name, proto.domain
            )
            graph.put(node, infer=False)
    graph.prune()
    return graph


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def to_proto(graph: Graph, metadata: dict[str, str] | None = None) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", graph.opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, producer_name="qsurgeon"
    )
    helper.set_model_props(model, metadata or {})
    target, nodes = model.graph, graph.nodes()
    target.name = "main"
    named: set[str] = set()
    for node in nodes:
        # ONNX Runtime rejects two nodes of one name.
        target.node.append((replace(node, name="") if node.name in named else node).to_proto())
        named.add(node.name)
    for name in dict.fromkeys([*(name for node in nodes for name in node.reads), *graph.outputs]):
        if name in graph.constants:
            target.initializer.append(numpy_helper.from_array(graph.constants[name], name))
    for values, names in ((target.input, graph.inputs), (target.output, graph.outputs)):
        values.extend(helper.make_value_info(name, graph.types[name].to_proto()) for name in names)
    return model
