"""From a float program to a full-integer one, on the grids that `graph.grids` assigns."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qsurgeon.graph.grids import Grid, assign_grids, constant_grid, grid_owners, weight_scales
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Range
from qsurgeon.tflite.kernels import finished, is_idle
from qsurgeon.tflite.program import COPYING, FLOAT, JOINING, WEIGHTED, Operator, Program, Quantization, Tensor
from qsurgeon.tflite.targets import Target

LARGEST_GAIN = 127
"""The most output steps that one step of a sum, product or input may be. XNNPACK fails at 256."""


def quantize(
    program: Program, graph: Graph, ranges: Mapping[str, Range], target: Target, bits: int, per_channel: bool
) -> None:
    grids = loadable_grids(program, graph, ranges, bits)
    for tensor in program.tensors():
        if tensor.dtype == FLOAT and tensor.data is None:
            _put_on(tensor, grids[tensor.source])
    operators: list[Operator] = []
    requantized: dict[tuple[Tensor, Grid], Tensor] = {}
    for op in program.operators:
        if op.code in WEIGHTED:
            _quantize_layer(op, bits, per_channel)
        shared = (
            grids[op.output.source] if op.code in (*COPYING, *JOINING) and op.output.quantization else None
        )
        for index, tensor in enumerate(op.inputs):
            if tensor.dtype == FLOAT:
                op.inputs[index] = _put_on(replace(tensor), shared or _constant_grid(tensor, bits))
            elif shared and tensor.quantization and grids[tensor.source] != shared:
                if (tensor, shared) not in requantized:
                    copy = replace(tensor, name=f"{tensor.name}/quantize", source=op.output.source)
                    requantized[tensor, shared] = _put_on(copy, shared)
                    operators.append(Operator("QUANTIZE", [tensor], [copy], node=op.node))
                op.inputs[index] = requantized[tensor, shared]
        if op.code in ("ADD", "SUB") and bits == 16:
            op.options["potScaleInt16"] = False
        operators += finished(op, target)
    program.operators = operators
    program.bypass([op for op in operators if is_idle(op)])


def loadable_grids(program: Program, graph: Graph, ranges: Mapping[str, Range], bits: int) -> dict[str, Grid]:
    """The assigned grids, except that one far finer than the operator can resolve is widened.

    That happens to a tensor that is all but zero. Kernels refuse or overflow on such a ratio of scales.
    """
    owners, assigned = grid_owners(graph), assign_grids(graph, ranges, bits)
    grids = {owner: assigned[name] for name, owner in owners.items()}
    for op in program.operators:
        if op.output.dtype != FLOAT or op.code in (*COPYING, "LOGISTIC", "TANH", "SOFTMAX"):
            continue
        steps = [grids[owners[t.source]].scale for t in op.inputs if t.dtype == FLOAT and t.data is None]
        constants = [t for t in op.inputs if t.dtype == FLOAT and t.data is not None]
        if op.code in WEIGHTED:
            steps = [steps[0] * _peak(constants[0]) / 127] if steps else []
        elif op.code in ("ADD", "SUB", "MUL", "BATCH_MATMUL"):
            steps += [_constant_grid(tensor, bits).scale for tensor in constants]
            steps = steps if op.code in ("ADD", "SUB") else [steps[0] * steps[1]]
        elif op.code not in (*JOINING, "CLAMP", "LEAKY_RELU", "PRELU", "MEAN", "SUM", "ABS", "HARD_SWISH"):
            continue
        owner, least = owners[op.output.source], float(np.float32(max(steps, default=0) / LARGEST_GAIN))
        if grids[owner].scale < least:
            grids[owner] = grids[owner]._replace(scale=least)
    return {name: grids[owner] for name, owner in owners.items()}


def _peak(tensor: Tensor) -> float:
    assert tensor.data is not None
    return float(max(tensor.data.max(), -tensor.data.min()))


def _constant_grid(tensor: Tensor, bits: int) -> Grid:
    assert tensor.data is not None
    return constant_grid(tensor.data, bits)


def _put_on(tensor: Tensor, grid: Grid) -> Tensor:
    tensor.dtype, tensor.quantization = np.dtype(f"int{grid.bits}"), Quantization.of(grid)
    if tensor.data is not None:
        tensor.data = grid.quantize(np.clip(tensor.data, *grid.span))
    return tensor


def round_weights(weight: Array, scales: Array) -> Array:
    """Weights as int8, with the scales shaped to broadcast over them."""
    steps = weight / scales
    return np.clip(np.rint(steps, out=steps), -127, 127, out=steps).astype(np.int8)


def quantize_weight(
    op: Operator, bias: Array, input_scale: float, per_channel: bool = True, bits: int = 8
) -> Tensor:
    weight, axis = op.inputs[1], WEIGHTED[op.code]
    assert weight.data is not None
    # Only each channel's peak matters, and taking it here spares a copy of the weights.
    others = tuple(a for a in range(weight.data.ndim) if a != axis)
    peaks = np.maximum(weight.data.max(others), -weight.data.min(others))
    scales = weight_scales(peaks, bias, input_scale, per_channel, bits)[: None if per_channel else 1]
    grid = Quantization(scales, np.zeros(len(scales), np.int64), axis if per_channel else 0)
    data = round_weights(weight.data, grid.along(scales, weight.data.ndim))
    return replace(weight, dtype=data.dtype, data=data, quantization=grid)


def _quantize_layer(op: Operator, bits: int, per_channel: bool) -> None:
    bias = op.inputs[-1]
    if op.activation.dtype == FLOAT:  # a constant
        op.inputs[op.inputs.index(op.activation)] = _put_on(
            replace(op.activation), _constant_grid(op.activation, bits)
        )
    assert bias.data is not None
    op.inputs[1] = weight = quantize_weight(op, bias.data, op.activation.scale, per_channel, bits)
    assert weight.quantization
    scales = weight.quantization.scales * np.float32(op.activation.scale)
    data = np.rint(bias.data / scales.astype(np.float64)).astype(np.int32 if bits == 8 else np.int64)
    grid = Quantization(scales, weight.quantization.zeros)
    op.inputs[-1] = replace(bias, dtype=data.dtype, data=data, quantization=grid)
