"""Keeping LiteRT's own kernels from overwriting a tensor that is still needed.

RESHAPE shares its input's memory, and some operators write over an input that nothing else reads. The memory
planner counts the readers of the first and the last tensor that share a buffer, but not of those between.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from qsurgeon.tflite.program import Operator, Program, Tensor

SHARING = ("RESHAPE", "ADD", "SUB", "MUL", "DIV", "SOFTMAX")
"""Their output may take the memory of an input."""


def separate_aliases(program: Program) -> None:
    """Put a copy after each RESHAPE through which a shared tensor could be overwritten."""
    readers: dict[Tensor, list[str]] = defaultdict(list)
    for op in program.operators:
        for tensor in op.inputs:
            readers[tensor].append(op.code)
    for tensor in program.outputs.values():
        readers[tensor].append("")
    between = {op.output for op in program.operators if op.code in SHARING and len(readers[op.output]) > 1}
    operators = []
    for op in program.operators:
        operators.append(op)
        result, after = op.output, readers[op.output]
        exposed = len(after) == 1 and after[0] in SHARING and result.shape  # a scalar is never overwritten
        if op.code == "RESHAPE" and op.inputs[0] in between and exposed:
            op.outputs = [replace(result)]
            operators.append(_copy(op, op.output, result))
    program.operators = operators


def _copy(op: Operator, source: Tensor, result: Tensor) -> Operator:
    """By STRIDED_SLICE, which every target has."""
    shape = np.array(source.shape, np.int32)
    bounds = [
        Tensor.constant(f"{source.name}/copy", value) for value in (shape * 0, shape, np.ones_like(shape))
    ]
    return Operator("STRIDED_SLICE", [source, *bounds], [result], {"endMask": 0}, op.node)
