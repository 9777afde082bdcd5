"""The lowering rules, one module for each family of operators."""

from qsurgeon.tflite.operators import (
    activations,
    arithmetic,
    convolutions,
    indexing,
    matrices,
    movement,
    pools,
    reductions,
    resizing,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolutions",
    "indexing",
    "matrices",
    "movement",
    "pools",
    "reductions",
    "resizing",
]
