"""A few samples that stand for the set."""

from collections.abc import Sequence

from qsurgeon.graph.runtime import Tensors


def spaced(total: int, count: int) -> list[int]:
    """At most `count` of `total` indices, evenly spaced, since a folder is often sorted by scene or class."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


def spread(samples: Sequence[Tensors], count: int) -> list[Tensors]:
    """The samples at `spaced` indices, read into memory."""
    return [samples[index] for index in spaced(len(samples), count)]
