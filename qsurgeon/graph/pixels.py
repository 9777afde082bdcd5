"""Finding the pixel coordinates in a model's outputs."""

from typing import NamedTuple

import numpy as np

from qsurgeon.graph.intervals import TYPICAL, Interval
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.origins import other_axes, runs


class Image(NamedTuple):
    height: int
    width: int

    @property
    def pixel_sized(self) -> float:
        """From how large a value on it counts as measured in pixels."""
        return max(min(self) / 4, 2 * TYPICAL)


class Coordinates(NamedTuple):
    axis: int
    x: Array
    y: Array


def image_of(graph: Graph) -> Image | None:
    """The size of the largest image input, whether channels come first or last."""
    shapes = [shape for name in graph.inputs if len(shape := graph.shape(name)) == 4]
    images = [Image(*(shape[1:3] if shape[3] < shape[1] else shape[2:])) for shape in shapes]
    return max(images, key=min, default=None)


def find_coordinates(
    graph: Graph, output: str, image: Image, estimate: Interval, observed: Array | None = None
) -> Coordinates | None:
    """Where the output holds x and y in pixels. `observed` is each element's greatest value on samples."""
    shape = graph.shape(output)
    if graph.types[output].dtype != np.float32 or (len(shape) > 2 and image in (shape[1:3], shape[-2:])):
        return None
    high = np.broadcast_to(estimate.high, shape)
    if observed is not None:
        # What no constant has enlarged is a logit or a coefficient, however large it gets.
        high = np.where(high > TYPICAL, np.maximum(high, observed), high)
    options = []
    for axis in range(len(shape) > 1, len(shape)):
        peaks = high.max(other_axes(high, axis))
        large = peaks >= image.pixel_sized
        if large.sum() > 1:
            # The axis of coordinates sets them clearly apart from the rest, pairs them, and is short.
            apart = not large.all() and peaks[large].min() > 4 * peaks[~large].max()
            options.append((not apart, large.sum() % 2, large.sum(), -axis, np.flatnonzero(large)))
    if not options:
        return None
    *_, axis, places = min(options)
    # Coordinates come as x, y. One left over at the end of a run is something else, such as an angle.
    paired = np.concatenate([run[: len(run) // 2 * 2] for run in runs(places)])
    return Coordinates(-axis, paired[0::2], paired[1::2]) if len(paired) else None
