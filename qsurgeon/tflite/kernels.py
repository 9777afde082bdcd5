"""Spellings of an integer operator that can be chosen only once its grids are known."""

from dataclasses import replace

import numpy as np

from qsurgeon.graph.grids import Grid
from qsurgeon.tflite.clamps import ACTIVATIONS, bounded, fuse
from qsurgeon.tflite.program import Operator, Quantization, Tensor
from qsurgeon.tflite.targets import Target

# XNNPACK pays a fixed cost for each row of a broadcast, which shows on many short rows.
SHORT_ROW, MANY_ROWS = 128, 1024


def finished(op: Operator, target: Target) -> list[Operator]:
    if op.code == "PADV2":
        return _pad(op, target)
    if op.code == "DIV" and op.inputs[1].data is None:
        return _divide(op)
    if op.code == "CLAMP" and op.clamp:
        chain, native = bounded(replace(op, code="QUANTIZE"), *op.clamp), ACTIVATIONS.get(op.clamp)
        return [replace(op, code=native)] if len(chain) > 1 and native and target.likes(native) else chain
    if op.code in ("ADD", "SUB", "MUL") and target.xnnpack:
        _lengthen_rows(op)
    return bounded(op, *fuse(op)) if op.clamp else [op]


def is_idle(op: Operator) -> bool:
    """Whether it is a bound that the grid enforces anyway, or a move to the grid it is on."""
    source, result = op.inputs[0], op.output
    if op.code == "QUANTIZE":
        return (source.scale, source.zero) == (result.scale, result.zero)
    if op.code not in ("MINIMUM", "MAXIMUM") or op.inputs[1].data is None or source.shape != result.shape:
        return False
    limits = np.iinfo(result.dtype)
    return bool((op.inputs[1].data == (limits.max if op.code == "MINIMUM" else limits.min)).all())


def _lengthen_rows(op: Operator) -> None:
    """Repeat a per-channel constant across the image's width."""
    constant, shape = op.inputs[1], op.output.shape
    if constant.data is None or len(shape) != 4 or constant.shape != (1, 1, 1, shape[3]):
        return
    if 1 < shape[3] < SHORT_ROW and shape[1] * shape[2] >= MANY_ROWS:
        constant.data = np.tile(constant.data, (1, 1, shape[2], 1))
        constant.shape = constant.data.shape


def _regridded(tensor: Tensor, hint: str, scale: float, zero: int) -> Tensor:
    return replace(tensor, name=f"{tensor.name}/{hint}", quantization=Quantization.of(Grid(scale, zero)))


def _shift(op: Operator, source: Tensor, amount: float, result: Tensor) -> Operator:
    """`result = source + amount`, with a constant that is exact."""
    steps = np.array(127 * np.sign(amount), source.dtype)
    constant = replace(_regridded(result, "shift", abs(amount) / 127, 0), shape=(), data=steps, source="")
    return Operator("ADD", [source, constant], [result], {"potScaleInt16": False}, op.node)


def _pad(op: Operator, target: Target) -> list[Operator]:
    """PAD writes the zero point. XNNPACK and accelerators run it, and only some of them run PADV2."""
    source, widths, fill = op.inputs
    assert fill.data is not None
    level = int(fill.data)
    if level == source.zero:
        return [replace(op, code="PAD", inputs=[source, widths])]
    if target.has("PADV2") or source.dtype != np.int8:
        return [op]
    # The same integers, read with the fill as their zero point.
    before, after = (_regridded(tensor, "shifted", source.scale, level) for tensor in (source, op.output))
    amount = source.scale * (source.zero - level)
    pad = Operator("PAD", [before, widths], [after], node=op.node)
    return [_shift(op, source, amount, before), pad, _shift(op, after, -amount, op.output)]


def _divide(op: Operator) -> list[Operator]:
    """The kernel aborts the run on a divisor of zero, and a small divisor rounds to that."""
    divisor, limits = op.inputs[1], np.iinfo(op.output.dtype)
    step, zero = divisor.scale, divisor.zero
    op.inputs[1] = safe = replace(divisor, name=f"{divisor.name}/nonzero")
    if zero in (limits.min, limits.max):
        low, high = (step, np.inf) if zero == limits.min else (-np.inf, -step)
        return [*bounded(Operator("QUANTIZE", [divisor], [safe], node=op.node), low, high), op]
    # Of either sign: a detour over a grid of double steps leaves only odd numbers of steps.
    even = _regridded(divisor, "even", 2 * step, 0)
    return [_shift(op, divisor, -0.5 * step, even), _shift(op, even, step, safe), op]
