"""A few samples that stand for the set."""

from collections.abc import Sequence

from qsurgeon.graph.runtime import Tensors


def spread(samples: Sequence[Tensors], count: int) -> list[Tensors]:
    """At most `count` samples, evenly spaced, since a folder is often sorted by scene or class."""
    count = min(count, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]
