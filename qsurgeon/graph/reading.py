"""Reading an ONNX file, and refusing the ones that cannot be used."""

from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from qsurgeon.errors import Refused

Source = str | Path | onnx.ModelProto

MAX_BYTES = 2**31 - 1  # neither a protobuf message nor a TFLite flatbuffer can be larger
OLDEST_OPSET = 7
QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger")


def read_model(source: Source) -> onnx.ModelProto:
    """The model with all its weights. A `ModelProto` is returned as it is and must not be changed."""
    if isinstance(source, onnx.ModelProto):
        model, label = source, "The model"
        if external := _external(model):
            raise Refused(
                f"The model's weights are in '{external[0].location}', and a ModelProto has no folder. "
                "Pass the model's path instead."
            )
    else:
        model, label = _load(Path(source)), f"'{source}'"
    if not model.graph.output or opset_of(model) is None:
        raise Refused(f"{label} is not a whole ONNX model: it has no outputs or no opset. Export it again.")
    return model


def in_running_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy with its nodes sorted. Refuses one in which a tensor has no source, or two."""
    graph = model.graph
    makers = {value.name: -1 for value in (*graph.input, *graph.initializer)} | {"": -1}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise Refused(f"The model defines '{name}' twice. Export it again.")
    for name in (
        *(name for node in graph.node for name in node.input),
        *(value.name for value in graph.output),
    ):
        if name not in makers:
            raise Refused(f"The model uses '{name}', which nothing computes. Export it again.")
    needs = {index: [makers[name] for name in node.input] for index, node in enumerate(graph.node)}
    if all(maker < index for index, before in needs.items() for maker in before):
        return model
    try:
        order = [index for index in TopologicalSorter(needs).static_order() if index >= 0]
    except CycleError as error:
        name = graph.node[error.args[1][0]].output[0]
        raise Refused(f"In the model, '{name}' depends on itself. Export it again.") from None
    copy = deepcopy(model)
    del copy.graph.node[:]
    copy.graph.node.extend(graph.node[index] for index in order)
    return copy


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)


def is_quantized(model: onnx.ModelProto) -> bool:
    ops = {str(node.op_type) for part in (model.graph, *model.functions) for node in part.node}
    return any(op in QUANTIZED or op.startswith("QLinear") for op in ops)


def _load(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise Refused(f"There is no model file at '{path}'.")
    check_size(f"'{path}'", size := path.stat().st_size)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise Refused(
            f"'{path}' is not an ONNX model, or it is cut short. Export or copy it again."
        ) from None
    except OSError as error:
        raise Refused(f"Cannot read '{path}': {error.strerror}.") from None
    for info in _external(model):
        sidecar = path.parent / info.location
        if not sidecar.resolve().is_relative_to(path.parent.resolve()):
            raise Refused(f"'{path}' takes weights from '{sidecar}', which is outside the model's folder.")
        if not sidecar.is_file():
            raise Refused(f"'{path}' keeps its weights in '{sidecar}', which is missing. Copy it there.")
        size += info.length or sidecar.stat().st_size - (info.offset or 0)
    check_size(f"'{path}' with its weights", size)
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise Refused(f"Cannot read the external weights of '{path}': {error}") from None
    return model


def _external(model: onnx.ModelProto) -> list[external_data_helper.ExternalDataInfo]:
    tensors = external_data_helper._get_all_tensors(model)
    try:
        return [
            external_data_helper.ExternalDataInfo(t)
            for t in tensors
            if external_data_helper.uses_external_data(t)
        ]
    except ValueError as error:
        raise Refused(f"The model's record of its external weights is damaged: {error}") from None


def check_size(what: str, size: int, advice: str = "Use a smaller model.") -> None:
    if size > MAX_BYTES:
        raise Refused(
            f"{what} takes {size / 2**30:.1f} GiB. The limit is 2 GiB, as for a TFLite file. {advice}"
        )
