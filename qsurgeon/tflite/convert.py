"""From a model to the bytes of a .tflite file."""

from dataclasses import replace

import numpy as np

from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.intake import channels_first
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Tensors, check_against
from qsurgeon.tflite.flatbuffer import write_program
from qsurgeon.tflite.floats import finish_float
from qsurgeon.tflite.lower import lower, obstacles, refusal
from qsurgeon.tflite.program import FLOAT, Operator, Program, Quantization, Tensor
from qsurgeon.tflite.quantize import quantize
from qsurgeon.tflite.run import TfliteRunner
from qsurgeon.tflite.targets import Target, find_target

FORMATS = ("int8", "int8-per-tensor", "int16", "dynamic", "float16", "float32", "weights")
"""The last is for diagnosis: float, but with the weights rounded as for int8."""
INTEGER_FORMATS = {"int8": 8, "int8-per-tensor": 8, "int16": 16}
"""The formats that need ranges, and the bits of their activations."""
BOUNDARIES = ("int8", "uint8", "float")


def convert(model: Model, *, format: str = "int8", io: str = "int8", target: str = "litert") -> bytes:
    """The body as a .tflite file. With `io="float"` the file also holds the tail.

    Otherwise the boundary has the type of the activations, or is uint8 if that is asked of an 8-bit format.
    """
    return write_program(build(model, format=format, io=io, target=target))


def build(model: Model, *, format: str = "int8", io: str = "int8", target: str = "litert") -> Program:
    """What `convert` writes, with every tensor and operator still tied to the ONNX graph."""
    for kind, name, valid in (("format", format, FORMATS), ("io", io, BOUNDARIES)):
        if name not in valid:
            raise Refused(
                f"There is no {kind} '{name}'.{suggestion(name, valid)} Use one of: {', '.join(valid)}."
            )
    device, bits = find_target(target), INTEGER_FORMATS.get(format, 0)
    program = lower_body(model, device, bits=bits)
    if bits:
        if missing := [name for name in grid_owners(model.body).values() if name not in model.ranges]:
            raise Refused(
                f"Tensor '{missing[0]}' has no range. The {format} format needs calibration samples."
            )
        quantize(program, model.body, model.ranges, device, bits, per_channel=format != "int8-per-tensor")
    else:
        finish_float(program, format)
    if io == "float" or (io == "uint8" and bits == 8):
        _retype_boundary(program, io)
    if io == "float" and model.has_tail:
        _append_tail(program, model, device)
    return program


def lower_body(model: Model, target: Target, *, bits: int) -> Program:
    images = [name for name in model.body.inputs if channels_first(model.body, name)]
    return lower(model.body, target, bits=bits, channels_last=images)


def _retype_boundary(program: Program, io: str) -> None:
    def outside(tensor: Tensor) -> Tensor:
        assert tensor.quantization
        if io == "float":
            return replace(tensor, dtype=FLOAT, quantization=None)
        grid = Quantization(tensor.quantization.scales, tensor.quantization.zeros + 128)
        return replace(tensor, dtype=np.dtype(np.uint8), quantization=grid)

    for name, tensor in program.inputs.items():
        if tensor.quantization:
            program.inputs[name] = outside(tensor)
            program.operators.insert(0, Operator("QUANTIZE", [program.inputs[name]], [tensor]))
    for name, tensor in program.outputs.items():
        if tensor.quantization:
            program.outputs[name] = outside(tensor)
            code = "DEQUANTIZE" if io == "float" else "QUANTIZE"
            program.operators.append(Operator(code, [tensor], [program.outputs[name]]))


def _append_tail(program: Program, model: Model, target: Target) -> None:
    if problems := obstacles(model.tail, target, bits=0):
        raise refusal(
            problems,
            "of the tail cannot be converted, so one float-in, float-out file cannot hold the model",
            "Use int8 or uint8 boundaries and run tail.onnx on the outputs.",
        )
    tail = lower(model.tail, target, bits=0)
    finish_float(tail)
    joined = {tensor: program.outputs[name] for name, tensor in tail.inputs.items()}
    for op in tail.operators:
        op.inputs = [joined.get(tensor, tensor) for tensor in op.inputs]
    program.operators += tail.operators
    program.outputs = tail.outputs
    program.notes["has_tail"] = True
    program.prune()


def lower_tail(model: Model) -> bytes | None:
    """The tail in float TFLite; None if there is no tail, or if TFLite lacks one of its operators."""
    target = find_target("litert")
    if not model.has_tail or obstacles(model.tail, target, bits=0):
        return None
    program = lower(model.tail, target, bits=0)
    finish_float(program)
    return write_program(program)


def check_lowering(model: Model, sample: Tensors, target: str = "litert") -> None:
    """Raise `CheckFailed` unless the operators that get quantized, run in float, agree with ONNX Runtime."""
    program = lower_body(model, find_target(target), bits=8)
    finish_float(program)
    actual = TfliteRunner(write_program(program))(sample)
    check_against(model.body, sample, actual, "Conversion to float TFLite", optimize=True)
