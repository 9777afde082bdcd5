"""The things that `verify` compares, seen alike: real values in, real values out."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from qsurgeon.errors import Refused
from qsurgeon.graph.intake import InputShapes, fixed_input_shapes, intake
from qsurgeon.graph.ir import Graph, Node, Shape, TensorType
from qsurgeon.graph.proto import from_proto
from qsurgeon.graph.reading import Source, is_quantized, read_model
from qsurgeon.graph.runtime import RUNTIME_ERRORS, Session, Tensors
from qsurgeon.scoring.judge import Runner
from qsurgeon.tflite.program import FLOAT, Quantization, Tensor
from qsurgeon.tflite.run import TfliteRunner, read_tflite


@dataclass(frozen=True)
class Subject:
    name: str
    graph: Graph
    """It has at least the inputs, in the shapes that `run` takes."""
    run: Runner
    steps: dict[str, float] = field(default_factory=dict)
    """The size of one step of each output that is on an integer grid."""
    content: bytes | None = None
    """The .tflite file, if it is or holds one."""
    foreign: bool = False
    """Whether another converter made it, so that it need not keep ONNX's layouts."""

    @property
    def inputs(self) -> dict[str, Shape]:
        return {name: self.graph.shape(name) for name in self.graph.inputs}


def is_tflite(source: Source) -> bool:
    """Whether the source is a .tflite file, or a folder that should hold one."""
    return not isinstance(source, onnx.ModelProto) and (
        Path(source).is_dir() or Path(source).suffix == ".tflite"
    )


def open_subject(
    source: Source, input_shapes: InputShapes = None, like: Subject | None = None, *, xnnpack: bool = True
) -> Subject:
    """A float or quantized ONNX model, a .tflite file, or a folder that `apply` wrote.

    An ONNX model's open sizes are `input_shapes`, or else those of the same inputs of `like`.
    """
    if isinstance(source, onnx.ModelProto) or not is_tflite(source):
        proto = read_model(source)
        if input_shapes is None and like and not like.foreign:
            declared = {value.name: TensorType.from_proto(value.type) for value in proto.graph.input}
            input_shapes = {
                n: s
                for n, s in like.inputs.items()
                if n in declared and len(declared[n].shape or s) == len(s)
            }
        return _onnx(proto.graph.name if proto is source else str(source), proto, input_shapes)
    path = Path(source)
    return _folder(path, xnnpack) if path.is_dir() else _tflite(str(path), path, xnnpack)


def _onnx(name: str, proto: onnx.ModelProto, input_shapes: InputShapes) -> Subject:
    if not is_quantized(proto):
        original = intake(proto, input_shapes).original
        return Subject(name, original, Session(original))
    graph = from_proto(proto)
    try:
        # Optimizing would swap the stated arithmetic for ONNX Runtime's own integer kernels.
        session = Session(proto, optimize=False)
    except RUNTIME_ERRORS as error:
        raise Refused(f"ONNX Runtime cannot run '{name}': {error}") from None
    ends = {}
    for given, shape in fixed_input_shapes(graph, input_shapes, []).items():
        ends[given] = _end(graph, given, graph.sole_consumer(given, "DequantizeLinear"))
        graph.types[given] = TensorType(shape, FLOAT if ends[given].quantization else ends[given].dtype)
    ends |= {
        output: _end(graph, output, graph.producer(output, "QuantizeLinear")) for output in graph.outputs
    }

    def run(feed: Tensors) -> Tensors:
        outputs = session({given: ends[given].quantize(feed[given]) for given in graph.inputs})
        return {output: ends[output].dequantize(stored) for output, stored in outputs.items()}

    grids = {
        n: _end(graph, n, graph.producer(n, "QuantizeLinear", "DequantizeLinear")) for n in graph.outputs
    }
    return Subject(name, graph, run, {output: end.scale for output, end in grids.items() if end.scale})


def _end(graph: Graph, name: str, node: Node | None) -> Tensor:
    """An input or output, on the grid of the QuantizeLinear or DequantizeLinear next to it."""
    end = Tensor(name, (), graph.types[name].dtype)
    if node and (scale := graph.value(node, 1)) is not None and scale.size == 1:
        zero = graph.value(node, 2)
        end.quantization = Quantization(scale.ravel(), np.zeros(1, int) if zero is None else zero.ravel())
    return end


def _tflite(name: str, path: Path, xnnpack: bool) -> Subject:
    content, graph = read_tflite(path, xnnpack=xnnpack), Graph()
    runner = TfliteRunner(content)
    for given, tensor in runner.inputs.items():
        shape = tensor.shape
        if given in runner.notes.get("channels_last", ()):
            shape = (shape[0], shape[3], *shape[1:3])
        graph.add_input(given, TensorType(shape, FLOAT if tensor.quantization else tensor.dtype))
    steps = {output: tensor.scale for output, tensor in runner.outputs.items() if tensor.quantization}
    return Subject(name, graph, runner, steps, content, foreign=not runner.notes)


def _folder(path: Path, xnnpack: bool) -> Subject:
    file = path / "model.tflite"
    if not (file.is_file() or (path / "model.onnx").is_file()):
        raise Refused(
            f"'{path}' holds no model.tflite. Give a folder that `qsurgeon apply` wrote, or a file."
        )
    body = (
        _tflite(str(path), file, xnnpack)
        if file.is_file()
        else _onnx(str(path), read_model(path / "model.onnx"), None)
    )
    if not (path / "tail.onnx").is_file():
        return body
    tail = Session(read_model(path / "tail.onnx"))
    steps = {name: step for name, step in body.steps.items() if name in tail.outputs}
    return Subject(body.name, body.graph, lambda feed: tail(body.run(feed)), steps, body.content)
