"""Per-channel sums of values and gradients over a few samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.graph.ir import Array, Shape
from qsurgeon.graph.ops import channel_shape
from qsurgeon.graph.runtime import Tensors

MANY_POSITIONS = 256
LARGE_POWER = 8


class Sums:
    """Means over the probed samples, by tensor name."""

    def __init__(self) -> None:
        self.slope: Tensors = {}
        """The squared gradient, summed over each channel."""
        self.blobs: Tensors = {}
        """The squared effect of clipping each channel at its mark, and its squared overshoot."""
        self.large: Tensors = {}
        """Of 1 and of the positive values' `LARGE_POWER`: sums, plain and by sensitivity."""
        self.moments: Tensors = {}
        """Each channel's mean and mean square."""


def measure(
    probe: Probe,
    shapes: Mapping[str, Shape],
    marks: Tensors,
    inputs: Sequence[str],
    samples: Sequence[Tensors],
    chosen: Sequence[int],
) -> Sums:
    """`slope` for the tensors of `shapes`, `blobs` and `large` for the marked, and `moments` for `inputs`."""

    def reduce(values: Tensors, gradients: Tensors) -> Sums:
        sums = Sums()
        for name in filter(gradients.__contains__, shapes):
            g = _rows(gradients[name], shapes[name])
            sums.slope[name] = np.vecdot(g, g).reshape(shapes[name])
            if name in marks:
                x = _rows(values[name], shapes[name])
                sums.blobs[name] = _blobs(x, g, marks[name].reshape(-1, 1))
                if x.shape[1] >= MANY_POSITIONS:
                    sums.large[name] = _large_values(x, g)
        for name in inputs:
            x = _rows(values[name], channel_shape(values[name].shape))
            sums.moments[name] = np.stack([x.mean(1), np.vecdot(x, x) / x.shape[1]])
        return sums

    total = Sums()
    for sums in probe.map(reduce, samples, chosen, "Weighing channels"):
        for means, found in zip(vars(total).values(), vars(sums).values(), strict=True):
            for name, value in found.items():
                means[name] = means.get(name, 0) + np.nan_to_num(value.astype(float), posinf=0) / len(chosen)
    return total


def _rows(values: Array, shape: Shape) -> Array:
    """One row for each entry of an array of `shape` that broadcasts to the values."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    return np.moveaxis(values, kept, range(len(kept))).reshape(np.prod(shape, dtype=int), -1)


def _blobs(x: Array, g: Array, mark: Array) -> Array:
    overshoot = (x.max(1, keepdims=True) - mark).clip(0).ravel()
    passing, effect = np.flatnonzero(overshoot), np.zeros(len(x))
    effect[passing] = np.vecdot((x[passing] - mark[passing]).clip(0), g[passing])
    return np.stack([effect, overshoot]) ** 2


def _large_values(x: Array, g: Array) -> Array:
    stride = x.shape[1] // 1500 | 1  # odd, so that it does not keep to a few columns
    x, weight = x[:, ::stride].astype(float), np.square(g[:, ::stride], dtype=float)
    power = np.square(np.square(np.square(x.clip(0))))
    return np.array([(part.sum(1), np.vecdot(part, weight)) for part in (np.ones_like(x), power)])
