"""Formats whose activations stay in float."""

from dataclasses import replace

import numpy as np

from qsurgeon.tflite.clamps import ACTIVATIONS, bounded, fuse, limit
from qsurgeon.tflite.program import FLOAT, WEIGHTED, Operator, Program, Tensor
from qsurgeon.tflite.quantize import quantize_weight


def finish_float(program: Program, weights: str = "float32") -> None:
    """Make a lowered program runnable, with `weights` one of float32, float16, dynamic and weights."""
    operators: list[Operator] = []
    for op in program.operators:
        if op.code in WEIGHTED:
            operators += _store_weights(op, weights)
        operators += _clamped(op)
    program.operators = operators


def _store_weights(op: Operator, how: str) -> list[Operator]:
    weight = op.inputs[1]
    assert weight.data is not None
    if how == "float16" and np.abs(weight.data).max() <= np.finfo(np.float16).max:
        half = Tensor.constant(f"{weight.name}/float16", weight.data.astype(np.float16))
        weight.data = None
        return [Operator("DEQUANTIZE", [half], [weight], node=op.node)]
    if how in ("dynamic", "weights"):
        stored = quantize_weight(op, np.zeros(1), 1.0)
        assert stored.data is not None
        if how == "weights":
            weight.data = stored.dequantize(stored.data)
        elif op.code in ("CONV_2D", "FULLY_CONNECTED"):
            op.inputs[1] = stored
            op.options |= {"asymmetricQuantizeInputs": True} if op.code == "FULLY_CONNECTED" else {}
        else:  # their kernels that quantize on the fly are slower than float
            weight.data = None
            return [
                Operator("DEQUANTIZE", [replace(stored, name=f"{weight.name}/int8")], [weight], node=op.node)
            ]
    return []


def _clamped(op: Operator) -> list[Operator]:
    if op.clamp is None:
        return [op]
    bounds = op.clamp
    if op.code != "CLAMP":
        return bounded(op, *fuse(op))
    if bounds in ACTIVATIONS and op.output.dtype == FLOAT:
        return [replace(op, code=ACTIVATIONS[bounds])]
    return bounded(
        replace(op, code="MAXIMUM", inputs=[*op.inputs, limit(op.output, bounds[0])]), -np.inf, bounds[1]
    )
