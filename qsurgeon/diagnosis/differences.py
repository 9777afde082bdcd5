"""How far apart two models' outputs are, after dequantizing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qsurgeon.diagnosis.pairing import Matching
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors


@dataclass(frozen=True)
class OutputDifference:
    name: str
    paired_with: str
    layout: str
    """"same", or "transposed" if the second model stores it in another order."""
    step: float | None
    """The coarser of the two grids' steps. It and the figures in steps are None if neither has a grid."""
    max_error: float
    rms_error: float
    relative_error: float
    """`rms_error` as a share of the first model's root mean square."""
    max_steps: float | None
    mean_steps: float | None
    beyond_one_step: float | None
    """The share of values more than one step apart."""
    shape_mismatches: int
    """On how many samples the shapes differed, as after NMS. Those are left out of the other figures."""


def error_sums(matching: Matching, expected: Tensors, actual: Tensors, index: int) -> Array:
    """A row for each output, from what `matching.runners` gave on one sample."""
    for subject, outputs in ((matching.first, expected), (matching.second, actual)):
        if bad := [name for name, values in outputs.items() if not np.isfinite(values).all()]:
            raise Refused(f"Output '{bad[0]}' of '{subject.name}' is not finite on sample {index}.")
    return np.array(list(map(_sums, expected.values(), actual.values(), _steps(matching))))


def _steps(matching: Matching) -> list[float]:
    first, second = matching.first.steps, matching.second.steps
    return [max(first.get(pair.first, 0), second.get(pair.second, 0)) for pair in matching.outputs]


def output_differences(matching: Matching, sums: Sequence[Array]) -> list[OutputDifference]:
    """From the `error_sums` of all samples."""
    found = np.array(sums)
    differences = []
    for index, (pair, step) in enumerate(zip(matching.outputs, _steps(matching), strict=True)):
        worst = float(found[:, index, 0].max())
        count, absolute, square, signal, beyond, mismatches = found[:, index, 1:].sum(0).tolist()
        count = max(count, 1)
        in_steps = [round(worst / step, 3), absolute / count / step, beyond / count] if step else [None] * 3
        differences.append(
            OutputDifference(
                pair.first, pair.second, "transposed" if pair.moved else "same", step or None,
                worst, (square / count) ** 0.5, (square / max(signal, 1e-30)) ** 0.5,
                in_steps[0], in_steps[1], in_steps[2], int(mismatches),
            )
        )  # fmt: skip
    return differences


def _sums(expected: Array, actual: Array, step: float) -> list[float]:
    if expected.shape != actual.shape:
        return [0, 0, 0, 0, 0, 0, 1]
    expected = expected.astype(np.float64)
    error = np.abs(actual - expected)
    # The margin covers the float32 rounding of dequantized values.
    beyond = int(np.count_nonzero(error > 1.001 * step))
    return [error.max(initial=0), error.size, error.sum(), (error**2).sum(), (expected**2).sum(), beyond, 0]
