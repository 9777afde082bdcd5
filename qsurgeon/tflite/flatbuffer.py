"""Between `Program` and the bytes of a .tflite file."""

import json
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.tflite.aliasing import separate_aliases
from qsurgeon.tflite.program import Operator, Program, Quantization, Tensor
from qsurgeon.tflite.versions import version

SIGNATURE = "serving_default"
NOTES = b"qsurgeon"
ALIGNMENT = 16
LARGEST_FILE = 2**31 - 2**24
OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "MAX_POOL_2D": "Pool2D",
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
}
"""The options tables that are not named after their operator."""
ALWAYS_OPTIONS = ("ADD", "SUB", "MUL", "DIV", "FULLY_CONNECTED")
CODE_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


class _AlignedBuffer(schema.BufferT):
    data: Any  # an array of bytes, which the schema packs at once though it declares a list

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(ALIGNMENT, len(self.data))
        return int(super().Pack(builder))


def _table(kind: type, **fields: Any) -> Any:
    table = kind()
    vars(table).update(fields)
    return table


def write_program(program: Program) -> bytes:
    separate_aliases(program)
    program.name_tensors()
    tensors = {tensor: index for index, tensor in enumerate(program.tensors())}
    contents: list[Array] = []
    tables = []
    for tensor in tensors:
        if tensor.data is not None:
            contents.append(np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8))
        tables.append(_tensor_table(tensor, 0 if tensor.data is None else len(contents)))
    contents.append(np.frombuffer(json.dumps(program.notes).encode(), np.uint8))
    size = sum(map(len, contents)) + sum(t.quantization.scales.size * 12 for t in tensors if t.quantization)
    if size > LARGEST_FILE:
        raise Refused(
            f"The weights take {size / 1e9:.1f} GB, and a .tflite file holds 2 GB. Use a smaller format."
        )
    codes: dict[tuple[int, int], int] = {}
    operators = []
    for op in program.operators:
        index = codes.setdefault((getattr(schema.BuiltinOperator, op.code), version(op)), len(codes))
        inputs, outputs = ([tensors[tensor] for tensor in side] for side in (op.inputs, op.outputs))
        operators.append(
            _table(schema.OperatorT, opcodeIndex=index, inputs=inputs, outputs=outputs, **_options(op))
        )
    ends = {"inputs": program.inputs, "outputs": program.outputs}
    indices = {side: [tensors[tensor] for tensor in named.values()] for side, named in ends.items()}
    maps = {
        side: [_table(schema.TensorMapT, name=name, tensorIndex=tensors[t]) for name, t in named.items()]
        for side, named in ends.items()
    }
    model = _table(
        schema.ModelT,
        version=3,
        description="qsurgeon",
        operatorCodes=[
            _table(
                schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=number
            )
            for code, number in codes
        ],
        subgraphs=[_table(schema.SubGraphT, name="main", tensors=tables, operators=operators, **indices)],
        buffers=[schema.BufferT(), *(_table(_AlignedBuffer, data=data) for data in contents)],
        metadata=[_table(schema.MetadataT, name=NOTES, buffer=len(contents))],
        signatureDefs=[_table(schema.SignatureDefT, signatureKey=SIGNATURE, **maps)],
    )
    builder = flatbuffers.Builder(size + 512 * len(tensors))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def _tensor_table(tensor: Tensor, buffer: int) -> Any:
    table = _table(
        schema.TensorT,
        name=tensor.name,
        shape=list(tensor.shape),
        type=getattr(schema.TensorType, tensor.dtype.name.upper()),
        buffer=buffer,
        hasRank=True,
    )
    if grid := tensor.quantization:
        table.quantization = _table(
            schema.QuantizationParametersT,
            scale=grid.scales,
            zeroPoint=grid.zeros,
            quantizedDimension=grid.axis,
        )
    return table


def _options(op: Operator) -> dict[str, Any]:
    if not op.options and op.code not in ALWAYS_OPTIONS:
        return {}
    name = OPTIONS.get(op.code, op.code.title().replace("_", "")) + "Options"
    table = _table(getattr(schema, f"{name}T"), **op.options)
    return {"builtinOptionsType": getattr(schema.BuiltinOptions, name), "builtinOptions": table}


def read_notes(content: bytes) -> dict[str, Any]:
    """`Program.notes`; empty for a file from another converter."""
    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == NOTES:
            return dict(json.loads(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()))
    return {}


def operator_codes(content: bytes) -> list[str]:
    """The kind of each operator of the main graph, in running order."""
    model = schema.Model.GetRootAs(content)
    names = [
        (code.CustomCode() or b"").decode(errors="replace")
        or CODE_NAMES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
        for code in map(model.OperatorCodes, range(model.OperatorCodesLength()))
    ]
    graph = model.Subgraphs(0)
    return [names[graph.Operators(index).OpcodeIndex()] for index in range(graph.OperatorsLength())]


def read_tensor(content: bytes, index: int) -> Tensor:
    """A tensor of the main graph. A type that NumPy lacks, such as int4, is given as opaque bytes."""
    model = schema.Model.GetRootAs(content)
    table = schema.TensorT.InitFromObj(model.Subgraphs(0).Tensors(index))
    dtype = np.dtype(kind if (kind := TYPE_NAMES.get(table.type, "")) in np.sctypeDict else "V1")
    shape = () if table.shape is None else tuple(map(int, table.shape))
    tensor = Tensor((table.name or b"").decode(errors="replace"), shape, dtype)
    buffer = model.Buffers(table.buffer)
    data = (
        memoryview(content)[buffer.Offset() :][: buffer.Size()]
        if buffer.DataIsNone()
        else buffer.DataAsNumpy()
    )
    if len(data):
        values = np.frombuffer(data, dtype)
        tensor.data = values.reshape(shape) if values.size == np.prod(shape) else values
    if (grid := table.quantization) and grid.scale is not None and len(grid.scale) and dtype.kind in "iu":
        zeros = np.zeros(len(grid.scale), np.int64) if grid.zeroPoint is None else np.asarray(grid.zeroPoint)
        axis = grid.quantizedDimension if len(shape) > 1 else 0
        tensor.quantization = Quantization(np.asarray(grid.scale), zeros, axis)
    return tensor


def read_boundary(content: bytes) -> tuple[dict[str, int], dict[str, int]]:
    """The indices of the inputs and of the outputs, by their names in the signature or else their own."""
    model = schema.Model.GetRootAs(content)
    graph, keys = model.Subgraphs(0), ({}, {})  # type: tuple[Any, tuple[dict[int, bytes], ...]]
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        if signature.SubgraphIndex() == 0:
            table = schema.SignatureDefT.InitFromObj(signature)
            keys = tuple(
                {m.tensorIndex: m.name for m in side or ()} for side in (table.inputs, table.outputs)
            )
    sides = (map(graph.Inputs, range(graph.InputsLength())), map(graph.Outputs, range(graph.OutputsLength())))
    inputs, outputs = (
        {(named.get(i) or graph.Tensors(i).Name() or b"%d" % i).decode(errors="replace"): i for i in side}
        for named, side in zip(keys, sides, strict=True)
    )
    return inputs, outputs


def read_program(content: bytes) -> tuple[Program, list[Tensor]]:
    """The main graph of a file from any converter, and its tensors in the file's order.

    An operator's omitted optional inputs are left out.
    """
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    tensors = [read_tensor(content, index) for index in range(graph.TensorsLength())]
    inputs, outputs = ({name: tensors[i] for name, i in side.items()} for side in read_boundary(content))
    program = Program(inputs, outputs, notes=read_notes(content))
    for index, code in enumerate(operator_codes(content)):
        table = schema.OperatorT.InitFromObj(graph.Operators(index))
        reads, writes = ([tensors[i] for i in side if i >= 0] for side in (table.inputs, table.outputs))
        options = vars(table.builtinOptions) if table.builtinOptions else {}
        program.operators.append(Operator(code, reads, writes, options))
    return program, tensors
