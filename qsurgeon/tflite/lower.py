"""From an ONNX graph to a float TFLite program, node by node."""

from collections.abc import Collection, Mapping

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.ops import MOVES
from qsurgeon.graph.spelling import RESPELLED
from qsurgeon.tflite import operators  # noqa: F401 (fills RULES)
from qsurgeon.tflite.builder import RULES, Builder, Unsupported, int32
from qsurgeon.tflite.layout import NHWC, Layout
from qsurgeon.tflite.program import FLOAT, Program, Tensor, Value
from qsurgeon.tflite.targets import Target

TYPES = ("float32", "int32", "int64", "bool", "uint8")
ON_PIXELS = (*MOVES, "Cast", "Concat", "Pad", "MaxPool")
"""They give the same numbers on uint8 as on float."""


def lower(graph: Graph, target: Target, *, bits: int, channels_last: Collection[str] = ()) -> Program:
    """`bits` is the width of the activations, 0 for float. The inputs `channels_last` become NHWC."""
    builder = Builder(graph, target, bits)
    if problems := _lower_nodes(builder, channels_last):
        raise refusal(
            problems, "cannot be converted to TFLite", "Replace them, or cut the model before them."
        )
    program = builder.program
    for name in graph.outputs:
        if 0 in graph.shape(name):
            raise Refused(f"Output '{name}' is empty, and a .tflite file cannot hold that. Remove it.")
        builder.node, builder.result = graph.producer(name), name
        tensor = builder.get(builder.value(name))
        if tensor.data is not None or tensor in (*program.inputs.values(), *program.outputs.values()):
            tensor = builder.emit("RESHAPE", [tensor, int32(tensor.shape)], tensor.shape)
        program.outputs[name] = tensor if bits else builder.cast(tensor, graph.types[name].dtype)
    program.prune()
    program.notes["channels_last"] = list(channels_last)
    return program


def obstacles(graph: Graph, target: Target, *, bits: int) -> dict[Node, str]:
    """Each node that cannot be lowered, and why."""
    return _lower_nodes(Builder(graph, target, bits), ())


def refusal(problems: Mapping[Node, str], what: str, advice: str) -> Refused:
    lines = [f"  {node}: {reason}" for node, reason in problems.items()]
    return Refused("\n".join([f"These nodes {what}:", *lines, advice]))


def _lower_nodes(builder: Builder, channels_last: Collection[str]) -> dict[Node, str]:
    graph, program = builder.graph, builder.program
    for name in graph.inputs:
        shape, builder.result = graph.shape(name), name
        order = NHWC if name in channels_last else tuple(range(len(shape)))
        dtype = builder.dtype(name) if builder.bits else graph.types[name].dtype
        program.inputs[name] = tensor = Tensor(name, tuple(shape[a] for a in order), dtype, source=name)
        program.values[name] = Value(builder.cast(tensor, builder.dtype(name)), Layout.of(shape, order))
    problems = {}
    for node in graph.nodes():
        if node.output in program.values:  # fused into an earlier node
            continue
        try:
            _check(builder, node)
            builder.start(node)
            RULES[node.op].lower(builder, node)
        except Unsupported as reason:
            problems[node] = str(reason)
            # Stand-ins let the later nodes be judged too, so that all problems are listed at once.
            for name in node.outputs:
                if _is_static(graph, name):
                    stand_in = Tensor(name, graph.shape(name), builder.dtype(name), source=name)
                    program.values[name] = Value(stand_in, Layout.of(stand_in.shape))
    for name in graph.outputs:
        # A last Transpose has cost nothing so far, and may turn out to be impossible only now.
        if (maker := graph.producer(name)) and (value := program.values.get(name)):
            try:
                Builder(graph, builder.target, builder.bits).get(value)
            except Unsupported as reason:
                problems[maker] = str(reason)
    return problems


def _is_static(graph: Graph, name: str) -> bool:
    return name in graph.types and graph.types[name].static


def _check(builder: Builder, node: Node) -> None:
    graph = builder.graph
    if node.op in RESPELLED:
        raise Unsupported(f"this form of it is not lowered; others become: {RESPELLED[node.op].rstrip('.')}")
    if node.op not in RULES or node.domain not in ("", "ai.onnx"):
        raise Unsupported("there is no lowering for this operator")
    if builder.bits and not RULES[node.op].integer:
        raise Unsupported("it has no int8 form")
    for name in filter(None, (*graph.variables(node), *node.outputs)):
        if not _is_static(graph, name):
            raise Unsupported(f"the shape of '{name}' depends on the data")
        dtype = graph.types[name].dtype
        if dtype.name not in TYPES or (dtype == np.uint8 and node.op not in ON_PIXELS):
            raise Unsupported(f"'{name}' is {dtype.name}")
        if builder.bits and builder.dtype(name) != FLOAT:
            raise Unsupported(f"'{name}' is {dtype.name}, and indices and masks are never quantized")
        if 0 in graph.shape(name):
            raise Unsupported(f"'{name}' is empty")
