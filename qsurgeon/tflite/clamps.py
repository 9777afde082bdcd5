"""Bounds on an operator's result: as a fused activation where TFLite has one, otherwise as operators."""

from dataclasses import replace

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from qsurgeon.tflite.program import Operator, Tensor

ACTIVATIONS = {(0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1", (0.0, np.inf): "RELU"}


def fuse(op: Operator) -> tuple[float, float]:
    """Give the operator the fused activation nearest to its bounds, and return the bounds left over."""
    assert op.clamp
    low, high = op.clamp
    name = ACTIVATIONS.get(op.clamp, "RELU" if low == 0 else "NONE")
    op.options["fusedActivationFunction"] = getattr(ActivationFunctionType, name)
    return (low if name == "NONE" else -np.inf), (np.inf if op.clamp in ACTIVATIONS else high)


def limit(tensor: Tensor, bound: float) -> Tensor:
    """A scalar that is stored as `tensor` is."""
    data = tensor.quantize(np.array(bound))
    return replace(tensor, name=f"{tensor.name}/limit", shape=(), data=data, source="")


def bounded(op: Operator, low: float, high: float) -> list[Operator]:
    """The operator, then a MAXIMUM and a MINIMUM for those bounds that its output can exceed."""
    result, chain = op.output, [op]
    for code, bound, end in (("MAXIMUM", low, -np.inf), ("MINIMUM", high, np.inf)):
        # An integer grid saturates, which does the job if the bound lies at or beyond its last step.
        if bound != end and not (
            result.quantization and limit(result, bound).data == limit(result, end).data
        ):
            chain[-1].outputs = [unbounded := replace(result, name=f"{result.name}/unbounded")]
            chain.append(Operator(code, [unbounded, limit(result, bound)], [result], node=op.node))
    return chain
