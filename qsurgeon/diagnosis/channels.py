"""The range of each channel of some tensors."""

from collections.abc import Iterable, Sequence

from qsurgeon.data.samples import Samples
from qsurgeon.data.statistics import extremes
from qsurgeon.graph.intake import channels_first
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.runtime import Tensors

SAMPLES = 32


def channel_axis(graph: Graph, tensor: str) -> int:
    """Axis 1, except in a channels-last input, a list of detections, or a vector."""
    shape = graph.shape(tensor)
    if len(shape) == 4:
        return 3 if tensor in graph.inputs and not channels_first(graph, tensor) else 1
    return len(shape) - 1 if len(shape) != 3 or shape[2] < shape[1] else 1


def channel_ranges(
    graph: Graph, names: Iterable[str], samples: Sequence[Tensors]
) -> dict[str, tuple[Array, Array]]:
    """Each channel's least and greatest value, on a few of the samples."""
    shapes = {
        name: tuple(
            size if axis == channel_axis(graph, name) else 1 for axis, size in enumerate(graph.shape(name))
        )
        for name in names
    }
    found = extremes(graph, shapes, Samples.of(samples).at_most(SAMPLES)) if shapes else {}
    return {name: (low.ravel(), high.ravel()) for name, (low, high) in found.items()}
