"""A graph that normalises its own input, and samples that do not suit it."""

from collections.abc import Sequence

import numpy as np

from qsurgeon.graph.ir import Graph
from qsurgeon.graph.ops import MOVES
from qsurgeon.graph.runtime import Tensors

LOOKED_AT = 8
NARROWEST, LARGEST = 0.1, 300
"""Networks are trained on values that span 1 or more, and reach 255 at most."""


def normalised_twice(graph: Graph, samples: Sequence[Tensors]) -> list[str]:
    """A warning for each image input that the graph's own mean and std take to implausible values."""
    warnings = []
    for name in graph.inputs:
        if not len(samples) or len(graph.shape(name)) != 4 or (affine := _affine(graph, name)) == (1, 0):
            continue
        some = (samples[index][name] for index in range(0, len(samples), -(-len(samples) // LOOKED_AT)))
        lows, highs = zip(*((float(image.min()), float(image.max())) for image in some), strict=True)
        given = min(lows), max(highs)
        low, high = sorted(affine[0] * end + affine[1] for end in given)
        if low < high and (high - low < NARROWEST or max(-low, high) > min(LARGEST, 20 * (high - low))):
            warnings.append(
                f"The model normalises '{name}' itself, which takes the calibration samples from "
                f"{given[0]:.3g}..{given[1]:.3g} to {low:.4g}..{high:.4g} at its first layer. They are "
                "probably on the wrong scale. Leave out the part of the preprocessing that the model does."
            )
    return warnings


def _affine(graph: Graph, tensor: str) -> tuple[float, float]:
    """The gain and offset that constants give the input before anything else, averaged over channels."""
    gain, offset = 1.0, 0.0
    while node := graph.sole_consumer(tensor, *MOVES, "Cast", "Add", "Mul"):
        if node.op in ("Add", "Mul"):
            if (pair := graph.with_constant(node)) is None:
                break
            value = float(np.mean(pair[1]))
            gain, offset = (gain * value, offset * value) if node.op == "Mul" else (gain, offset + value)
        tensor = node.output
    return gain, offset
