"""`qsurgeon cut`: the model up to some places.

It works on the file as it is, without intake, since cutting is the way round nodes that intake refuses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from qsurgeon.commands.job import input_files
from qsurgeon.commands.result import save_described
from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.intake import fixed_input_shapes
from qsurgeon.graph.ir import Graph, TensorType
from qsurgeon.graph.proto import from_proto
from qsurgeon.graph.reading import Source, read_model
from qsurgeon.output import FORMAT_VERSION
from qsurgeon.recipe import load_recipe


@dataclass(frozen=True)
class Cut:
    name: str
    model: onnx.ModelProto
    removed: int
    """How many nodes were dropped."""

    def to_json(self) -> dict[str, Any]:
        """A size of -1 is open."""
        kinds = {value.name: TensorType.from_proto(value.type) for value in self.model.graph.output}
        return {
            "format_version": FORMAT_VERSION,
            "command": "cut",
            "model": self.name,
            "outputs": [{"name": n, "shape": k.shape, "dtype": k.dtype.name} for n, k in kinds.items()],
            "nodes": len(self.model.graph.node),
            "removed": self.removed,
        }


def cut(
    model: Source, at: str | Sequence[str], *, output: str | Path | None = None, input_shape: Any = None
) -> Cut:
    """The part of the model that computes `at`: tensors, or nodes standing for their outputs.

    With `output`, write it there, and its description to the same name with `.json` added.
    """
    source, proto = read_model(model), onnx.ModelProto()
    tensors = _resolve(source.graph, [at] if isinstance(at, str) else at)
    proto.CopyFrom(source)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    graph = from_proto(proto)
    if input_shape is not None:
        _fix_shapes(proto.graph, graph, input_shape)
    _drop_unused(proto.graph, graph)
    _declare_outputs(proto, source)
    inputs = input_files(model)
    name = inputs[0].name if inputs else source.graph.name
    result = Cut(name, proto, len(source.graph.node) - len(proto.graph.node))
    if output is not None:
        save_described(output, proto.SerializeToString(), result.to_json(), inputs)
    return result


def _resolve(graph: onnx.GraphProto, places: Sequence[str]) -> list[str]:
    if not places:
        raise Refused("Name at least one node or tensor to cut at, with --at.")
    known = {node.name: list(filter(None, node.output)) for node in graph.node if node.name}
    known |= {name: [name] for node in graph.node for name in node.output if name}
    for place in places:
        if place not in known:
            raise Refused(f"The model has no node or computed tensor '{place}'.{suggestion(place, known)}")
    return list(dict.fromkeys(name for place in places for name in known[place]))


def _fix_shapes(proto: onnx.GraphProto, graph: Graph, input_shape: Any) -> None:
    shapes = fixed_input_shapes(
        graph, load_recipe(()).override(input_shape=input_shape).settings.input_shape, []
    )
    for value in proto.input:
        if value.name in shapes:
            value.type.CopyFrom(graph.types[value.name]._replace(shape=shapes[value.name]).to_proto())


def _drop_unused(proto: onnx.GraphProto, graph: Graph) -> None:
    needed = {*graph.outputs, *(name for node in graph.nodes() for name in node.reads)}
    for entries in (proto.node, proto.initializer, proto.input):
        for index, entry in reversed(list(enumerate(entries))):
            if needed.isdisjoint(entry.output if isinstance(entry, onnx.NodeProto) else [entry.name]):
                del entries[index]


def _declare_outputs(proto: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Infer the outputs' types afresh, since declared ones may be stale; use those only where that fails."""
    del proto.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    values = (*source.graph.value_info, *source.graph.output, *inferred.value_info, *inferred.output)
    types = {value.name: value.type for value in values if value.type.tensor_type.elem_type}
    for value in proto.graph.output:
        if value.name not in types:
            raise Refused(
                f"The type of '{value.name}' is unknown: it follows a custom node. Cut before that."
            )
        value.type.CopyFrom(types[value.name])
