"""From whatever a user exported to the one spelling that passes and lowering know."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.folding import fold
from qsurgeon.graph.ir import OPSET, UNKNOWN, Graph, Shape, TensorType
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import ARITHMETIC, LEARNED, POOLS, UNARY
from qsurgeon.graph.proto import from_proto
from qsurgeon.graph.reading import OLDEST_OPSET, Source, in_running_order, is_quantized, opset_of, read_model
from qsurgeon.graph.runtime import RUNTIME_ERRORS, TOLERANCE, Session, check_equal, noise
from qsurgeon.graph.spelling import respell

__all__ = [
    "Intake",
    "channels_first",
    "fixed_input_shapes",
    "intake",
    "is_quantized",
    "read_model",
    "stable_outputs",
]

InputShapes = Sequence[int] | Mapping[str, Sequence[int]] | None
DISCONTINUOUS = (
    "TopK", "NonMaxSuppression", "ArgMax", "ArgMin", "NonZero", "Hardmax", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Equal", "Round", "Floor", "Ceil", "Sign",
)  # fmt: skip
HALVES = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}


@dataclass(frozen=True)
class Intake:
    model: Model
    original: Graph
    """With fixed shapes and in float32, but spelled as it was exported."""
    notes: list[str]
    sha256: str


def intake(source: Source, input_shapes: InputShapes = None) -> Intake:
    """Normalise a model, and check the result against it on noise."""
    proto = read_model(source)
    if is_quantized(proto):
        raise Refused("The model is already quantized. Give the float model that it was made from.")
    notes: list[str] = []
    runnable = _runnable(in_running_order(proto), notes)
    exported = _graph_of(_upgrade(runnable))
    original = fold(exported, fixed_input_shapes(exported, input_shapes, notes))
    if opset_of(proto) == 10:
        _shrink_as_opset_10(original)
    _check_weights(original)
    body = original.copy()
    respell(body)
    if half := _half_precision(proto):
        notes.append(f"The model uses {half}, which was widened to float32.")
    _check(runnable, exported, body, tolerance=5e-2 if half else TOLERANCE)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return Intake(
        Model.of(body, metadata), original, notes, hashlib.sha256(proto.SerializeToString()).hexdigest()
    )


def channels_first(graph: Graph, name: str) -> bool:
    """Whether an input is a 4-D NCHW image, judging by how it reaches the first layer."""
    shape = graph.shape(name)
    if len(shape) != 4:
        return False
    pending, seen = [name], set()
    while pending:
        for node in graph.consumers(pending.pop(0)):
            if node.op in (*LEARNED, *POOLS, "SpaceToDepth", "DepthToSpace"):
                return True
            if node.op == "Transpose" and list(node.attrs.get("perm", ())) == [0, 3, 1, 2]:
                return False
            if (
                node.op in (*ARITHMETIC, *UNARY, "Cast", "Slice", "Concat", "Pad", "Resize")
                and node not in seen
            ):
                seen.add(node)
                pending.append(node.output)
    # No layer settles it, as when one channel is reshaped into place: a short last axis is the channels.
    return not (shape[3] in (1, 3, 4) and shape[1] > 4)


def stable_outputs(graph: Graph) -> list[str]:
    """The last tensors that rounding can change only slightly: it may reorder what TopK and NMS give."""
    unstable: set[str] = set()
    frontier: list[str] = []
    for node in graph.nodes():
        truncates = node.op == "Cast" and graph.types[node.output].dtype.kind != "f"
        if node.op in DISCONTINUOUS or truncates or unstable.intersection(node.reads):
            unstable.update(node.outputs)
            frontier += [name for name in node.reads if graph.producer(name)]
    return [name for name in dict.fromkeys([*graph.outputs, *frontier]) if name not in unstable]


@cache
def _newest_opset() -> int:
    """The onnx package defaults to an opset that ONNX Runtime may not have caught up with."""
    for opset in range(onnx.defs.onnx_opset_version(), OPSET, -1):
        graph = Graph(opset)
        graph.outputs = [graph.add("Relu", [graph.add_input("x", TensorType((1,), np.dtype("f4")))], "y")]
        with suppress(*RUNTIME_ERRORS):
            Session(graph)
            return opset
    return OPSET


def _runnable(model: onnx.ModelProto, notes: list[str]) -> onnx.ModelProto:
    """The model with versions that ONNX Runtime accepts. A node that needs a newer one is refused later."""
    opset = opset_of(model) or 0
    readable = opset if opset <= OPSET else min(opset, _newest_opset())
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", max(readable, OPSET))])
    if readable == opset and model.ir_version <= max(ir_version, 10):
        return model
    copy = deepcopy(model)
    copy.ir_version = ir_version
    for entry in copy.opset_import:
        if entry.domain in ("", "ai.onnx") and readable != opset:
            entry.version = readable
            notes.append(f"Opset {opset} was read as {readable}, the newest that ONNX Runtime runs.")
    return copy


def _graph_of(model: onnx.ModelProto) -> Graph:
    try:
        graph = from_proto(model)
    except (KeyError, TypeError, ValueError) as error:
        raise Refused(f"The model holds a damaged tensor ({error}). Export or copy it again.") from None
    for name in (*graph.inputs, *graph.outputs):
        # NumPy counts bfloat16, float8 and int4 as user-defined.
        if name in graph.types and ((dtype := graph.types[name].dtype).isbuiltin == 2 or dtype.kind == "O"):
            raise Refused(
                f"'{name}' has the type {dtype.name}. Export the model with float32 at its boundary."
            )
    return graph


def _half_precision(model: onnx.ModelProto) -> str | None:
    graph = model.graph
    types = {tensor.data_type for tensor in graph.initializer}
    types.update(value.type.tensor_type.elem_type for value in graph.input)
    types.update(
        a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to"
    )
    return next((name for kind, name in HALVES.items() if kind in types), None)


def _check_weights(graph: Graph) -> None:
    for node in graph.nodes(*LEARNED, "MatMul", "BatchNormalization"):
        for name in node.reads:
            if name in graph.constants and not np.isfinite(graph.constants[name]).all():
                raise Refused(
                    f"The weights '{name}' of {node} hold NaN or infinity. Export a sound checkpoint."
                )


def _shrink_as_opset_10(graph: Graph) -> None:
    """Its nearest Resize rounds up when it shrinks an image, which ONNX's upgrade leaves out."""
    for node in graph.nodes("Resize"):
        scales = graph.value(node, 2)
        if node.attrs.get("mode", "nearest") == "nearest" and scales is not None and scales.max() <= 1:
            graph.update(node, nearest_mode="ceil")


def _drop_tf_placement(node: onnx.NodeProto) -> None:
    """Opset 13 removed the way tf2onnx placed a nearest Resize's samples. This picks the same pixels."""
    attrs = {attribute.name: attribute for attribute in node.attribute}
    place, rounding = attrs.get("coordinate_transformation_mode"), attrs.get("nearest_mode")
    if place and place.s == b"tf_half_pixel_for_nn" and rounding and rounding.s == b"floor":
        place.s, rounding.s = b"half_pixel", b"round_prefer_ceil"


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = opset_of(model) or 0
    if opset < OLDEST_OPSET:
        raise Refused(f"The model has opset {opset}. Export it with opset {OLDEST_OPSET} or later.")
    foreign = [
        n for n in model.graph.node if n.domain not in ("", "ai.onnx") or not onnx.defs.has(str(n.op_type))
    ]
    if foreign:
        listed = "".join(f"\n  {n.domain}.{n.op_type} '{n.name or n.output[0]}'" for n in foreign)
        raise Refused(f"These nodes are not standard ONNX. Export the model without them:{listed}")
    if opset >= OPSET:
        return model
    model = _without_declared_shapes(model)
    for node in model.graph.node:
        _drop_tf_placement(node)
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Refused(f"The model cannot be upgraded from opset {opset}: {error}") from None


def _without_declared_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares only its true inputs' shapes, since the others may be stale."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # IR 3 wants every weight listed as an input
    graph = copy.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    return copy


def fixed_input_shapes(graph: Graph, given: InputShapes, notes: list[str]) -> dict[str, Shape]:
    if given is not None and not isinstance(given, Mapping):
        fitting = [n for n in graph.inputs if len(graph.types[n].shape or given) == len(given)]
        if len(graph.inputs) > 1 and len(fitting) != 1:
            raise Refused(
                f"The model has the inputs {graph.inputs}. Name the one: --input-shape NAME:1,3,H,W."
            )
        given = {(fitting or graph.inputs)[0]: given}
    for name in given or {}:
        if name not in graph.inputs:
            raise Refused(f"The model has no input '{name}'.{suggestion(name, graph.inputs)}")
    shapes = {}
    for name in graph.inputs:
        if name not in graph.types:
            raise Refused(f"Input '{name}' is not a tensor.")
        declared = graph.types[name].shape
        shape = tuple(given[name]) if given and name in given else declared
        if given and name in given and shape is not None:
            if min(shape, default=1) < 1 or len(shape) != len(declared or shape):
                raise Refused(f"Input '{name}' is declared as {_show(declared)}; it cannot be {list(shape)}.")
        elif shape and shape[0] <= 0:
            shape = (1, *shape[1:])
            notes.append(f"The batch size of '{name}' was pinned to 1.")
        if shape is None or min(shape, default=1) < 1:
            raise Refused(
                f"Input '{name}' has the open shape {_show(declared)}. "
                "Give its size, as in --input-shape 1,3,640,640."
            )
        shapes[name] = shape
    return shapes


def _show(shape: Shape | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if n == UNKNOWN else str(n) for n in shape)}]"


def _check(proto: onnx.ModelProto, exported: Graph, body: Graph, tolerance: float) -> None:
    reference, feed = _without_declared_shapes(proto), noise(body)
    known = {name for node in reference.graph.node for name in node.output}
    names = [name for name in stable_outputs(body) if name in known]
    if not names:
        return
    for value in reference.graph.input:
        value.type.tensor_type.ClearField("shape")
    declared = {value.name for value in reference.graph.output}
    reference.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    try:
        expected = Session(reference, optimize=False)(
            {n: v.astype(exported.types[n].dtype) for n, v in feed.items()}
        )
    except (*RUNTIME_ERRORS, RuntimeError) as error:
        raise Refused(f"ONNX Runtime cannot run the model: {error}") from None
    check_equal(
        {n: expected[n] for n in names}, Session(body, names, optimize=False)(feed), "Intake", tolerance
    )
